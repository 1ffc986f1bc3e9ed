"""GPU memory that can be given back and taken again at the same addresses, so graphs stay valid.

PyTorch's caching allocator gets the segments of some pools from here, not from `cudaMalloc`. Each
is a range of reserved addresses, and only the memory behind it comes and goes.
"""

import ctypes
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from despina.errors import Unavailable
from despina.models.sizes import in_gib
from despina.protocol.control import MEMORY_TAGS, MemoryTag
from despina.system import cuda_driver

_ARGUMENTS = ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p  # The size, the GPU and the stream.
_ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, *_ARGUMENTS)
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, *_ARGUMENTS)

_ALLOCATORS: list[object] = []  # PyTorch calls them for as long as any of their tensors lives.


class Memory:
    """PyTorch's own, or the host's. It stays where it is."""

    def tagged(self, tag: MemoryTag) -> AbstractContextManager[None]:
        """For what this thread allocates. Do not nest it, or capture or empty the cache in it."""
        return nullcontext()

    def graph_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    def sleep(self, disposable: Iterable[Tensor]) -> None:
        """Those tensors come back as zeros, and all else as it was. Raises `Unavailable`."""

    def wake(self, tags: Collection[str]) -> None:
        """Raises `Unavailable`, and may then be called again."""


class SleepableMemory(Memory):
    def __init__(self, gpu: int) -> None:
        self._segments = segments = Segments(gpu)
        self._allocators = {}
        for tag in MEMORY_TAGS:
            functions = _ALLOCATE(partial(segments.allocate, tag)), _FREE(segments.free)
            pointers = (ctypes.cast(each, ctypes.c_void_p).value for each in functions)
            self._allocators[tag] = getattr(torch._C, "_cuda_customAllocator")(*pointers)  # noqa: B009
            _ALLOCATORS.append((functions, self._allocators[tag]))
        self._graph_pool = torch.cuda.MemPool(self._allocators["kv_cache"])

    @contextmanager
    def tagged(self, tag: MemoryTag) -> Iterator[None]:
        # Only a pool that has been dropped frees its unused segments, so each serves once.
        with torch.cuda.use_mem_pool(torch.cuda.MemPool(self._allocators[tag])):
            yield

    def graph_pool(self) -> Any:
        return self._graph_pool.id

    def sleep(self, disposable: Iterable[Tensor]) -> None:
        torch.cuda.empty_cache()
        whole = (each for each in disposable if each.is_contiguous())
        self._segments.sleep([range(x.data_ptr(), x.data_ptr() + x.nbytes) for x in whole])

    def wake(self, tags: Collection[str]) -> None:
        self._segments.wake(tags)


@dataclass
class _Segment:
    addresses: range
    tag: MemoryTag
    is_mapped: bool = True
    saved: dict[range, int] = field(default_factory=dict)  # Each one's offset in the backup.


class Segments:
    def __init__(self, gpu: int) -> None:
        self._gpu, self._page = gpu, cuda_driver.page_bytes(gpu)
        self._segments: dict[int, _Segment] = {}
        self._backup = range(0)  # Pinned host memory. Pinning is slow, so the next sleep reuses it.

    def allocate(self, tag: MemoryTag, size: int, *_: object) -> int | None:
        """None tells PyTorch that the GPU is out of memory."""
        size, address = -(-size // self._page) * self._page, None
        try:
            address = cuda_driver.reserve_addresses(size)
            cuda_driver.map_memory(address, size, self._gpu)
        except OSError:
            if address:
                cuda_driver.free_addresses(address, size)
            return None
        self._segments[address] = _Segment(range(address, address + size), tag)
        return address

    def free(self, address: int, *_: object) -> None:
        segment = self._segments.pop(address)
        cuda_driver.synchronize()
        if segment.is_mapped:
            cuda_driver.unmap_memory(address, len(segment.addresses))
        cuda_driver.free_addresses(address, len(segment.addresses))

    def sleep(self, disposable: Iterable[range]) -> None:
        """All are awake."""
        holes, size = sorted(disposable, key=lambda each: each.start), 0
        for segment in self._segments.values():
            segment.saved = {}
            for part in _without(segment.addresses, holes):
                segment.saved[part], size = size, size + len(part)
        self._make_room(size)
        cuda_driver.synchronize()
        for address, segment in self._segments.items():
            for part, offset in segment.saved.items():
                cuda_driver.copy_pinned(self._backup[offset], part.start, len(part))
            cuda_driver.unmap_memory(address, len(segment.addresses))
            segment.is_mapped = False

    def wake(self, tags: Collection[str]) -> None:
        waking = [x for x in self._segments.values() if x.tag in tags and not x.is_mapped]
        for count, segment in enumerate(waking):
            try:
                cuda_driver.map_memory(segment.addresses.start, len(segment.addresses), self._gpu)
            except OSError as error:
                for each in waking[:count]:
                    cuda_driver.unmap_memory(each.addresses.start, len(each.addresses))
                needed = in_gib(sum(len(each.addresses) for each in waking))
                raise Unavailable(
                    f"The engine cannot take back its {needed} of the GPU ({error}). Free what "
                    "other programs hold there, and wake it again."
                ) from None
        for segment in waking:
            cuda_driver.zero_memory(segment.addresses.start, len(segment.addresses))
            for part, offset in segment.saved.items():
                cuda_driver.copy_pinned(part.start, self._backup[offset], len(part))
            segment.is_mapped = True
        cuda_driver.synchronize()

    def _make_room(self, size: int) -> None:
        if size <= len(self._backup) <= 2 * size:
            return
        if self._backup:
            cuda_driver.free_pinned(self._backup.start)
        self._backup = range(0)
        try:
            start = cuda_driver.allocate_pinned(size) if size else 0
        except OSError as error:
            raise Unavailable(
                f"Sleep needs {in_gib(size)} of pinned host memory ({error}). Free some, or use "
                "level 2, which drops the weights."
            ) from None
        self._backup = range(start, start + size)


def _without(whole: range, holes: list[range]) -> Iterator[range]:
    """`holes` are in order of their starts. None lies only partly in `whole`."""
    start = whole.start
    for hole in holes:
        if hole and hole.start in whole:
            if hole.start > start:
                yield range(start, hole.start)
            start = max(start, hole.stop)
    if start < whole.stop:
        yield range(start, whole.stop)
