"""Where each layer's pages and states lie in memory.

The pool is bytes, [plane, block, page]. A layer has one plane, or a share of each of its pages, in
the blocks of its group. So a block is the same size whichever group holds it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from despina.models.decoder import Keeps, LayerCache, PagedCache, SharedCache, StateCache
from despina.models.group import Group

_ALIGNMENT = 256
_FULL_WEIGHT = 4  # Waste grows with a sequence's length where all positions are kept.
_GROUP_COST = 0.01  # Each group's table is more work for the host.


class _Place(NamedTuple):
    group: int
    plane: int
    offset: int  # In a page.


class CacheLayout:
    def __init__(self, keeps: Sequence[Keeps], block_size: int, dtype: torch.dtype) -> None:
        self._keeps, self._block_size, self._dtype = keeps, block_size, dtype
        self._paged = {at: x for at, x in enumerate(keeps) if isinstance(x, PagedCache)}
        self.page_bytes = max(map(self._bytes, self._paged.values()), default=_ALIGNMENT)
        self.planes = min(range(1, len(self._paged) + 1), key=self._cost, default=1)
        self.windows, self._places = self._packed(self.planes)
        tensors = (x for each in keeps if isinstance(each, StateCache) for x in each.tensors)
        self._state_bytes = sum(_aligned(*x) for x in tensors)
        self.snapshot_blocks = -(-self._state_bytes // self.block_bytes)

    def match(self, stages: Group, windows: Iterable[int | None]) -> None:
        """Have the same groups as the other stages, since one scheduler keeps all their accounts.

        `windows` are all that the model has, each once.
        """
        counts = Counter({each: stages.most(self.windows.count(each)) for each in windows})
        self.planes = next(x for x in count(1) if Counter(self._packed(x)[0]) <= counts)
        (own, places), self.windows = self._packed(self.planes), tuple(counts.elements())
        groups = [self.windows.index(x) + group - own.index(x) for group, x in enumerate(own)]
        self._places = {layer: x._replace(group=groups[x.group]) for layer, x in places.items()}
        self.snapshot_blocks = stages.most(-(-self._state_bytes // self.block_bytes))

    @property
    def block_bytes(self) -> int:
        return self.planes * self.page_bytes

    @property
    def uniform(self) -> PagedCache | None:
        """What every page holds, if that is the same and there is nothing else."""
        shapes = {each._replace(window=None) for each in self._paged.values()}
        return shapes.pop() if len(shapes) == 1 and not self.snapshot_blocks else None

    def group(self, layer: int) -> int:
        """A layer that has no pages is given the first, whose table it does not read."""
        if isinstance(keeps := self._keeps[layer], SharedCache):
            layer = keeps.layer
        return self._places[layer].group if layer in self._places else 0

    def new_states(self, num_slots: int, device: torch.device) -> Tensor:
        """[slot, plane, block, page], so that a slot is laid out as its snapshot is."""
        shape = num_slots, self.planes, self.snapshot_blocks, self.page_bytes
        return torch.empty(shape, dtype=torch.uint8, device=device)

    def views(self, pool: Tensor, states: Tensor) -> list[LayerCache]:
        """For each layer."""
        views: list[LayerCache] = []
        offset = 0
        for layer, keeps in enumerate(self._keeps):
            if isinstance(keeps, SharedCache):
                views.append(views[keeps.layer])
            elif isinstance(keeps, PagedCache):
                _, plane, start = self._places[layer]
                shape = keeps.parts, len(keeps.heads), self._block_size * keeps.width
                views.append((_view(pool[plane], start, shape, self._dtype),))
            else:
                tensors = []
                for shape_of_state, dtype in keeps.tensors:
                    tensors.append(_view(states.flatten(1), offset, shape_of_state, dtype))
                    offset += _aligned(shape_of_state, dtype)
                views.append(tuple(tensors))
        return views

    def _bytes(self, keeps: PagedCache) -> int:
        values = keeps.parts * len(keeps.heads) * self._block_size * keeps.width
        return values * self._dtype.itemsize

    def _packed(self, planes: int) -> tuple[tuple[int | None, ...], dict[int, _Place]]:
        """Each group's window, and each layer's place."""
        by_window, places = defaultdict(list), {}
        for layer, keeps in self._paged.items():
            by_window[keeps.window].append(layer)
        windows: list[int | None] = []
        for window, layers in by_window.items():
            plane, offset = planes, 0
            for layer in layers:
                if offset + (size := self._bytes(self._paged[layer])) > self.page_bytes:
                    plane, offset = plane + 1, 0
                if plane == planes:
                    plane = 0
                    windows.append(window)
                places[layer] = _Place(len(windows) - 1, plane, offset)
                offset += size
        return tuple(windows or [None]), places  # An encoder's blocks hold nothing.

    def _cost(self, planes: int) -> float:
        windows, _ = self._packed(planes)
        memory = planes * sum(1 if each else _FULL_WEIGHT for each in windows)
        return memory * (1 + _GROUP_COST * len(windows))


def _aligned(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _view(rows: Tensor, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Some bytes of each row, as [row, *shape]."""
    values = rows[:, offset : offset + math.prod(shape) * dtype.itemsize].view(dtype)
    shaped: Tensor = values.unflatten(1, shape)
    # Kernels are compiled for the stride, so a trial's lone row must have that of many.
    return shaped.as_strided(shaped.shape, (rows.stride(0) // dtype.itemsize, *shaped.stride()[1:]))
