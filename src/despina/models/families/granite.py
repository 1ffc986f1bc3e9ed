"""Granite, which is Llama with four multipliers."""

from typing import Any

from despina.models.families.llama import Llama
from despina.models.specs import AttentionSpec, ModelSpec, Positive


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
