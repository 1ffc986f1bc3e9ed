"""Gemma 4. Beyond Gemma 3, its full layers have larger heads, and its values are normed.

The small models share their last layers' KV and have per-layer inputs. The mixture has experts
beside each dense MLP.
"""

from dataclasses import replace
from typing import Any, ClassVar

import msgspec

from despina.models.families.base import Family, Unsupported
from despina.models.specs import BlockSpec, Count, LayerSpec, ModelSpec, Positive, Rope, Size
from despina.models.specs.experts import ExpertNames
from despina.models.specs.gemma import ExpertsBesideMlpSpec, PerLayerInputSpec

_ROPES: dict[str, Any] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class Gemma4(Family, kw_only=True):
    has_partial_rope: ClassVar[bool] = True

    vocab_size: Size = 262144
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    sliding_window: Size = 512
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: str | None = None  # "vision" is only for images.
    attention_k_eq_v: bool = False
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[str, dict[str, Any]] | None = None  # If given, it replaces those two.
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Size = 262144
    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def model(self, **differences: Any) -> ModelSpec:
        if self.use_bidirectional_attention == "all":
            raise Unsupported("use_bidirectional_attention")
        shared = filter(self.shares_kv, range(self.num_hidden_layers))
        return super().model(
            embedding_scale=self.hidden_size**0.5,
            logit_cap=self.final_logit_softcapping,
            skipped=tuple(f"layers.{index}.self_attn.{x}_" for index in shared for x in "kv"),
            **differences,
        )

    def layers(self) -> tuple[LayerSpec, ...]:
        """A layer's last block multiplies the stream by its scalar."""
        layers = []
        for index, (mixer, last, _) in enumerate(super().layers()):
            blocks = (
                [last, self.per_layer_input(index)] if self.hidden_size_per_layer_input else [last]
            )
            assert blocks[-1]
            blocks[-1] = replace(blocks[-1], stream_scale=f"layers.{index}.layer_scalar")
            layers.append(LayerSpec(mixer, *blocks))
        return tuple(layers)

    def mixer(self, index: int) -> BlockSpec:
        slides = self.slides(index)
        return self.attention(
            index,
            post_norm=f"layers.{index}.post_attention_layernorm",
            scale=1.0,
            window=self.sliding_window if slides else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=True,
            value_norm=True,
            bidirectional=slides and self.use_bidirectional_attention == "vision",
            keys_as_values=self.attention_k_eq_v and not slides,
            kv_layer=self.kv_layer(index),
            **self.heads(index),
        )

    def feed_forward(self, index: int) -> BlockSpec:
        pre, post = (f"layers.{index}.{x}_feedforward_layernorm" for x in ("pre", "post"))
        width = self.intermediate_size * (1 + (self.use_double_wide_mlp and self.shares_kv(index)))
        dense = self.mlp(index, norm=pre, post_norm=post, width=width)
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        return ExpertsBesideMlpSpec(
            module=f"layers.{index}",
            norm=f"{pre}_2",
            experts_post_norm=f"{post}_2",
            dense=replace(dense, post_norm=f"{post}_1"),
            post_norm=post,
            hidden_size=self.hidden_size,
            num_experts=self.num_experts,
            top_k=self.top_k_experts,
            width=self.moe_intermediate_size,
            activation=dense.activation,
            names=ExpertNames(router="router.proj"),
            router_norm="router.scale",
            expert_scales="router.per_expert_scale",
        )

    def per_layer_input(self, index: int) -> BlockSpec:
        activation = self.mlp(index).activation
        if self.vocab_size_per_layer_input < self.vocab_size or activation == "relu2":
            raise Unsupported("per-layer inputs with this vocabulary size or activation")
        return PerLayerInputSpec(
            module=f"layers.{index}",
            norm=None,
            post_norm=f"layers.{index}.post_per_layer_input_norm",
            hidden_size=self.hidden_size,
            layer=index,
            width=self.hidden_size_per_layer_input,
            vocab_size=self.vocab_size_per_layer_input,
            activation=activation,
        )

    def slides(self, index: int) -> bool:
        """The last entry never does."""
        types = self.layer_types or [
            "sliding_attention" if (at + 1) % 6 else "" for at in range(self.num_hidden_layers)
        ]
        return types[index] == "sliding_attention" and index + 1 < len(types)

    def heads(self, index: int) -> dict[str, int]:
        """How a layer's differ from the model's."""
        own: dict[str, Any] = {}
        if self.per_layer_config is not None:
            own = next((x for at, x in self.per_layer_config.items() if int(at) == index), {})
        elif not self.slides(index):
            own = {"head_dim": self.global_head_dim}
            if self.attention_k_eq_v and self.num_global_key_value_heads:
                own["num_key_value_heads"] = self.num_global_key_value_heads
        names = {"head_dim": "head_dim", "num_key_value_heads": "num_kv_heads"}
        if others := own.keys() - names:
            raise Unsupported(f"a per_layer_config with {min(others)!r}")
        return {names[name]: x for name, x in msgspec.convert(own, dict[str, Size]).items()}

    def shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def kv_layer(self, index: int) -> int | None:
        """The last layer of the same kind that has keys and values of its own."""
        if not self.shares_kv(index):
            return None
        owners = range(self.num_hidden_layers - self.num_kv_shared_layers)
        alike = [at for at in owners if self.slides(at) == self.slides(index)]
        if not alike or self.heads(alike[-1]) != self.heads(index):
            raise ValueError(
                f"num_kv_shared_layers leaves layer {index} no like layer to share with"
            )
        return alike[-1]

    def rope(self, index: int) -> Rope:
        by_type = msgspec.convert(self.rope_parameters or _ROPES, dict[str, dict[str, Any]])
        kind = "sliding_attention" if self.slides(index) else "full_attention"
        if kind not in by_type:
            raise ValueError(f"rope_parameters must have an entry for {kind}")
        rope = self.completed_rope(by_type[kind])
        if rope.partial_rotary_factor != 1 and rope.rope_type != "proportional":
            raise Unsupported(f"a partial_rotary_factor with the rope_type {rope.rope_type!r}")
        return rope


class Gemma4Unified(Gemma4, kw_only=True):
    """The models that have no towers for images and audio. Their text model is the dense one."""

    max_position_embeddings: Size = 262144
    sliding_window: Size = 1024
    hidden_size_per_layer_input: Count = 0
