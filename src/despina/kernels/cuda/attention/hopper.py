"""What the two attention kernels for Hopper share."""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from despina.kernels.cuda.attention.work import BLOCK, PREFILL_BM, Shape
from despina.kernels.cuda.pipeline import blocked_layout, mma_layout, tma_descriptor

BM = tl.constexpr(PREFILL_BM.value // 2)  # A warpgroup's query rows.
BOX = tl.constexpr(64)  # The TMA box's width: WGMMA reads shared memory in rows of this size.


def cache_descriptor(cache: Tensor, head_dim: int) -> TensorDescriptor:
    """A row for each key or value, and rows that span the gaps between blocks."""
    size = (len(cache) - 1) * cache.stride(0) + cache[0].numel()
    rows = cache.as_strided((size // head_dim, head_dim), (head_dim, 1))
    return tma_descriptor(rows, BLOCK.value, BOX.value)


@gluon.jit
def first_row(block: tl.tensor, page: tl.tensor, shape: Shape) -> tl.tensor:
    """In `cache_descriptor`. A block's pages are each head's keys, and then each head's values."""
    return block * (shape.BLOCK_STRIDE // (shape.ROTATED + shape.DIM)) + page * BLOCK


@gluon.jit
def task_of(wave: tl.tensor) -> tl.tensor:
    """Tasks are sorted longest first, so programs take them in snake order to balance the load."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return wave * programs + gl.where(wave % 2 == 0, program, programs - 1 - program)


@gluon.jit
def num_waves(tasks: tl.tensor) -> tl.tensor:
    whole = tasks // gl.num_programs(0)
    return whole + (task_of(whole) < tasks)


@gluon.jit
def query_heads(q_rows: tl.tensor, shape: Shape) -> tl.tensor:
    """How many query heads each row of an item lies after its first."""
    return q_rows // shape.GROUP * (shape.NUM_KV * shape.GROUP) + q_rows % shape.GROUP


@gluon.jit
def clear_past(values: gl.shared_memory_descriptor, count: tl.tensor) -> None:
    """Zero stale values, which may be NaN. Warpgroups may do so at once: they write the same."""
    BLOCKED: tl.constexpr = blocked_layout(values.shape[1])
    kept = gl.arange(0, values.shape[0], gl.SliceLayout(1, BLOCKED))[:, None] < count
    values.store(gl.where(kept, values.load(BLOCKED), 0.0))


@gluon.jit
def softmax(
    scores: tl.tensor,
    row_max: tl.tensor,
    own: "tl.tensor | None",  # Each row's position in the tile. None if they see all of it.
    shape: Shape,
) -> tl.tuple:
    """The softmax's numerators, in base 2, and the new row max."""
    if own is not None:
        key = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = key <= own[:, None]
        if shape.WINDOW > 0:
            visible &= key > (own - shape.WINDOW)[:, None]
        scores = gl.where(visible, scores, float("-inf"))
    row_max = gl.maximum(row_max, gl.max(scores, 1) * shape.SCALE)
    return gl.exp2(scores * shape.SCALE - row_max[:, None]), row_max


@gluon.jit
def operand_a(p: tl.tensor, DTYPE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(p.to(DTYPE), gl.DotOperandLayout(0, mma_layout(COLUMNS), 2))


@gluon.jit
def scaled_rows(acc: tl.tensor, factors: tl.tensor) -> tl.tensor:
    rows = gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)
    return acc * rows[:, None]
