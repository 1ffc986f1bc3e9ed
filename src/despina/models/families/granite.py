"""Granite, which is Llama with four multipliers, and its mixture of experts."""

from typing import Any

from despina.models.families.llama import Llama
from despina.models.specs import AttentionSpec, BlockSpec, ModelSpec, Positive, Size
from despina.models.specs.experts import ExpertNames

EXPERT_NAMES = ExpertNames(
    router="router.layer", all_gate_up="input_linear.weight", all_down="output_linear.weight"
)


class Granite(Llama, kw_only=True):
    embedding_multiplier: float = 1.0
    residual_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def model(self, **differences: Any) -> ModelSpec:
        return super().model(
            input_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logit_scale=1 / self.logits_scaling,
            **differences,
        )

    def attention(self, index: int, **differences: Any) -> AttentionSpec:
        return super().attention(index, scale=self.attention_multiplier, **differences)


class GraniteMoe(Granite, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def feed_forward(self, index: int) -> BlockSpec:
        module, sizes = (
            f"layers.{index}.block_sparse_moe",
            (self.num_local_experts, self.num_experts_per_tok),
        )
        return self.experts(index, *sizes, module=module, names=EXPERT_NAMES)
