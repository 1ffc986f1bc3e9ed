"""Qwen3.5 and Qwen3-Next: three Gated DeltaNet layers to each one of gated attention."""

from typing import Any, ClassVar

from despina.models.families.base import Family
from despina.models.families.recurrent import check_convolution
from despina.models.specs import BlockSpec, LayerSpec, ModelSpec, Size
from despina.models.specs.recurrent import DeltaNetSpec

_MTP_NAMES = {  # As DeepSeek's are.
    "layers.0": "",
    "fc": ".eh_proj",
    "pre_fc_norm_embedding": ".enorm",
    "pre_fc_norm_hidden": ".hnorm",
}


class Qwen35(Family, kw_only=True):
    has_partial_rope: ClassVar[bool] = True
    stored_by_key_head: ClassVar[bool] = False

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    partial_rotary_factor: float = 0.25
    attention_bias: bool = False
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32

    def model(self, **differences: Any) -> ModelSpec:
        check_convolution(self.hidden_act)
        return super().model(norm_offset=1.0, **differences)

    def mtp(self) -> ModelSpec:
        index = self.num_hidden_layers
        layer = LayerSpec(self.gated_attention(index), self.feed_forward(index))
        renames = tuple((f"mtp.{x}.", f"layers.{index}{to}.") for x, to in _MTP_NAMES.items())
        return self.model(layers=(layer,), final_norm="mtp.norm", renames=renames)

    def gated_attention(self, index: int) -> BlockSpec:
        bias = self.attention_bias
        return self.attention(index, qkv_bias=bias, out_bias=bias, qk_norm=True, output_gate=True)

    def mixer(self, index: int) -> BlockSpec:
        is_recurrent = (index + 1) % self.full_attention_interval > 0
        if self.layer_types:
            is_recurrent = self.layer_types[index] == "linear_attention"
        if not is_recurrent:
            return self.gated_attention(index)
        return DeltaNetSpec(
            module=f"layers.{index}.linear_attn",
            norm=f"layers.{index}.input_layernorm",
            hidden_size=self.hidden_size,
            num_key_heads=self.linear_num_key_heads,
            num_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
            stored_by_key_head=self.stored_by_key_head,
        )


class Qwen35Moe(Qwen35, kw_only=True):
    intermediate_size: Size = 5632  # Only Qwen3-Next's dense layers read it.
    num_key_value_heads: Size | None = 2
    num_experts: int = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def feed_forward(self, index: int, **differences: Any) -> BlockSpec:
        module, width = f"layers.{index}.mlp.shared_expert", self.shared_expert_intermediate_size
        return self.experts(
            index,
            self.num_experts,
            self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            shared=self.mlp(index, module=module, width=width),
            shared_gate="shared_expert_gate",
            **differences,
        )


class Qwen3Next(Qwen35Moe, kw_only=True):
    stored_by_key_head: ClassVar[bool] = True

    num_experts: int = 512
    num_experts_per_tok: Size = 10
    norm_topk_prob: bool = True
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()

    def feed_forward(self, index: int, **differences: Any) -> BlockSpec:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return self.mlp(index)
        return super().feed_forward(index, renormalise=self.norm_topk_prob)
