"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from torch import Tensor

from despina.kernels.interface import AttentionParams, Backend, Batch, Residual
from despina.models.group import Group
from despina.models.weights.linear import Linear


class Unfinished(NamedTuple):
    """A step as far as its last mixer. The rest matters only for rows that get logits."""

    stream: Residual
    mixed: Tensor


Hidden = Residual | Unfinished


class Decoder(ABC):
    """One rank's share of it. Each rank has all of the stream, and gets all of the logits."""

    backend: Backend
    group: Group
    attention: AttentionParams
    embedding_size: int
    replayable: bool  # Whether a step can be recorded or captured.

    @property
    @abstractmethod
    def num_layers(self) -> int: ...

    @property
    def linears(self) -> list[Linear]:
        """The projections that LoRA can adapt."""
        return []

    def first_layers(self, count: int) -> Self:
        """A model on the same weights that launches the same kernels, and may be shallower."""
        return self

    def cache_shape(self, num_blocks: int) -> tuple[int, ...]:
        """[layer, block, (key, value), kv head, block_size * dim]"""
        page = self.backend.block_size * self.attention.head_dim
        return self.num_layers, num_blocks, 2, self.attention.num_kv_heads, page

    @abstractmethod
    def forward(self, batch: Batch, cache: Tensor) -> Hidden: ...

    @abstractmethod
    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor: ...
