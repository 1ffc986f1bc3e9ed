"""What the engine asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from despina.kernels.interface import Backend, Batch, Int32Array, Residual, Spans, StateShapes
from despina.models.group import Group
from despina.models.layers.multimodal_rope import MultimodalRope
from despina.models.pooling import Pooler
from despina.models.weights.linear import Linear


class Unfinished(NamedTuple):
    """A step as far as its last mixer. The rest matters only for rows that get logits."""

    stream: Residual
    mixed: Tensor


Hidden = Residual | Unfinished


class PagedCache(NamedTuple):
    """Some values for each position, as [block, part, head, block_size * width]."""

    parts: int  # Keys and values, or a latent.
    num_heads: int  # The whole model's.
    heads: range  # This rank's.
    width: int
    window: int | None = None  # Older positions may be given away.


class StateCache(NamedTuple):
    """Tensors of a fixed size for each sequence, as [slot, *shape]. They are zero at position 0."""

    tensors: StateShapes


class SharedCache(NamedTuple):
    """An earlier layer's pages."""

    layer: int


Keeps = PagedCache | StateCache | SharedCache
LayerCache = tuple[Tensor, ...]  # Only the first dimension of each may have gaps.
# A function from spans to `Batch.work`, and its other argument. Equal planners share a plan.
Planner = tuple[Callable[[Spans, Any], Int32Array], Hashable]
# It pauses with the share of its work that is done, and ends with [level, token, hidden]. The first
# level is the prompt embeddings, and the others are DeepStack's.
Encoding = Generator[float, None, Tensor]


class Decoder(ABC):
    """One rank's share of it. Each rank has all of the stream, and in the last stage all logits."""

    backend: Backend
    group: Group
    stages = Group()  # A later stage starts from the stream that it gets as prompt embeddings.
    keeps: list[Keeps]  # By layer, as are the planners.
    planners: list[Planner]
    embedding_size: int
    pooler: Pooler | None = None
    encode_media: Callable[[Tensor], Encoding] | None = None
    # Edits the logits, given their rows' tokens, and the lengths of their prompts and of those.
    restrict: Callable[[Tensor, Tensor, Tensor, Tensor], None] | None = None
    on_last_quarter: Callable[[], None] | None = None  # Called as `forward` gets to those layers.
    multimodal_rope: MultimodalRope | None = None
    input_scale = 1.0  # Prompt embeddings are to be multiplied by it.
    replayable: bool  # Whether a step can be recorded or captured.

    @property
    def linears(self) -> list[Linear]:
        """The projections that LoRA can adapt."""
        return []

    def abridged(self) -> Self:
        """A model on the same weights that launches the same kernels, and may skip layers."""
        return self

    @abstractmethod
    def forward(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> Hidden:
        """Each has an entry for each layer."""

    @abstractmethod
    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor:
        """For a decoder that is pooled, these are the rows themselves, normed."""
