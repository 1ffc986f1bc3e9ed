"""Launching kernels, and compiling them ahead of use.

From Hopper on, kernels use programmatic dependent launch (PDL): each may start while the previous
one still runs. Until it calls `pdl_sync`, it may write nothing, and read nothing that the previous
kernel writes. All older kernels have ended, because each waits before it triggers the next.
(`linear/gemv.py` has the one exception.) A program with no work may exit without waiting, as long
as another program waits.
"""

import gc
import math
import os
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.errors import StartupError

_compiled_ahead: ContextVar[list[Any] | None] = ContextVar("compiled_ahead", default=None)


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90.
    num_sms: int
    shared_bytes: int  # The most shared memory that one program (thread block) may use.

    @classmethod
    def of(cls, device: torch.device) -> Self:
        properties: Any = torch.cuda.get_device_properties(device)
        capability = 10 * properties.major + properties.minor
        return cls(
            capability, properties.multi_processor_count, properties.shared_memory_per_block_optin
        )

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def hopper(self) -> bool:
        """Whether it has PDL and the tensor memory accelerator (TMA): Hopper and later."""
        return self.capability >= 90

    @property
    def has_wgmma(self) -> bool:
        """Whether it has warpgroup MMA (WGMMA), which Blackwell dropped."""
        return self.capability == 90


@dataclass(frozen=True)
class Policy:
    """What an engine's settings ask of the kernels."""

    max_drafts: int = 0  # For a stream, in one step.
    deterministic: bool = False  # A row has the same bits in any step.


class Launcher:
    def __init__(self, device: torch.device, card: Card, policy: Policy, max_samples: int) -> None:
        self.device, self.card, self.policy, self.max_samples = device, card, policy, max_samples
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        pdl, ahead = self.card.hopper, _compiled_ahead.get()
        # Which multiplications are fused depends on the tile.
        fuses = not self.policy.deterministic
        options |= {"PDL": pdl, "launch_pdl": pdl, "enable_fp_fusion": fuses}
        compiled = kernel.run(*args, grid=grid, warmup=ahead is not None, **options)
        if ahead is not None:
            ahead.append(compiled)

    def buffer(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """The same memory on every call, so that graphs can share it. Zero at first."""
        key = name, dtype, shape
        if key not in self._buffers:
            zeros = torch.zeros(math.prod(shape), dtype=dtype, device=self.device)
            self._buffers[key] = zeros.view(shape)
        return self._buffers[key]

    @cached_property
    def one(self) -> Tensor:
        return torch.ones((), device=self.device)


@contextmanager
def compiling_ahead() -> Iterator[list[Any]]:
    """Within the block, launches compile in parallel and do not run. Yields the kernels."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise _no_toolchain("there is no C compiler")
    kernels: list[Any] = []
    token = _compiled_ahead.set(kernels)
    gc.disable()  # Before Python 3.11.8, a collection can break `ast.parse` in another thread.
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
            with triton.AsyncCompileMode(threads):
                yield kernels
            kernels[:] = {each.result() if hasattr(each, "result") else each for each in kernels}
            # Each kernel is called through a C module, which Triton builds and keeps on disk.
            build = triton.runtime.driver.active.launcher_cls
            list(threads.map(lambda kernel: build(kernel.src, kernel.metadata), kernels))
    except subprocess.CalledProcessError:
        raise _no_toolchain("the C compiler failed") from None
    finally:
        gc.enable()
        _compiled_ahead.reset(token)


def _no_toolchain(cause: str) -> StartupError:
    return StartupError(
        f"The GPU kernels cannot be built, because {cause}. Install gcc and Python's headers "
        "(on Debian and Ubuntu: apt install gcc python3-dev)."
    )


@triton.jit
def pdl_sync(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel to end, then trigger the launch of the next."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor, sizes: tl.tensor) -> None:
    """Prefetch into the L2 cache, on Hopper. Addresses and sizes are multiples of 16 bytes."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;"
        " mov.u32 $0, 0; }",
        "=r,l,r",
        [addresses.to(tl.int64), sizes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def itemsize(pointer: tl.tensor) -> int:
    return pointer.dtype.element_ty.primitive_bitwidth // 8  # type: ignore[no-any-return]


@triton.jit
def arrives_last(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Whether this is the last of the `expected` programs that share the counter to get here.

    If so, it can read the others' stores with the cache modifier ".cg". The counter is reset.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == expected - 1
    tl.store(counter, 0, mask=last)
    return last
