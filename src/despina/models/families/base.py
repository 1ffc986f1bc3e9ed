"""What families have in common. Each overrides the fields and blocks in which it differs."""

from dataclasses import replace
from types import NoneType
from typing import Any, ClassVar, Self, get_args

import msgspec

from despina.models.specs import (
    AttentionSpec,
    BlockSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Positive,
    Rope,
    Size,
)
from despina.models.specs.experts import ExpertsSpec

_ORIGINAL = "original_max_position_embeddings"
_ROPE_TYPES = "default", "linear", "dynamic", "llama3", "yarn", "proportional"
_ACTIVATIONS = {"silu": "silu", "swish": "silu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], "gelu_tanh")


class Unsupported(Exception):
    """The config asks for something that only `transformers` has. The message names it."""


class Family(msgspec.Struct, kw_only=True):
    """The fields are config.json's, and their defaults are those of `transformers`.

    A config that contradicts itself raises `ValueError`.
    """

    has_partial_rope: ClassVar[bool] = False
    # Its checkpoints name code of their own in `auto_map`, which `transformers` has taken in.
    is_published_with_code: ClassVar[bool] = False

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    dtype: str | None = None
    torch_dtype: str = "float32"
    layer_types: list[str] | None = None
    rope_parameters: dict[str, Any] | None = None
    # Before `transformers` 5, these held what `rope_parameters` does.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    original_max_position_embeddings: Size | None = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """A null stands for the default, unless the field gives it a meaning."""
        if isinstance(text := config.get("text_config"), dict):  # In a multimodal checkpoint.
            outer = "model_type", "tie_word_embeddings", "dtype", "torch_dtype"
            config = text | {name: config[name] for name in outer if config.get(name) is not None}
        nullable = {x.name for x in msgspec.structs.fields(cls) if NoneType in get_args(x.type)}
        fields = {name: x for name, x in config.items() if x is not None or name in nullable}
        return msgspec.convert(fields, cls)

    def model(self, **differences: Any) -> ModelSpec:
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types must have an entry for each of num_hidden_layers")
        usual = ModelSpec(
            model_type=self.model_type,
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            max_position_embeddings=self.max_position_embeddings,
            layers=self.layers(),
            norm_eps=self.rms_norm_eps,
            tie_word_embeddings=self.tie_word_embeddings,
            dtype=self.dtype or self.torch_dtype,
        )
        if not any(each.cached_values(1) for each in usual.blocks):
            raise Unsupported("a model with no attention layer")
        return replace(usual, **differences)

    def mtp(self) -> ModelSpec:
        """Its layer for multi-token prediction, which is named as if it followed the last."""
        raise Unsupported("multi-token prediction")

    def layers(self) -> tuple[LayerSpec, ...]:
        indices = range(self.num_hidden_layers)
        return tuple(LayerSpec(self.mixer(at), self.feed_forward(at)) for at in indices)

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(index)

    def feed_forward(self, index: int) -> BlockSpec | None:
        return self.mlp(index)

    def attention(self, index: int, **differences: Any) -> AttentionSpec:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        usual: dict[str, Any] = {
            "module": f"layers.{index}.self_attn",
            "norm": f"layers.{index}.input_layernorm",
            "hidden_size": self.hidden_size,
            "num_heads": self.num_attention_heads,
            "num_kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": head_dim,
            "scale": max(head_dim, 1) ** -0.5,
            "rope": self.rope(index),
        }
        return AttentionSpec(**usual | differences)

    def mlp(self, index: int, **differences: Any) -> MlpSpec:
        usual: dict[str, Any] = {
            "module": f"layers.{index}.mlp",
            "norm": f"layers.{index}.post_attention_layernorm",
            "hidden_size": self.hidden_size,
            "width": self.intermediate_size,
            "activation": self.activation(),
        }
        return MlpSpec(**usual | differences)

    def experts(self, index: int, count: int, top_k: int, **differences: Any) -> ExpertsSpec:
        usual: dict[str, Any] = {
            "module": f"layers.{index}.mlp",
            "norm": f"layers.{index}.post_attention_layernorm",
            "hidden_size": self.hidden_size,
            "width": self.intermediate_size,
            "activation": self.activation(),
        }
        return ExpertsSpec(num_experts=count, top_k=top_k, **usual | differences)

    def activation(self) -> str:
        if self.hidden_act not in _ACTIVATIONS:
            raise Unsupported(f"the hidden_act {self.hidden_act!r}")
        return _ACTIVATIONS[self.hidden_act]

    def rope(self, index: int) -> Rope | None:
        given = self.rope_scaling or self.rope_parameters or {}
        if self.original_max_position_embeddings:
            given = given | {_ORIGINAL: self.original_max_position_embeddings}
        return self.completed_rope(given)

    def completed_rope(self, given: dict[str, Any]) -> Rope:
        inherited = {
            "rope_type": given.get("type"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            _ORIGINAL: self.max_position_embeddings,
        }
        fields = {name: x for name, x in (inherited | given).items() if x is not None}
        rope = msgspec.convert(fields, Rope)
        if rope.rope_type not in _ROPE_TYPES:
            raise Unsupported(f"the rope_type {rope.rope_type!r}")
        if rope.partial_rotary_factor != 1 and not self.has_partial_rope:
            raise Unsupported("a partial_rotary_factor")
        if rope.rope_type == "yarn" and "factor" not in fields:
            factor = self.max_position_embeddings / rope.original_max_position_embeddings
            return msgspec.structs.replace(rope, factor=factor)
        return rope
