"""A KV cache as bytes that other processes can map, and copies between such memories.

A *run* is the pages of some neighbouring heads, for one plane, one block, and one part.
Caches of any size and any share of the heads then differ only in where their runs begin.
"""

import ctypes
import math
import mmap
import os
import secrets
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from despina.engine.cache.handoff.wire import Description, Layout
from despina.system import cuda_driver

Addresses = NDArray[np.int64]

_STAGING_BYTES = 2**24


def run_offsets(layout: Layout, blocks: list[int], first_head: int, num_heads: int) -> Addresses:
    if not (
        all(0 <= block < layout.blocks for block in blocks)
        and 0 <= first_head < first_head + num_heads <= layout.heads
    ):
        raise ConnectionError("the peer named pages outside the cache")
    parts = np.array(blocks, np.int64)[:, None] * layout.parts + np.arange(layout.parts)
    parts = np.arange(layout.planes)[:, None, None] * (layout.parts * layout.blocks) + parts
    return np.asarray((parts.ravel() * layout.heads + first_head) * layout.page_bytes, np.int64)


def this_machine() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


class CacheMemory(ABC):
    """Any thread may use it, once it has called `enter_thread`."""

    gpu: int | None = None

    def __init__(self, cache: Tensor) -> None:
        self.layout, self.address = Layout(*cache.shape), cache.data_ptr()
        self.cache = cache.flatten(2)  # Bytes, [plane, block, page].

    def describe(self) -> Description:
        return Description(self.layout, this_machine(), *self._export())

    def staged(
        self, runs: Addresses, size: int
    ) -> Iterator[tuple[Addresses, Addresses, memoryview]]:
        """Some runs at a time, with room for them in host memory: its addresses, and its bytes."""
        at_once = max(_STAGING_BYTES // size, 1)
        room = torch.empty(at_once * size, dtype=torch.uint8, pin_memory=self.gpu is not None)
        for start in range(0, len(runs), at_once):
            some = runs[start : start + at_once]
            places = room.data_ptr() + size * np.arange(len(some))
            yield some, places, room.numpy().data[: size * len(some)]

    @abstractmethod
    def enter_thread(self) -> None: ...

    @abstractmethod
    def copy(self, sources: Addresses, targets: Addresses, size: int) -> None:
        """Returns when it is done."""

    @abstractmethod
    def mapped(self, other: Description) -> AbstractContextManager[int]:
        """The address of another process's cache. Raises `OSError` if it cannot be had."""

    @abstractmethod
    def _export(self) -> tuple[bytes, int]: ...


class HostMemory(CacheMemory):
    """An anonymous file, which a process of the same user opens through /proc."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._name = f"despina-kv-{secrets.token_hex(8)}"
        self._descriptor = os.memfd_create(self._name)
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, math.prod(shape))
        mapping = mmap.mmap(self._descriptor, 0)
        super().__init__(torch.frombuffer(mapping, dtype=torch.uint8).view(shape))

    def enter_thread(self) -> None:
        pass

    def copy(self, sources: Addresses, targets: Addresses, size: int) -> None:
        # PyTorch would start a second team of OpenMP threads, which slows the first.
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            ctypes.memmove(target, source, size)

    @contextmanager
    def mapped(self, other: Description) -> Iterator[int]:
        path, _, name = other.handle.decode().partition(" ")
        if not name or name not in str(Path(path).readlink()):  # It may be in another container.
            raise FileNotFoundError(path)
        with Path(path).open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        with closing(mapping):
            yield int(np.frombuffer(mapping, np.uint8).ctypes.data)

    def _export(self) -> tuple[bytes, int]:
        return f"/proc/{os.getpid()}/fd/{self._descriptor} {self._name}".encode(), 0


class GpuMemory(CacheMemory):
    """Mapped by CUDA IPC, also from another GPU if the two can reach each other."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        super().__init__(torch.zeros(shape, dtype=torch.uint8, device=device))
        self.gpu = device.index

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.gpu)
        torch.cuda.set_stream(torch.cuda.Stream())  # So that copies run beside the steps.
        torch.cuda.current_stream().synchronize()  # This gives the thread the device's context.

    def copy(self, sources: Addresses, targets: Addresses, size: int) -> None:
        from despina.kernels.cuda import copy_runs

        pairs = torch.from_numpy(np.stack([sources, targets], 1)).pin_memory()
        copy_runs(pairs, size)  # The kernel reads them where they are.
        torch.cuda.current_stream().synchronize()

    @contextmanager
    def mapped(self, other: Description) -> Iterator[int]:
        if not other.handle:
            raise OSError("its memory cannot be shared")
        base = cuda_driver.open_memory(other.handle)
        try:
            yield base + other.offset
        finally:
            cuda_driver.close_memory(base)

    def _export(self) -> tuple[bytes, int]:
        try:
            return cuda_driver.export_memory(self.address)
        except OSError:  # As with PyTorch's expandable segments.
            return b"", 0
