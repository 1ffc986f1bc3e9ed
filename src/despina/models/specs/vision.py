"""Vision towers as plain data. The fields are `vision_config`'s, with `transformers`' defaults."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import msgspec

from despina.models.specs import Count, Positive, Size


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A transformer over an image's patches. Each square of `merge_size` patches makes a token."""

    mlp_matrices: ClassVar[int] = 2

    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 12
    num_attention_heads: Size = 16
    patch_size: Size = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6
    merge_size: Size = 2
    image_size: Count = 0  # 0 if it takes images of any size.
    # The layers whose outputs are added to the decoder's stream, after as many of its first layers.
    deepstack_visual_indexes: tuple[Count, ...] = ()
    # Multimodal RoPE: how many of the decoder's pairs turn with an image's time, row and column.
    mrope_section: tuple[Count, Count, Count] | None = None

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def token_products(self) -> int:
        """The multiplications by the layers' weights, for one token."""
        widths = 4 * self.hidden_size + self.mlp_matrices * self.intermediate_size
        return self.merge_size**2 * self.num_hidden_layers * self.hidden_size * widths

    @property
    def pair_products(self) -> int:
        """Those with which one token's patches attend to another's."""
        return self.merge_size**4 * self.num_hidden_layers * 2 * self.hidden_size


class SmolVlmVision(VisionSpec, frozen=True, kw_only=True):
    patch_size: Size = 32
    image_size: Size = 224


class Gemma3Vision(VisionSpec, frozen=True, kw_only=True):
    hidden_size: Size = 768
    num_attention_heads: Size = 12
    image_size: Size = 224


class QwenVision(VisionSpec, frozen=True, kw_only=True):
    intermediate_size: Size = 4304
    num_hidden_layers: Size = msgspec.field(default=27, name="depth")
    num_attention_heads: Size = msgspec.field(default=16, name="num_heads")
    merge_size: Size = msgspec.field(default=2, name="spatial_merge_size")
    temporal_patch_size: Size = 2
    num_position_embeddings: Size = 2304
    rope_theta: Positive = 10000.0


class Gemma4Vision(VisionSpec, frozen=True, kw_only=True):
    mlp_matrices: ClassVar[int] = 3

    hidden_size: Size = 768
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_act: Literal["gelu_pytorch_tanh"] = msgspec.field(
        default="gelu_pytorch_tanh", name="hidden_activation"
    )
    layer_norm_eps: Positive = msgspec.field(default=1e-6, name="rms_norm_eps")
    merge_size: Size = msgspec.field(default=3, name="pooling_kernel_size")
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False
    rope_theta: Positive = 100.0


def vision_of(config: dict[str, Any]) -> VisionSpec | None:
    """From config.json. Raises `ValueError` or `TypeError` for a tower that despina cannot run."""
    reader, given = _READERS.get(f"{config.get('model_type')}"), config.get("vision_config")
    if not (reader and isinstance(given, dict)):
        return None
    return reader(config, given | (given.get("rope_parameters") or {}))


def _smolvlm(config: dict[str, Any], fields: dict[str, Any]) -> VisionSpec:
    return msgspec.convert(fields | {"merge_size": config.get("scale_factor", 2)}, SmolVlmVision)


def _gemma3(config: dict[str, Any], fields: dict[str, Any]) -> VisionSpec:
    spec = msgspec.convert(fields, Gemma3Vision)
    tokens_across = math.isqrt(config.get("mm_tokens_per_image") or 256)
    merge_size = spec.image_size // spec.patch_size // tokens_across
    return msgspec.convert(fields | {"merge_size": merge_size}, Gemma3Vision)


def _qwen(config: dict[str, Any], fields: dict[str, Any]) -> VisionSpec:
    text, has_deepstack = config.get("text_config") or {}, "vl" in config["model_type"]
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    section = rope.get("mrope_section", [24, 20, 20] if has_deepstack else [11, 11, 10])
    layers = fields.get("deepstack_visual_indexes", [8, 16, 24]) if has_deepstack else []
    own = {"mrope_section": section, "deepstack_visual_indexes": layers}
    return msgspec.convert(fields | own, QwenVision)


_READERS: dict[str, Callable[[dict[str, Any], dict[str, Any]], VisionSpec]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], _smolvlm),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _qwen),
    "gemma3": _gemma3,
    "gemma4": lambda _, fields: msgspec.convert(fields, Gemma4Vision),
}
