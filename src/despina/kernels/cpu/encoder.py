"""An encoder's kernels: bidirectional attention over packed sequences, and LayerNorm.

As in paged attention, the keys are split at fixed positions, so the bits depend on no other row.
"""

import math
from typing import NamedTuple

from torch import Tensor

from despina.kernels.cpu.attention import (
    BLOCK_M,
    SCORES_STRIDE,
    SPLIT_SIZE,
    accumulate,
    clear_partial,
    combine_partials,
    partial_floats,
    scale_into,
    softmax,
)
from despina.kernels.cpu.launch import Kernel
from despina.kernels.cpu.rowwise import ITEM_ROWS, copy
from despina.kernels.cpu.tiles import PANEL
from despina.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    as_bytes,
    claim,
    fma,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    splat,
    stack_floats,
    store_first,
    where,
)
from despina.kernels.encoder import ITEM_WORDS
from despina.kernels.interface import AttentionParams, LayerNorm

QUERIES_EACH = 8 * BLOCK_M  # They share the work of laying keys and values out as panels.


def attend_packed(projected: Tensor, params: AttentionParams, work: Tensor, out: Tensor) -> Tensor:
    assert projected.is_contiguous()
    pointers = projected.data_ptr(), out.data_ptr(), work.data_ptr()
    heads = params.num_heads, params.head_dim, params.softmax_scale
    _attend_packed.launch(*pointers, *heads, parallel=True)
    return out


class PackedJob(NamedTuple):
    projected: Floats  # [row, (query, key, value), head, dim]
    out: Floats
    work: Ints
    num_heads: int
    dim: int
    scale: float


@Kernel
def _attend_packed(shared: Pointer[PackedJob]) -> None:
    job = shared[0]
    dim, hidden, size = job.dim, job.num_heads * job.dim, partial_floats(job.dim)
    width = size - 2 * LANES
    queries, accs = stack_floats(QUERIES_EACH * dim), stack_floats(QUERIES_EACH * size)
    keys = stack_floats(SPLIT_SIZE * dim)  # [panel, dim, PANEL]
    values = stack_floats(SPLIT_SIZE * width)
    scores, partials = stack_floats(BLOCK_M * SCORES_STRIDE), stack_floats(BLOCK_M * size)
    for at in range(SPLIT_SIZE * dim):  # Junk is masked, but denormals would be slow.
        keys[at] = 0.0
    for at in range(SPLIT_SIZE * width):
        values[at] = 0.0
    while True:
        task = claim(shared)
        if task >= job.work[0] * job.num_heads:
            return
        item = job.work + (1 + task // job.num_heads * ITEM_WORDS)
        column = task % job.num_heads * dim
        first_row, length, first_query = item[0], item[1], item[2]
        own = job.projected + (first_row * 3 * hidden + column)
        num_queries = min(length - first_query, QUERIES_EACH)
        for row in range(num_queries):
            scale_into(own + (first_query + row) * 3 * hidden, job.scale, queries + row * dim, dim)
            clear_partial(accs + row * size, size)
        for base in range(0, length, SPLIT_SIZE):
            end = min(length - base, SPLIT_SIZE)
            for token in range(end):
                key = own + ((base + token) * 3 + 1) * hidden
                in_panel = keys + (token // PANEL * PANEL * dim + token % PANEL)
                for at in range(dim):
                    in_panel[at * PANEL] = key[at]
                copy(key + hidden, values + token * width, dim)
            for first in range(0, num_queries, BLOCK_M):
                rows, block = min(num_queries - first, BLOCK_M), queries + first * dim
                for token in range(0, end, PANEL):
                    panel = as_bytes(keys + token * dim)
                    sums = scores + token
                    accumulate(
                        sums, SCORES_STRIDE, block, dim, panel, 4 * PANEL, rows, dim, False, panel
                    )
                for row in range(rows):
                    summary = partials + (row * size + width)
                    softmax(scores + row * SCORES_STRIDE, 0, end, 0, end - 1, summary)
                for at in range(0, width, PANEL):
                    panel = as_bytes(values + at)
                    sums = partials + at
                    accumulate(
                        sums, size, scores, SCORES_STRIDE, panel, 4 * width, rows, end, False, panel
                    )
                combine_partials(partials, accs + first * size, rows, size)
        for row in range(num_queries):
            acc, out = accs + row * size, job.out + (first_row + first_query + row) * hidden
            scale_into(acc, 1 / lane_sum(load(acc + width)), out + column, dim)


def layer_norm(x: Tensor, norm: LayerNorm, out: Tensor) -> Tensor:
    pointers = (each.data_ptr() for each in (x, norm.weight, norm.bias, out))
    _layer_norm.launch(*pointers, *x.shape, norm.eps, parallel=len(x) > ITEM_ROWS)
    return out


class LayerNormJob(NamedTuple):
    x: Floats
    weight: Floats
    bias: Floats
    out: Floats
    rows: int
    width: int
    eps: float


@Kernel
def _layer_norm(shared: Pointer[LayerNormJob]) -> None:
    job = shared[0]
    width = job.width
    while True:
        item = claim(shared)
        if item * ITEM_ROWS >= job.rows:
            return
        for row in range(item * ITEM_ROWS, min((item + 1) * ITEM_ROWS, job.rows)):
            x, out = job.x + row * width, job.out + row * width
            total, squares = splat(0.0), splat(0.0)
            for at in range(0, width, LANES):
                total = total + load_first(x + at, width - at)
            mean = lane_sum(total) / width
            for at in range(0, width, LANES):
                centred = load_first(x + at, width - at) - mean
                centred = where(lane_numbers() >= width - at, 0.0, centred)
                squares = fma(centred, centred, squares)
            scale = 1 / math.sqrt(lane_sum(squares) / width + job.eps)
            for at in range(0, width, LANES):
                left = width - at
                weight, bias = load_first(job.weight + at, left), load_first(job.bias + at, left)
                normed = (load_first(x + at, left) - mean) * scale
                store_first(out + at, left, fma(normed, weight, bias))
