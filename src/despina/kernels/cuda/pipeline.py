"""What the kernels in Gluon share. It lets the warps of a program do different jobs.

Such a program keeps its processor, and takes one task after another. One warp loads operands into
the stages of a *ring* in shared memory. Two *teams* of four warps use them. The teams never wait
for each other, so the tensor cores work for one while the other does the rest of its arithmetic.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Of the second team and the loader. The first team has the kernel's own warps, and what is left.
WARPS, REGISTERS = tl.constexpr((4, 1)), tl.constexpr((240, 24))

# Triton 3.9 has only the first names, and 3.6 only the second.
load_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_SHARED = gl.shared_memory_descriptor
reinterpret = getattr(_SHARED, "reinterpret", None) or _SHARED._reinterpret


class Ring(NamedTuple):
    """Its users count their *turns*, and each turn has the next stage."""

    stages: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor  # A barrier for each stage.
    free: gl.shared_memory_descriptor


def described(tensor: Tensor, *block: int) -> TensorDescriptor:
    """For loading blocks of that shape. What lies outside the tensor reads as zeros."""
    swizzle = block[-1] * tensor.itemsize if len(block) > 1 else 0
    layout = gl.NVMMASharedLayout(swizzle, 8 * tensor.itemsize, len(block))
    return TensorDescriptor.from_tensor(tensor, list(block), layout)


@gluon.jit
def new_ring(stages: gl.shared_memory_descriptor) -> Ring:
    COUNT: tl.constexpr = stages.shape[0]
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(full.index(index), count=1)
        mbarrier.init(free.index(index), count=2)
    return Ring(stages, full, free)


@gluon.jit
def claim(ring: Ring, turn: tl.tensor, BYTES: tl.constexpr) -> tl.tuple:
    """For the loader: the stage, once it is free, and the barrier that awaits those bytes."""
    index, lap = _position(ring, turn)
    mbarrier.wait(ring.free.index(index), lap ^ 1)
    mbarrier.expect(ring.full.index(index), BYTES)
    return ring.stages.index(index), ring.full.index(index)


@gluon.jit
def take(ring: Ring, turn: tl.tensor) -> gl.shared_memory_descriptor:
    """For a team: the stage, once it is full."""
    index, lap = _position(ring, turn)
    mbarrier.wait(ring.full.index(index), lap)
    return ring.stages.index(index)


@gluon.jit
def release(ring: Ring, turn: tl.tensor) -> None:
    mbarrier.arrive(ring.free.index(_position(ring, turn)[0]))


@gluon.jit
def _position(ring: Ring, turn: tl.tensor) -> tl.tuple:
    COUNT: tl.constexpr = ring.stages.shape[0]
    unsigned = turn.to(gl.uint32)  # Which is divided more cheaply.
    return (unsigned % COUNT).to(gl.int32), (unsigned // COUNT & 1).to(gl.int32)


@gluon.constexpr_function
def sums_layout(columns: int) -> gl.NVMMADistributedLayout:
    """As the tensor cores give them to a team."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def rows_layout(columns: int) -> gl.BlockedLayout:
    """As a team reads and writes memory best."""
    return gl.BlockedLayout([1, 8], [256 // columns, columns // 8], [4, 1], [1, 0])
