"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from torch import Tensor

from despina.kernels.interface import Backend, Batch, Heads, Residual
from despina.models.group import Group


class Unfinished(NamedTuple):
    """A step as far as its last attention. The rest matters only for rows that get logits."""

    stream: Residual
    attended: Tensor


Hidden = Residual | Unfinished


class Decoder(ABC):
    """One rank's share of it. Each rank has all of the stream, and gets all of the logits."""

    backend: Backend
    group: Group
    heads: Heads
    kv_heads: range  # Which of the whole model's these are.
    embedding_size: int
    replayable: bool  # Whether a step can be recorded or captured.

    @property
    @abstractmethod
    def num_layers(self) -> int: ...

    def first_layers(self, count: int) -> Self:
        """A model on the same weights that launches the same kernels, and may be shallower."""
        return self

    def cache_shape(self, num_blocks: int) -> tuple[int, ...]:
        """[layer, block, (key, value), kv head, block_size * dim]"""
        page = self.backend.block_size * self.heads.dim
        return self.num_layers, num_blocks, 2, self.heads.num_kv, page

    @abstractmethod
    def forward(self, batch: Batch, cache: Tensor) -> Hidden: ...

    @abstractmethod
    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor: ...
