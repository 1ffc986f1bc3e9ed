"""Mixtral, which is Mistral with a mixture of experts."""

from typing import Any

from despina.models.families.base import Family
from despina.models.specs import BlockSpec, ModelSpec, Positive, Size
from despina.models.specs.experts import ExpertNames

_NAMES = ExpertNames(gate="experts.{}.w1", up="experts.{}.w3", down="experts.{}.w2")


class Mixtral(Family, kw_only=True):
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    rms_norm_eps: float = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Size | None = None
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2

    def model(self, **differences: Any) -> ModelSpec:
        return super().model(renames=((".mlp.", ".block_sparse_moe."),), **differences)

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(index, window=self.sliding_window)

    def feed_forward(self, index: int) -> BlockSpec:
        module, count = f"layers.{index}.block_sparse_moe", self.num_local_experts
        return self.experts(index, count, self.num_experts_per_tok, module=module, names=_NAMES)
