"""DeepSeek-V3 and the GLM-4 mixtures, which route as it does. GLM-4.7-Flash has its attention."""

import math
from typing import Any, ClassVar

from despina.models.families.base import Family, Unsupported
from despina.models.specs import (
    MAX_HEAD_DIM,
    BlockSpec,
    Count,
    LayerSpec,
    ModelSpec,
    Positive,
    Size,
)
from despina.models.specs.latent import LatentAttentionSpec

_WIDTH_UNIT = 32  # The CPU's kernels take a latent and a head's values in whole panels.
_MOST_HEADS = 128  # A GPU work item holds all heads of a token.


class _DeepseekMixture(Family, kw_only=True):
    """The first layers are dense. Layers for multi-token prediction are stored after the last."""

    attention_bias: bool = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool | None = True
    routed_scaling_factor: Positive = 1.0
    num_nextn_predict_layers: Count = 1
    # DeepSeek's own code reads these three, and knows other values.
    scoring_func: str = "sigmoid"
    topk_method: str = "noaux_tc"
    moe_layer_freq: int = 1

    def model(self, **differences: Any) -> ModelSpec:
        if (self.scoring_func, self.topk_method, self.moe_layer_freq) != ("sigmoid", "noaux_tc", 1):
            raise Unsupported("this scoring_func, topk_method or moe_layer_freq")
        extra = range(
            self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers
        )
        return super().model(skipped=tuple(f"layers.{index}." for index in extra), **differences)

    def mtp(self) -> ModelSpec:
        index = self.num_hidden_layers
        layer = LayerSpec(self.mixer(index), self.mixture(index))
        return self.model(layers=(layer,), final_norm=f"layers.{index}.shared_head.norm")

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def feed_forward(self, index: int) -> BlockSpec:
        return self.mlp(index) if self.is_dense(index) else self.mixture(index)

    def mixture(self, index: int) -> BlockSpec:
        module, width = f"layers.{index}.mlp.shared_experts", self.moe_intermediate_size
        shared = self.mlp(index, module=module, width=width * self.n_shared_experts)
        return self.experts(
            index,
            self.n_routed_experts,
            self.num_experts_per_tok,
            width=width,
            scoring="sigmoid",
            correction_bias=True,
            num_groups=self.n_group,
            top_groups=self.topk_group,
            renormalise=bool(self.norm_topk_prob),
            scale=self.routed_scaling_factor,
            shared=shared if shared.width else None,
        )


class Glm4Moe(_DeepseekMixture, kw_only=True):
    has_partial_rope: ClassVar[bool] = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float = 0.5
    use_qk_norm: bool = False

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(index, qkv_bias=self.attention_bias, qk_norm=self.use_qk_norm)


class DeepseekV3(_DeepseekMixture, kw_only=True):
    is_published_with_code: ClassVar[bool] = True

    max_position_embeddings: Size = 4096
    first_k_dense_replace: Count = 3
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: Positive = 2.5
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool | None = True

    def mixer(self, index: int) -> BlockSpec:
        if self.qk_rope_head_dim % 2:
            raise ValueError("qk_rope_head_dim must be even")
        if self.kv_lora_rank % _WIDTH_UNIT or self.v_head_dim % _WIDTH_UNIT:
            raise Unsupported(f"a kv_lora_rank or v_head_dim that {_WIDTH_UNIT} does not divide")
        if self.kv_lora_rank > MAX_HEAD_DIM or self.num_attention_heads > _MOST_HEADS:
            raise Unsupported(f"a kv_lora_rank above {MAX_HEAD_DIM}, or over {_MOST_HEADS} heads")
        if self.attention_bias and not self.q_lora_rank:
            raise Unsupported("an attention_bias without a q_lora_rank")
        rope, scale = self.rope(index), (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5
        assert rope
        if rope.rope_type != "default":  # YaRN's temperature, here for the whole head.
            scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2
        return LatentAttentionSpec(
            module=f"layers.{index}.self_attn",
            norm=f"layers.{index}.input_layernorm",
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_dim=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            rotary_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
            scale=scale,
            rope=rope,
            interleaved=bool(self.rope_interleave),
            bias=self.attention_bias,
        )


class Glm4MoeLite(DeepseekV3, kw_only=True):
    """GLM-4.7-Flash."""

    is_published_with_code: ClassVar[bool] = False

    max_position_embeddings: Size = 202752
    rms_norm_eps: float = 1e-5
    first_k_dense_replace: Count = 1
    mlp_layer_types: list[str] | None = None
    num_experts_per_tok: Size = 4
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.8
    q_lora_rank: Size | None = 768
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256

    def is_dense(self, index: int) -> bool:
        if not self.mlp_layer_types:
            return super().is_dense(index)
        if index >= len(self.mlp_layer_types):
            raise ValueError("mlp_layer_types must have an entry for each of num_hidden_layers")
        return self.mlp_layer_types[index] != "sparse"
