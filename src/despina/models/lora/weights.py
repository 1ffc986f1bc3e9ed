"""LoRA adapters on the device.

Those in use lie side by side, as one adapter of a higher rank. Each row of a step is multiplied by
all of it, and keeps only the columns of its own. So any mix of adapters is two dense GEMMs for
each projection, with fixed shapes, which a CUDA graph can hold.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.interface import LowRank
from despina.models.decoder import Decoder
from despina.models.native import NativeDecoder
from despina.models.weights.linear import Linear
from despina.protocol.attachments import Adapter, LoraPair

_LEAST_COLUMNS = 16


def column_bytes(model: Decoder) -> int:
    """What one unit of rank takes, if every matrix is adapted."""
    values = sum(len(each.parts) * sum(_widths(each)) for each in model.linears)
    return values * model.backend.dtype.itemsize


class LoraWeights:
    """It takes memory only for the projections and the columns that have been used."""

    def __init__(self, model: Decoder, max_rows: int) -> None:
        self._model, self._max_rows = model, max_rows
        self._device, self._dtype = model.backend.device, model.backend.dtype
        self._linears = {module: each for each in model.linears for module in each.parts}
        self._owners = torch.zeros(0, dtype=torch.int32, device=self._device)  # By column.
        # A and B.T, as [column, part, in] and [column, part, out].
        self._weights: dict[Linear, list[Tensor]] = {}
        self._foreign: dict[int, Tensor] = {}  # By the number of parts: [row, column, part].

    def load(self, number: int, columns: list[int], adapter: Adapter) -> bool:
        """Whether any tensor is new."""
        pairs = {pair.module: pair for pair in adapter.pairs if pair.module in self._linears}
        moved = self._cover([self._linears[module] for module in pairs], max(columns) + 1)
        where = torch.tensor(columns, device=self._device)
        self._owners[where] = number
        for linear, (down, up) in self._weights.items():
            own = [pairs.get(module) for module in linear.parts]
            down[where], up[where] = self._fused(linear, own, len(columns))
        return moved

    def cover_all(self) -> None:
        self._cover(self._model.linears, 1)

    def applied(self, numbers: Tensor) -> Decoder:
        """The model for a step whose rows have these adapters, [rows, 1]."""
        foreign = (numbers != self._owners)[:, :, None]
        for parts in self._foreign.values():
            parts[: len(numbers)] = foreign
        return self._adapted

    def _cover(self, linears: list[Linear], columns: int) -> bool:
        more = max(1 << (columns - 1).bit_length(), _LEAST_COLUMNS) - len(self._owners)
        if more <= 0 and self._weights.keys() >= set(linears):
            return False
        assert isinstance(self._model, NativeDecoder)
        self._adapted = self._model  # First, so that the old tensors can go.
        self._owners = F.pad(self._owners, (0, max(more, 0)), value=-1)
        width, self._foreign, low_ranks = len(self._owners), {}, {}
        for linear in dict.fromkeys([*self._weights, *linears]):
            parts = len(linear.parts)
            held = self._weights.get(linear) or [self._zeros(0, parts, n) for n in _widths(linear)]
            held = [F.pad(each, (0, 0, 0, 0, 0, width - len(each))) for each in held]
            self._weights[linear] = down, up = held
            if parts not in self._foreign:
                self._foreign[parts] = self._zeros(self._max_rows, width, parts).bool()
            foreign = self._foreign[parts].flatten(1)
            low_ranks[linear] = LowRank(down.flatten(0, 1), up.flatten(0, 1), foreign)
        self._adapted = self._model.with_lora(low_ranks)
        return True

    def _fused(
        self, linear: Linear, pairs: list[LoraPair | None], rank: int
    ) -> tuple[Tensor, Tensor]:
        down, ups = self._zeros(rank, len(pairs), len(linear.inputs.ours)), []
        for part, (pair, outputs) in enumerate(zip(pairs, linear.parts.values(), strict=True)):
            ups.append(self._zeros(len(outputs.ours), rank, len(pairs)))
            if pair:
                a = self._read(pair.a, pair).view(pair.rank, -1)
                b = self._read(pair.b, pair).view(-1, pair.rank).float() * pair.scale
                down[: pair.rank, part] = a[:, linear.inputs.ours.start : linear.inputs.ours.stop]
                ups[-1][:, : pair.rank, part] = b[outputs.ours.start : outputs.ours.stop]
        # Other adapters' rows multiply it by zero, which would make NaN of an overflow.
        return down, linear.fuse(*ups).permute(1, 2, 0).nan_to_num()

    def _read(self, data: bytes, pair: LoraPair) -> Tensor:
        return torch.from_numpy(np.frombuffer(data, pair.dtype).copy()).to(self._device)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)


def _widths(linear: Linear) -> tuple[int, int]:
    outputs = linear.fuse(*(torch.empty(len(each.ours)) for each in linear.parts.values()))
    return len(linear.inputs.ours), len(outputs)
