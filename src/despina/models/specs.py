"""A model's architecture as plain data, whichever family it is of. No tensors.

A decoder is a list of layers. Each is a mixer, which looks at earlier positions, and then a
feed-forward. Both are *blocks*: they read the normed residual stream, and add to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec

from despina.models.weights.quantization_config import QuantizationConfig

Size = Annotated[int, msgspec.Meta(gt=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

MAX_HEAD_DIM = 256


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """As `rope_parameters` in config.json has it."""

    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Size
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """Blocks that differ only in their names are equal."""

    module: str = field(compare=False)  # Such as "layers.3.self_attn".
    norm: str = field(compare=False)  # The module that norms its input.
    hidden_size: int

    @property
    @abstractmethod
    def num_parameters(self) -> int:
        """Those of its matrices. Norms and biases add next to nothing."""


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # Of the scores.
    rope: Rope
    window: int | None = None  # How many positions a token attends to. None is all.
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    def __post_init__(self) -> None:
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(
                f"head_dim is {self.head_dim}, and must be even and at most {MAX_HEAD_DIM}"
            )
        if self.num_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")

    @property
    def num_parameters(self) -> int:
        return 2 * (self.num_heads + self.num_kv_heads) * self.head_dim * self.hidden_size


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    width: int
    bias: bool = False

    @property
    def num_parameters(self) -> int:
        return 3 * self.width * self.hidden_size


class LayerSpec(NamedTuple):
    mixer: AttentionSpec
    feed_forward: MlpSpec


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tie_word_embeddings: bool
    dtype: str
    quantization: QuantizationConfig | None = None  # If the checkpoint is quantised.
    # A model that runs through `transformers` has layers here only for estimates of its size.
    not_native: str | None = None  # Why it does.
    stored_values: int = 0  # In its weights, if they are here.

    @property
    def blocks(self) -> Iterator[BlockSpec]:
        return (block for layer in self.layers for block in layer)

    @property
    def attention(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers]

    @property
    def num_parameters(self) -> int:
        tables = self.vocab_size * self.hidden_size * (1 if self.tie_word_embeddings else 2)
        return self.stored_values or tables + sum(each.num_parameters for each in self.blocks)
