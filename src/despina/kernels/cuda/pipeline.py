"""The producer-consumer pipeline of the warp-specialised Gluon kernels.

These kernels are persistent: a program keeps its SM and loops over tasks. A producer warp loads
operands by TMA into pipeline stages in shared memory, for two consumer warpgroups. The consumers
never wait for each other, so one can use the tensor cores while the other does other arithmetic.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# For the second consumer and the producer. The first has the kernel's warps and spare registers.
WARPS, REGISTERS = tl.constexpr((4, 1)), tl.constexpr((240, 24))

# Triton 3.9 has only the first names, and 3.6 only the second.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_SHARED = gl.shared_memory_descriptor
reinterpret = getattr(_SHARED, "reinterpret", None) or _SHARED._reinterpret
barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Among one warpgroup's threads.


class Pipeline(NamedTuple):
    """Producer and consumers each count iterations. Iteration `it` uses stage it % len(stages)."""

    stages: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # An mbarrier for each stage.
    empty: gl.shared_memory_descriptor


def tma_descriptor(tensor: Tensor, *block: int) -> TensorDescriptor:
    """For loading blocks of that shape. Elements outside the tensor read as zeros."""
    swizzle = block[-1] * tensor.itemsize if len(block) > 1 else 0
    layout = gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, len(block))
    return TensorDescriptor.from_tensor(tensor, list(block), layout)


@gluon.jit
def create(stages: gl.shared_memory_descriptor, CONSUMERS: tl.constexpr = 2) -> Pipeline:
    STAGES: tl.constexpr = stages.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(STAGES):
        mbarrier.init(full.index(index), count=1)
        mbarrier.init(empty.index(index), count=CONSUMERS)
    return Pipeline(stages, full, empty)


@gluon.jit
def producer_acquire(pipe: Pipeline, it: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """Wait until the stage is empty. Returns it and its barrier, which now expects `BYTES`."""
    stage, full = producer_wait(pipe, it)
    mbarrier.expect(full, BYTES)
    return stage, full


@gluon.jit
def producer_wait(pipe: Pipeline, it: tl.tensor) -> tl.tuple:
    """The same for a producer that stores to the stage itself, and then calls `producer_commit`."""
    index, phase = _index_and_phase(pipe, it)
    mbarrier.wait(pipe.empty.index(index), phase ^ 1)
    return pipe.stages.index(index), pipe.full.index(index)


@gluon.jit
def producer_commit(full: gl.shared_memory_descriptor) -> None:
    fence_async_shared()
    barrier()
    mbarrier.arrive(full)


@gluon.jit
def consumer_wait(pipe: Pipeline, it: tl.tensor) -> gl.shared_memory_descriptor:
    """Wait until the stage is full, and return it."""
    index, phase = _index_and_phase(pipe, it)
    mbarrier.wait(pipe.full.index(index), phase)
    return pipe.stages.index(index)


@gluon.jit
def consumer_release(pipe: Pipeline, it: tl.tensor) -> None:
    mbarrier.arrive(pipe.empty.index(_index_and_phase(pipe, it)[0]))


@gluon.jit
def _index_and_phase(pipe: Pipeline, it: tl.tensor) -> tl.tuple:
    STAGES: tl.constexpr = pipe.stages.shape[0]
    unsigned = it.to(gl.uint32)  # Unsigned division is cheaper.
    return (unsigned % STAGES).to(gl.int32), (unsigned // STAGES & 1).to(gl.int32)


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """The layout of a WGMMA accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def blocked_layout(columns: int) -> gl.BlockedLayout:
    """The layout in which a warpgroup's loads and stores coalesce."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])
