"""Copies KV blocks to host memory and back. On a GPU they have a stream of their own."""

import weakref

import torch
from torch import Tensor

from despina.engine.steps import Changes
from despina.errors import StartupError


class HostBlocks:
    def __init__(self, pool: Tensor, num_blocks: int) -> None:
        self._device = pool.movedim(1, 0)  # [block, plane, ...], as the host's is.
        self._host = torch.empty(num_blocks, *self._device.shape[1:], dtype=pool.dtype)
        self._stream = torch.cuda.Stream() if pool.is_cuda else None
        if pool.is_cuda:  # PyTorch's own pinned memory comes in powers of two.
            cuda, address = torch.cuda.cudart(), self._host.data_ptr()
            if int(cuda.cudaHostRegister(address, self._host.nbytes, 0)):
                raise StartupError("So much memory cannot be pinned. Lower --kv-offloading-size.")
            weakref.finalize(self, cuda.cudaHostUnregister, address).atexit = False

    def store(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            self._host[target].copy_(self._device[source], non_blocking=True)

    def start(self, changes: Changes) -> None:
        """They follow the work that is queued so far, and run beside what is queued next."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self.store(changes.stores)
            for source, target in changes.loads:
                self._device[target].copy_(self._host[source], non_blocking=True)

    def join(self) -> None:
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
