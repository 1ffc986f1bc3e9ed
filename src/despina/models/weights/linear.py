"""How some of a checkpoint's matrices become one rank's projection."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    size: int  # In the checkpoint.
    ours: range  # This rank's share.

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, range(size))

    def times(self, width: int) -> "Axis":
        """From heads to their values."""
        return Axis(self.size * width, range(self.ours.start * width, self.ours.stop * width))


@dataclass(frozen=True, eq=False)
class Linear:
    parts: dict[str, Axis]  # By module, such as "layers.3.mlp.up_proj": its outputs.
    inputs: Axis
    bias: bool = False
    fuse: Callable[..., Tensor] = lambda only: only  # From the parts' rows to the projection's.
    row_parallel: bool = False  # Each rank has some of the inputs, so the results are all-reduced.


def interleaved(*parts: Tensor) -> Tensor:
    """A row of each in turn, as gate and up are fused."""
    return torch.stack(parts, dim=1).flatten(0, 1)
