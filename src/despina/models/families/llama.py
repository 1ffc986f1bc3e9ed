"""Llama 2 and 3, SmolVLM's text model, and Mistral, which adds a sliding window."""

from typing import Any, Self

from despina.models.families.base import Family, Unsupported
from despina.models.specs import BlockSpec, Size


class Llama(Family, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def mixer(self, index: int) -> BlockSpec:
        return self.attention(index, qkv_bias=self.attention_bias, out_bias=self.attention_bias)

    def feed_forward(self, index: int) -> BlockSpec:
        return self.mlp(index, bias=self.mlp_bias)


class SmolVlm(Llama, kw_only=True):
    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if (kind := (config.get("text_config") or {}).get("model_type", "llama")) != "llama":
            raise Unsupported(f"{config['model_type']} over {kind}")
        return super().from_config(config)


class Mistral(Family, kw_only=True):
    max_position_embeddings: Size = 131072
    num_key_value_heads: Size | None = 8
    sliding_window: Size | None = 4096

    def mixer(self, index: int) -> BlockSpec:
        slides = not self.layer_types or self.layer_types[index] == "sliding_attention"
        return self.attention(index, window=self.sliding_window if slides else None)
