"""Gemma 3: most layers have a sliding window, and every block has a norm on either side."""

from typing import Any

import msgspec

from despina.models.families.base import Family, Unsupported
from despina.models.specs import BlockSpec, ModelSpec, Positive, Rope, Size


class Gemma3(Family, kw_only=True):
    vocab_size: Size = 262208
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: Size = 26
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    hidden_act: str = msgspec.field(default="gelu_pytorch_tanh", name="hidden_activation")
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    rope_theta: Positive = 1e6
    rope_local_base_freq: Positive = 1e4
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: bool = False

    def model(self, **differences: Any) -> ModelSpec:
        if self.use_bidirectional_attention:
            raise Unsupported("use_bidirectional_attention")
        return super().model(
            norm_offset=1.0,
            embedding_scale=self.hidden_size**0.5,
            logit_cap=self.final_logit_softcapping,
            **differences,
        )

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(
            index,
            post_norm=f"layers.{index}.post_attention_layernorm",
            scale=self.query_pre_attn_scalar**-0.5,
            window=self.sliding_window if self.slides(index) else None,
            qkv_bias=self.attention_bias,
            out_bias=self.attention_bias,
            qk_norm=True,
            bidirectional=True,
        )

    def feed_forward(self, index: int) -> BlockSpec:
        norm, post_norm = (f"layers.{index}.{x}_feedforward_layernorm" for x in ("pre", "post"))
        return self.mlp(index, norm=norm, post_norm=post_norm)

    def slides(self, index: int) -> bool:
        if self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return (index + 1) % self.sliding_window_pattern > 0

    def rope(self, index: int) -> Rope:
        by_type = msgspec.convert(self.rope_parameters or {}, dict[str, dict[str, Any] | None])
        if self.slides(index):
            local = {"rope_theta": self.rope_local_base_freq}
            return self.completed_rope(local | (by_type.get("sliding_attention") or {}))
        return self.completed_rope(
            (by_type.get("full_attention") or {}) | (self.rope_scaling or {})
        )
