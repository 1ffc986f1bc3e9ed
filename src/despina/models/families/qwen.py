"""Qwen2 and Qwen2.5, whose QKV projection has a bias, and Qwen3, which norms queries and keys."""

from despina.models.families.base import Family
from despina.models.specs import BlockSpec, Size


class Qwen2(Family, kw_only=True):
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Size | None = 4096
    max_window_layers: int = 28

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(index, window=self.window(index), qkv_bias=True)

    def window(self, index: int) -> int | None:
        slides = index >= self.max_window_layers
        if self.layer_types:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen3(Qwen2, kw_only=True):
    head_dim: Size | None = 128
    attention_bias: bool = False

    def mixer(self, index: int) -> BlockSpec:
        bias, window = self.attention_bias, self.window(index)
        return self.attention(index, window=window, qkv_bias=bias, out_bias=bias, qk_norm=True)
