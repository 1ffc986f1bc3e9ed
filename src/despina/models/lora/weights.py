"""LoRA adapters on the device.

Those in use lie side by side, as one adapter of a higher rank. Each row of a step is multiplied by
all of it, and keeps only the columns of its own. So any mix of adapters is two dense products for
each projection, with fixed shapes, which a CUDA graph can hold.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.interface import LowRank
from despina.models.decoder import Decoder
from despina.models.families.llama import Llama
from despina.models.layout import Fusion
from despina.protocol.attachments import Adapter, LoraPair

_LEAST_COLUMNS = 16


def column_bytes(model: Decoder) -> int:
    """What one unit of rank takes, if every matrix is adapted."""
    assert isinstance(model, Llama)
    values = sum(len(each.parts) * sum(_widths(each)) for each in model.layout.fusions.values())
    return model.num_layers * values * model.backend.dtype.itemsize


class LoraWeights:
    """It takes memory only for the projections and the columns that have been used."""

    def __init__(self, model: Decoder, max_rows: int) -> None:
        self._base, self._max_rows = model, max_rows
        self._device, self._dtype = model.backend.device, model.backend.dtype
        self._owners = torch.zeros(0, dtype=torch.int32, device=self._device)  # By column.
        # By layer and projection: A and B.T, as [column, part, in] and [column, part, out].
        self._weights: dict[tuple[int, str], list[Tensor]] = {}
        self._foreign: dict[int, Tensor] = {}  # By the number of parts: [row, column, part].

    @property
    def _model(self) -> Llama:
        assert isinstance(self._base, Llama)
        return self._base

    def load(self, number: int, columns: list[int], adapter: Adapter) -> bool:
        """Whether any tensor is new."""
        fusions = self._model.layout.fusions
        homes = {part: name for name, fusion in fusions.items() for part in fusion.parts}
        pairs = {(pair.layer, pair.module): pair for pair in adapter.pairs}
        moved = self._cover({(layer, homes[part]) for layer, part in pairs}, max(columns) + 1)
        where = torch.tensor(columns, device=self._device)
        self._owners[where] = number
        for (layer, name), (down, up) in self._weights.items():
            own = [pairs.get((layer, part)) for part in fusions[name].parts]
            down[where], up[where] = self._fused(fusions[name], own, len(columns))
        return moved

    def cover_all(self) -> None:
        names = self._model.layout.fusions
        self._cover({(layer, x) for layer in range(self._model.num_layers) for x in names}, 1)

    def applied(self, numbers: Tensor) -> Llama:
        """The model for a step whose rows have these adapters, [rows, 1]."""
        foreign = (numbers != self._owners)[:, :, None]
        for parts in self._foreign.values():
            parts[: len(numbers)] = foreign
        return self._adapted

    def _cover(self, places: set[tuple[int, str]], columns: int) -> bool:
        more = max(1 << (columns - 1).bit_length(), _LEAST_COLUMNS) - len(self._owners)
        if more <= 0 and places <= self._weights.keys():
            return False
        self._adapted = model = copy.copy(self._model)  # First, so that the old tensors can go.
        model.adapted = True
        self._owners = F.pad(self._owners, (0, max(more, 0)), value=-1)
        width, model.layers, self._foreign = len(self._owners), [*model.layers], {}
        for layer, name in sorted(places | self._weights.keys()):
            fusion = model.layout.fusions[name]
            parts = len(fusion.parts)
            held = self._weights.get((layer, name)) or [
                self._zeros(0, parts, n) for n in _widths(fusion)
            ]
            held = [F.pad(each, (0, 0, 0, 0, 0, width - len(each))) for each in held]
            self._weights[layer, name] = down, up = held
            if parts not in self._foreign:
                self._foreign[parts] = self._zeros(self._max_rows, width, parts).bool()
            low_rank = LowRank(
                down.flatten(0, 1), up.flatten(0, 1), self._foreign[parts].flatten(1)
            )
            adapted = replace(getattr(model.layers[layer], name), low_rank=low_rank)
            model.layers[layer] = replace(model.layers[layer], **{name: adapted})
        return True

    def _fused(
        self, fusion: Fusion, pairs: list[LoraPair | None], rank: int
    ) -> tuple[Tensor, Tensor]:
        down, ups = self._zeros(rank, len(pairs), len(fusion.inputs.ours)), []
        for part, (pair, outputs) in enumerate(zip(pairs, fusion.parts.values(), strict=True)):
            ups.append(self._zeros(len(outputs.ours), rank, len(pairs)))
            if pair:
                a = self._read(pair.a, pair).view(pair.rank, -1)
                b = self._read(pair.b, pair).view(-1, pair.rank).float() * pair.scale
                down[: pair.rank, part] = a[:, fusion.inputs.ours.start : fusion.inputs.ours.stop]
                ups[-1][:, : pair.rank, part] = b[outputs.ours.start : outputs.ours.stop]
        # Other adapters' rows multiply it by zero, which would make NaN of an overflow.
        return down, fusion.fuse(*ups).permute(1, 2, 0).nan_to_num()

    def _read(self, data: bytes, pair: LoraPair) -> Tensor:
        return torch.from_numpy(np.frombuffer(data, pair.dtype).copy()).to(self._device)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)


def _widths(fusion: Fusion) -> tuple[int, int]:
    return len(fusion.inputs.ours), sum(len(each.ours) for each in fusion.parts.values())
