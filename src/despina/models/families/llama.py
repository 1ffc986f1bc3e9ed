"""Llama 2 and 3, and Mistral, which adds a sliding window."""

from despina.models.families.base import Family
from despina.models.specs import BlockSpec, Size


class Llama(Family, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(index, qkv_bias=self.attention_bias, out_bias=self.attention_bias)

    def feed_forward(self, index: int) -> BlockSpec:
        return self.mlp(index, bias=self.mlp_bias)


class Mistral(Family, kw_only=True):
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096

    def mixer(self, index: int) -> BlockSpec:
        slides = not self.layer_types or self.layer_types[index] == "sliding_attention"
        return self.attention(index, window=self.sliding_window if slides else None)
