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
    MOST_SEGMENTS,
    Shape,
    decode_items,
    decode_tokens,
    load_item,
    padded,
)
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.interface import AttentionParams, Batch

_TAIL = tl.constexpr(4)  # Room for the max and the sum, in a multiple of 16 bytes.


def partials(launch: Launcher, params: AttentionParams, batch: Batch) -> Tensor:
    """[decode item, token and query head, partial]"""
    items = MOST_PER_SM * launch.card.num_sms // params.num_kv_heads
    # Cross-attention has more decodes than slots.
    items += max(len(batch.block_tables), launch.max_samples, items)
    tokens = decode_tokens(params, launch.policy)
    items = MOST_SEGMENTS // tokens if launch.policy.deterministic else items
    shape = items, tokens * params.num_heads, padded(params.value_dim) + _TAIL.value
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
    HEADS: tl.constexpr = shape.TOKENS * shape.NUM_KV * shape.GROUP
    return partials + (item * HEADS + heads) * (shape.PADDED_DIM + _TAIL)


@triton.jit
def fold(state: tl.tuple, partial: tl.tuple) -> tl.tuple:
    """One more segment. One that is fully masked changes no bit."""
    row_max = tl.maximum(state[1], partial[1])
    alpha, p = tl.exp2(state[1] - row_max), tl.exp2(partial[1] - row_max)
    acc = state[0] * alpha[:, None] + partial[0] * p[:, None]
    return acc, row_max, state[2] * alpha + partial[2] * p


@triton.jit
def save_sums(
    saved: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, mask: tl.tensor, shape: Shape
) -> None:
    tl.store(saved + shape.PADDED_DIM, row_max, mask)
    tl.store(saved + shape.PADDED_DIM + 1, row_sum, mask)


@triton.jit
def combine(
    partials: tl.tensor,
    first_item: tl.tensor,
    heads: tl.tensor,
    is_real: tl.tensor,
    num_splits: tl.tensor,
    shape: Shape,
    VALUES: tl.constexpr,  # How many are read at once.
) -> tl.tuple:
    BM: tl.constexpr = heads.shape[0]
    DIM: tl.constexpr = shape.PADDED_DIM
    AT_ONCE: tl.constexpr = min(max(VALUES // (BM * DIM), 1), 16)
    acc, d = tl.zeros((BM, DIM), tl.float32), tl.arange(0, DIM)
    row_max, row_sum = tl.full((BM,), MASK_VALUE, tl.float32), tl.zeros((BM,), tl.float32)
    if shape.SEGMENT > 0:
        for segment in range(num_splits):
            own = place(partials, first_item + segment, heads, shape)
            partial = (
                tl.load(own[:, None] + d, is_real[:, None], 0.0, cache_modifier=".cg"),
                tl.load(own + DIM, is_real, MASK_VALUE, cache_modifier=".cg"),
                tl.load(own + DIM + 1, is_real, 0.0, cache_modifier=".cg"),
            )
            acc, row_max, row_sum = fold((acc, row_max, row_sum), partial)
    else:
        for start in range(0, num_splits, AT_ONCE):
            split = start + tl.arange(0, AT_ONCE)
            items, members = tl.broadcast(split[:, None] + first_item, heads[None, :])
            saved = place(partials, items, members, shape)
            mask = (split < num_splits)[:, None] & is_real[None, :]
            # Loaded as rows, the heads are divided among the warps, so that no sum crosses those.
            rows = place(partials, tl.ravel(items), tl.ravel(members), shape)
            accs = tl.load(rows[:, None] + d, tl.ravel(mask)[:, None], 0.0, cache_modifier=".cg")
            accs = tl.reshape(accs, (AT_ONCE, BM, DIM))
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
    EACH: tl.constexpr = shape.TOKENS * HEADS
    for task in range(tl.program_id(0), count * EACH, tl.num_programs(0)):
        item, head = task // EACH, (task + tl.arange(0, 1)) % EACH
        row, _, _, tokens, split, num_splits = load_item(items, item)
        if (split == 0) & (num_splits > 1) & (task < item * EACH + tokens * HEADS):
            pdl_sync(PDL)
            state = combine(partials, item, head, head >= 0, num_splits, shape, 8192)
            finish(state, row * HEADS + head, head >= 0, queries, sinks, out, shape)
    if tl.program_id(0) == 0:
        pdl_sync(PDL)
