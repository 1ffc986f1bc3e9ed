"""Qwen2 and Qwen2.5, whose QKV projection has a bias, and Qwen3, which norms queries and keys."""

from despina.models.families.base import Family
from despina.models.specs import BlockSpec, Positive, Size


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


class Qwen3Moe(Qwen3, kw_only=True):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = 4
    num_experts: Size = 128
    num_local_experts: Size | None = None  # What `transformers` 5 saves that as.
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def feed_forward(self, index: int) -> BlockSpec:
        if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step:
            return self.mlp(index)
        return self.experts(
            index,
            self.num_local_experts or self.num_experts,
            self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            renormalise=self.norm_topk_prob,
        )


class Qwen3Vl(Qwen3, kw_only=True):
    max_position_embeddings: Size = 128000
    rope_theta: Positive = 500000.0


class Qwen3VlMoe(Qwen3Moe, kw_only=True):
    max_position_embeddings: Size = 128000
    rope_theta: Positive = 500000.0

    def __post_init__(self) -> None:
        self.norm_topk_prob = True  # Whatever its config says.
