"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU."""

from despina.models.families.base import Family
from despina.models.specs import BlockSpec, Positive, Rope, Size
from despina.models.specs.experts import ExpertNames

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOss(Family, kw_only=True):
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    rms_norm_eps: float = 1e-5
    rope_theta: Positive = 150000.0
    torch_dtype: str = "bfloat16"  # The published configs name none.
    attention_bias: bool = True
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def mixer(self, index: int) -> BlockSpec:
        slides, bias = index % 2 == 0, self.attention_bias
        if self.layer_types:
            slides = self.layer_types[index] == "sliding_attention"
        window = self.sliding_window if slides else None
        return self.attention(index, window=window, qkv_bias=bias, out_bias=bias, sinks=True)

    def feed_forward(self, index: int) -> BlockSpec:
        return self.experts(
            index,
            self.num_local_experts,
            self.num_experts_per_tok,
            names=ExpertNames(router="router", interleaved=True),
            clamped=(self.swiglu_alpha, self.swiglu_limit),
            bias=True,
            router_bias=True,
        )

    def activation(self) -> str:
        return "silu"  # Whatever hidden_act says.

    def rope(self, index: int) -> Rope | None:
        is_given = self.rope_scaling or self.rope_parameters
        return super().rope(index) if is_given else self.completed_rope(_YARN)
