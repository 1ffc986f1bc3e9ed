"""The partial results of split-KV, and how a result is combined and finished.

A partial is one query head's accumulator, followed by its row max and its row sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.attention.work import (
    LOG2_E,
    MASK_VALUE,
    MOST_PER_SM,
    Shape,
    decode_items,
    load_item,
    padded,
)
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.interface import AttentionParams, Batch

_TAIL = tl.constexpr(4)  # Room for the max and the sum, in a multiple of 16 bytes.


def partials(launch: Launcher, params: AttentionParams, batch: Batch) -> Tensor:
    """[decode item, query head, partial]"""
    items = MOST_PER_SM * launch.card.num_sms // params.num_kv_heads
    items += max(len(batch.block_tables), items)  # Cross-attention has more decodes than slots.
    shape = items, params.num_heads, padded(params.value_dim) + _TAIL.value
    return launch.buffer("split-KV partials", torch.float32, *shape)


def combine_heads(
    launch: Launcher,
    saved: Tensor,
    queries: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    batch: Batch,
    shape: Shape,
) -> None:
    """A launch of its own, for partials that are too large for one program to combine soon."""
    launch(
        _combine_heads, (8 * launch.card.num_sms,), saved, queries, sinks, out, batch.work, shape
    )


@triton.jit
def place(partials: tl.tensor, item: tl.tensor, heads: tl.tensor, shape: Shape) -> tl.tensor:
    return partials + (item * (shape.NUM_KV * shape.GROUP) + heads) * (shape.PADDED_DIM + _TAIL)


@triton.jit
def save_sums(
    saved: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, mask: tl.tensor, shape: Shape
) -> None:
    tl.store(saved + shape.PADDED_DIM, row_max, mask)
    tl.store(saved + shape.PADDED_DIM + 1, row_sum, mask)


@triton.jit
def combine(
    firsts: tl.tensor,  # For each query head, the place of its first split's partial.
    is_real: tl.tensor,
    num_splits: tl.tensor,
    shape: Shape,
    VALUES: tl.constexpr,  # How many are read at once.
) -> tl.tuple:
    BM: tl.constexpr = firsts.shape[0]
    DIM: tl.constexpr = shape.PADDED_DIM
    AT_ONCE: tl.constexpr = min(max(VALUES // (BM * DIM), 1), 16)
    acc, d = tl.zeros((BM, DIM), tl.float32), tl.arange(0, DIM)
    row_max, row_sum = tl.full((BM,), MASK_VALUE, tl.float32), tl.zeros((BM,), tl.float32)
    for start in range(0, num_splits, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)
        saved = place(firsts[None, :], split[:, None], 0, shape)
        mask = (split < num_splits)[:, None] & is_real[None, :]
        accs = tl.load(saved[:, :, None] + d, mask[:, :, None], 0.0, cache_modifier=".cg")
        maxes = tl.load(saved + DIM, mask, MASK_VALUE, cache_modifier=".cg")
        sums = tl.load(saved + DIM + 1, mask, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(maxes, 0))
        p, alpha = tl.exp2(maxes - new_max[None, :]), tl.exp2(row_max - new_max)
        acc = acc * alpha[:, None] + tl.sum(accs * p[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(sums * p, 0)
    return acc, row_max, row_sum


@triton.jit
def finish(
    state: tl.tuple,
    heads: tl.tensor,  # Counted through all of the step's rows.
    is_real: tl.tensor,
    queries: tl.tensor,
    sinks: "tl.tensor | None",
    out: tl.tensor,
    shape: Shape,
) -> None:
    acc, row_max, row_sum = state
    d = tl.arange(0, shape.PADDED_DIM)[None, :]
    mask = is_real[:, None] & (d < shape.DIM)
    if sinks is not None:
        sink = tl.load(sinks + heads % (shape.NUM_KV * shape.GROUP))
        row_sum += tl.exp2(sink * LOG2_E - row_max)
    acc /= row_sum[:, None]
    if shape.GATED:
        gates = tl.load(queries + heads[:, None] * shape.QUERY_DIM + (shape.DIM + d), mask, 0.0)
        acc *= tl.sigmoid(gates.to(tl.float32))
    tl.store(out + heads[:, None] * shape.DIM + d, acc, mask)


@triton.jit
def _combine_heads(
    partials: tl.tensor,
    queries: tl.tensor,
    sinks: "tl.tensor | None",
    out: tl.tensor,
    plan: tl.tensor,
    shape: Shape,
    PDL: tl.constexpr,
) -> None:
    """A task is one query head of a decode item. That of the first split combines them all."""
    HEADS: tl.constexpr = shape.NUM_KV * shape.GROUP
    items, count = decode_items(plan)
    if tl.program_id(0) >= count * HEADS:
        pdl_sync(PDL)
    for task in range(tl.program_id(0), count * HEADS, tl.num_programs(0)):
        item, head = task // HEADS, (task + tl.arange(0, 1)) % HEADS
        row, _, _, _, split, num_splits = load_item(items, item)
        pdl_sync(PDL)
        if (split == 0) & (num_splits > 1):
            state = combine(place(partials, item, head, shape), head >= 0, num_splits, shape, 8192)
            finish(state, row * HEADS + head, head >= 0, queries, sinks, out, shape)
