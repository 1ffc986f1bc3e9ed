"""What all mixers and feed-forwards have in common."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Self

from torch import Tensor

from despina.kernels.interface import Batch, LowRank, Norm, Projection, Residual
from despina.models.decoder import Keeps, LayerCache, Planner
from despina.models.specs import BlockSpec
from despina.models.weights.linear import Linear
from despina.models.weights.loader import Loader


class Block:
    """One rank's share. As it adds to the stream, it also norms that for the block after it."""

    replayable = True  # On the CPU: all of its work goes through the backend, which records it.

    def __init__(self, spec: BlockSpec, load: Loader, next_norm: Norm, **linears: Linear) -> None:
        self.ops, self.next_norm, self.linears = load.backend, next_norm, linears
        self.projections = {name: load.projection(each) for name, each in linears.items()}
        self.post_norm = load.norm(spec.post_norm, spec.hidden_size) if spec.post_norm else None
        self.stream_scale = 1.0
        if spec.stream_scale:
            self.stream_scale = float(load.weights.floats(spec.stream_scale, (1,)))

    def project_add(self, x: Tensor, projection: Projection, stream: Residual) -> Residual:
        if self.post_norm is None:
            return self.ops.project_add(x, projection, stream, self.next_norm)
        x = self.ops.project(x, projection)
        return self.ops.add(x, stream, self.next_norm, self.post_norm, self.stream_scale)

    def with_lora(self, low_ranks: dict[Linear, LowRank]) -> Self:
        block = copy.copy(self)
        block.projections = {
            name: replace(each, low_rank=low_ranks.get(self.linears[name]))
            for name, each in self.projections.items()
        }
        return block


class Mixer(Block, ABC):
    keeps: Keeps
    planner: Planner

    @abstractmethod
    def mix(self, stream: Residual, batch: Batch, cache: LayerCache) -> Tensor:
        """All that involves other rows, or the cache.

        On a GPU the result must be at the same address in every step, for the head's graph.
        """

    def output(self, mixed: Tensor, stream: Residual) -> Residual:
        return self.project_add(mixed, self.projections["out"], stream)


class FeedForward(Block, ABC):
    @abstractmethod
    def forward(self, stream: Residual) -> Residual: ...
