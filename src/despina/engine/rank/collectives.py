"""What the ranks of one engine compute together, on torch.distributed.

GPUs of their own talk by NCCL, inside the CUDA graphs. CPUs, and ranks that share a GPU, which NCCL
refuses, talk by Gloo.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from despina.models.group import Group
from despina.protocol import peers

_PATIENCE = timedelta(hours=2)  # The others wait here while one rank reads a slow disk.
_SET_TIMER_SLACK = 29
_SLACK_NS = 10**8


class RankLost(Exception):
    """Another rank has ended, so this one is of no more use."""


class Store:
    """Where the ranks leave each other their addresses. Rank 0 opens it."""

    def __init__(self, host: str, port: int = 0) -> None:
        options: dict[str, Any] = {"is_master": not port, "wait_for_workers": False}
        if not port:  # Left to itself, it would listen on every interface.
            listener = peers.listen(host)
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
        self.port = port
        self.inner = torch._C._distributed_c10d.TCPStore(host, port, timeout=_PATIENCE, **options)

    def of_group(self, name: str) -> Any:
        return torch._C._distributed_c10d.PrefixStore(name, self.inner)


class GlooGroup(Group):
    alone = capturable = False

    def __init__(self, store: Any, rank: int, size: int, own_host: str) -> None:
        self.rank, self.size = rank, size
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = _PATIENCE, 1
        with _drowsy_threads():
            options._devices = [gloo.create_device(hostname=own_host)]
            self._gloo = gloo(store, rank, size, options)

    def all_reduce(self, part: Tensor) -> Tensor:
        return _sum_in_order(self.all_gather(part))

    def all_gather(self, part: Tensor) -> Tensor:
        parts = torch.empty((self.size, *part.shape), dtype=part.dtype)
        _complete(self._gloo._allgather_base, parts.view(-1), part.cpu().reshape(-1))
        return parts.to(part.device)

    def broadcast(self, tensor: Tensor) -> None:
        tensor.copy_(self.all_gather(tensor)[0])

    def least(self, number: int) -> int:
        return int(self.all_gather(torch.tensor([number])).min())

    def send(self, tensor: Tensor) -> None:
        _complete(self._gloo.send, [tensor.cpu()], self.rank + 1, 0)

    def receive(self, tensor: Tensor) -> None:
        arriving = torch.empty_like(tensor, device="cpu")
        _complete(self._gloo.recv, [arriving], self.rank - 1, 0)
        tensor.copy_(arriving)


class NcclGroup(Group):
    alone = False

    def __init__(self, store: Any, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self._device = rank, size, device
        # The ranks' supervisor does the watching, and needs no polling for it.
        for name in ("ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "ASYNC_ERROR_HANDLING"):
            os.environ.setdefault(f"TORCH_NCCL_{name}", "0")
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = _PATIENCE
        with _drowsy_threads():
            self._nccl = nccl(store, rank, size, options)
        self.least(0)  # The first call connects, which cannot be captured.

    def all_reduce(self, part: Tensor) -> Tensor:
        if self.sums_in_order and self.size > 2:
            return _sum_in_order(self.all_gather(part))
        self._nccl.allreduce([part], _on_this_stream(dist.AllreduceOptions()))
        return part

    def all_gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty((self.size, *part.shape))
        options = _on_this_stream(torch._C._distributed_c10d.AllgatherOptions())
        self._nccl._allgather_base(parts.view(-1), part.reshape(-1), options)
        return parts

    def broadcast(self, tensor: Tensor) -> None:
        self._nccl.broadcast([tensor], _on_this_stream(dist.BroadcastOptions()))

    def least(self, number: int) -> int:
        return int(self.all_gather(torch.tensor([number], device=self._device)).min())

    def send(self, tensor: Tensor) -> None:
        self._nccl.send([tensor], self.rank + 1, 0).wait()  # The stream waits, and not the host.

    def receive(self, tensor: Tensor) -> None:
        self._nccl.recv([tensor], self.rank - 1, 0).wait()


def _complete(start: Callable[..., Any], *arguments: Any) -> None:
    try:
        start(*arguments).wait()
    except RuntimeError as error:
        raise RankLost from error


def _on_this_stream(options: Any) -> Any:
    options.asyncOp = False
    return options


@contextmanager
def _drowsy_threads() -> Iterator[None]:
    """Threads started here may oversleep their timers, but not their sockets.

    Gloo's wakes a hundred times a second for nothing, which costs an idle rank 0.5% of a core.
    """
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_TIMER_SLACK, ctypes.c_ulong(_SLACK_NS), 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_TIMER_SLACK, ctypes.c_ulong(0), 0, 0, 0)  # The default.


def _sum_in_order(parts: Tensor) -> Tensor:
    total = parts[0].float()
    for other in parts[1:]:
        total += other
    return total.to(parts.dtype)
