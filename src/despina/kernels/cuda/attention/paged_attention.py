"""Paged FlashAttention in Triton. A KV block holds each head's K and V as [token, dim].

A program takes some of an item's query rows, for one KV head. With split-KV (Flash-Decoding), the
last split to finish combines them all, unless they are so large that another launch is faster.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.attention import prefill_attention_hopper, splits, wide_attention_hopper
from despina.kernels.cuda.attention.work import (
    BLOCK,
    MASK_VALUE,
    PREFILL_BM,
    Config,
    Shape,
    decode_config,
    decode_items,
    load_item,
    prefill_config,
    prefill_items,
)
from despina.kernels.cuda.launch import Launcher, arrives_last, itemsize, pdl_sync, prefetch
from despina.kernels.cuda.linear.dequantise import dequantise
from despina.kernels.interface import AttentionParams, Batch

_LARGE_PARTIAL = 1024  # Values, for one KV head.
_FEW_DECODES = 8  # Each then has many splits.


def attend(
    launch: Launcher,
    queries: Tensor,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    card, policy, rows = launch.card, launch.policy, len(queries)
    suits_tma = card.has_wgmma and cache.itemsize == 2 and cache.stride(0) % params.head_dim == 0
    suits_tma &= not policy.deterministic  # Those kernels sum in other orders.
    if suits_tma and sinks is None and wide_attention_hopper.takes(params):
        wide_attention_hopper.attend(launch, queries, params, cache, batch, out)
        return
    partials, shape = splits.partials(launch, params, batch), Shape.of(params, cache, policy)
    max_decodes = min(rows, len(batch.block_tables))
    combines = _combines_splits(params, shape.TOKENS.value, max_decodes)
    arrivals = launch.buffer("split-KV counters", torch.int32, partials[..., 0].numel())

    def run(config: Config, tasks: int, *, decode: bool) -> None:
        launch(
            _paged_attention,
            (tasks,),
            *(queries, cache.view(torch.uint8) if cache.itemsize == 1 else cache, out, batch.work),
            batch.positions if policy.max_drafts and decode else None,
            *(batch.block_tables, batch.block_tables.stride(0), partials, arrivals),
            *(sinks, shape),
            BM=config.block_m,
            DECODE=decode,
            BESIDE_PREFILL=decode and not batch.decode_only,
            PREFETCH=config.prefetch,
            BN=config.block_n,
            DEFER_SUM=decode and config.warps > 2 and not policy.deterministic,
            COMBINED=(1024 if config.registers else 8192) * combines,
            maxnreg=config.registers,
            num_warps=config.warps,
            num_stages=config.stages,
        )

    if not batch.decode_only:
        if suits_tma and prefill_attention_hopper.takes(params):
            prefill_attention_hopper.attend(launch, queries, params, cache, batch, sinks, out)
        else:
            config = prefill_config(params)
            items = triton.cdiv(rows, PREFILL_BM.value // params.group) + 2
            parts = PREFILL_BM.value // config.block_m
            run(config, items * parts * params.num_kv_heads, decode=False)
    config = decode_config(card, policy, params, max_decodes, batch.decode_only)
    programs = config.per_sm * card.num_sms + max_decodes * config.tasks_each(params)
    run(config, min(programs, (8 if batch.decode_only else 4) * card.num_sms), decode=True)
    if not combines:
        splits.combine_heads(launch, partials, queries, sinks, out, batch, shape)


def _combines_splits(params: AttentionParams, tokens: int, decodes: int) -> bool:
    """Whether the last split to finish does so sooner than another launch would."""
    values = params.group * params.value_dim
    if decodes <= _FEW_DECODES:
        return tokens * values < _LARGE_PARTIAL
    return params.value_dim <= 128 or values < _LARGE_PARTIAL


@triton.jit
def _paged_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    true_positions: "tl.tensor | None",  # If the plan's may be too high.
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    sinks: "tl.tensor | None",
    shape: Shape,
    BM: tl.constexpr,
    DECODE: tl.constexpr,
    BESIDE_PREFILL: tl.constexpr,
    PREFETCH: tl.constexpr,
    BN: tl.constexpr,
    DEFER_SUM: tl.constexpr,  # See `_attend_blocks`. Two warps lack the registers for it.
    COMBINED: tl.constexpr,  # How many values of the splits' partials are read at once, if any.
    PDL: tl.constexpr,
) -> None:
    NUM_KV: tl.constexpr = shape.NUM_KV
    GROUP: tl.constexpr = shape.GROUP
    PARTS: tl.constexpr = (GROUP + BM - 1) // BM if DECODE else PREFILL_BM // BM  # Of an item.
    MEMBERS: tl.constexpr = min(triton.next_power_of_2(shape.TOKENS * GROUP), BM)
    items, count = decode_items(work) if DECODE else prefill_items(work)
    num_tasks = count * PARTS * NUM_KV
    for number in range(tl.program_id(0), num_tasks, tl.num_programs(0)):
        task = tl.cast(number, tl.int32)  # The interpreter's is an int, with no `%` by a constexpr.
        item, head = task // (PARTS * NUM_KV), task % NUM_KV
        first_q_row = task // NUM_KV % PARTS * BM
        row, slot, position, tokens, split, num_splits = load_item(items, item)
        if true_positions is not None:
            position = tl.load(true_positions + row)
        if not DECODE:
            tokens = tl.minimum(tokens, tl.cdiv(first_q_row + BM, GROUP))
            has_rows = first_q_row < tokens * GROUP
            position = tl.where(has_rows, position, 0)  # An empty part then does almost nothing.
        table, length = block_tables + slot * table_stride, position + tokens
        first, end = 0, tl.cdiv(length, BLOCK)
        if shape.WINDOW > 0:
            first = tl.maximum(position + 1 - shape.WINDOW, 0) // BLOCK
        if DECODE and shape.SEGMENT > 0:
            if num_splits > 1:
                own = (first // shape.SEGMENT + split) * shape.SEGMENT
                first, end = tl.maximum(first, own), tl.minimum(end, own + shape.SEGMENT)
        elif DECODE:
            span = end - first
            first, end = (
                first + span * split // num_splits,
                first + span * (split + 1) // num_splits,
            )
        if PREFETCH:
            lane = tl.arange(0, tl.extra.cuda.num_threads())
            wanted = (first + lane // 2 < end) & (lane < 2 * PREFETCH)
            block = tl.load(table + first + lane // 2, wanted, 0).to(tl.int64)
            pages = (lane % 2 * NUM_KV + head) * (BLOCK * shape.DIM)
            cached = tl.minimum(length - (first + lane // 2) * BLOCK, BLOCK)
            sizes = tl.where(wanted, cached * shape.DIM * itemsize(cache), 0)
            prefetch(cache + block * shape.BLOCK_STRIDE + pages, sizes)
        if not BESIDE_PREFILL:
            pdl_sync(PDL)

        q_row = first_q_row + tl.arange(0, BM)
        own_heads = _heads(q_row, head, shape)
        heads = row.to(tl.int64) * (NUM_KV * GROUP) + own_heads
        is_real = q_row < tokens * GROUP
        q = _load_heads(queries + heads[:, None] * shape.QUERY_DIM, is_real[:, None], shape)
        state = (
            tl.zeros((BM, shape.PADDED_DIM), tl.float32),
            tl.full((BM,), MASK_VALUE, tl.float32),
            tl.zeros((BM, BN) if DEFER_SUM else (BM,), tl.float32),
        )
        positions = position + tl.minimum(q_row // GROUP, tokens - 1)
        context = cache, table, head, positions, length
        if shape.SEGMENT > 0:
            state = _attend_segments(state, q, context, first, end, shape, BN)
        else:
            if not DECODE and shape.WINDOW == 0:
                # The blocks before this one need no causal mask.
                unmasked = (position + tl.minimum(first_q_row // GROUP, tokens - 1) + 1) // BLOCK
                state = _attend_blocks(state, q, context, 0, unmasked, shape, BN, MASKED=False)
                first = unmasked
            state = _attend_blocks(state, q, context, first, end, shape, BN, MASKED=True)
        acc, row_max, row_sum = state
        if DEFER_SUM:
            row_sum = tl.sum(row_sum, 1)

        if not DECODE or num_splits == 1:
            splits.finish((acc, row_max, row_sum), heads, is_real, queries, sinks, out, shape)
        else:
            saved = splits.place(partials, item, own_heads, shape)
            tl.store(saved[:, None] + tl.arange(0, shape.PADDED_DIM), acc, is_real[:, None])
            splits.save_sums(saved, row_max, row_sum, is_real, shape)
            if COMBINED > 0 and arrives_last(
                arrivals + task - split * (PARTS * NUM_KV), num_splits
            ):
                member = first_q_row + tl.arange(0, MEMBERS)
                members, is_member = _heads(member, head, shape), member < tokens * GROUP
                combined = splits.combine(
                    partials, item - split, members, is_member, num_splits, shape, COMBINED
                )
                members += row * (NUM_KV * GROUP)
                splits.finish(combined, members, is_member, queries, sinks, out, shape)
    # One program always waits, so that when this kernel has ended, the previous one has too. In a
    # mixed step no other does: decode overlaps the prefill kernel, which waited for the queries.
    if tl.program_id(0) == (tl.num_programs(0) - 1 if BESIDE_PREFILL else 0):
        pdl_sync(PDL)


@triton.jit
def _heads(q_rows: tl.tensor, kv_head: tl.tensor, shape: Shape) -> tl.tensor:
    """The query heads of an item's rows, counted through all of its tokens."""
    return (q_rows // shape.GROUP * shape.NUM_KV + kv_head) * shape.GROUP + q_rows % shape.GROUP


@triton.jit
def _load_heads(starts: tl.tensor, mask: tl.tensor, shape: Shape) -> tl.tuple:
    """Queries or keys. A latent's rotated values come apart from the rest, as a second tensor."""
    d = tl.arange(0, shape.PADDED_DIM)[None, :]
    rest = tl.load(starts + (shape.ROTATED + d), mask & (d < shape.DIM), 0)
    rotated = rest
    if shape.ROTATED > 0:
        r = tl.arange(0, max(triton.next_power_of_2(shape.ROTATED), 16))[None, :]
        rotated = tl.load(starts + r, mask & (r < shape.ROTATED), 0)
    return rest, rotated


@triton.jit
def _widened(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return x if x.dtype == DTYPE else dequantise(x, None, None, "fp8", None, DTYPE)


@triton.jit
def _attend_segments(
    empty: tl.tuple,
    queries: tl.tuple,
    context: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    shape: Shape,
    BN: tl.constexpr,
) -> tl.tuple:
    state, fresh = empty, (empty[0], empty[1], tl.zeros((empty[1].shape[0], 16), tl.float32))
    for start in range(first // shape.SEGMENT * shape.SEGMENT, end, shape.SEGMENT):
        own = tl.maximum(start, first), tl.minimum(start + shape.SEGMENT, end)
        acc, row_max, sums = _attend_blocks(
            fresh, queries, context, own[0], own[1], shape, BN, MASKED=True
        )
        state = splits.fold(state, (acc, row_max, tl.max(sums, 1)))
    return state


@triton.jit
def _attend_blocks(
    state: tl.tuple,
    queries: tl.tuple,
    context: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    shape: Shape,
    BN: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The online softmax, in base 2, over KV blocks `first` to `end` of a sequence.

    A `row_sum` with a column for each key is left for the caller to reduce. Where warps share a
    row, that saves a reduction across warps in every iteration.
    """
    acc, row_max, row_sum = state
    q, q_rotated = queries
    cache, table, head, positions, length = context
    KEY_DIM: tl.constexpr = shape.ROTATED + shape.DIM
    t = tl.arange(0, BN)
    for start in range(first * BLOCK, tl.minimum(end * BLOCK, length), BN):
        index, kv_pos = start // BLOCK, t + start
        page = cache + tl.load(table + index).to(tl.int64) * shape.BLOCK_STRIDE
        keys = page + ((head - index) * BLOCK + start) * KEY_DIM + t[:, None] * KEY_DIM
        # Stale values past the sequence's end may be NaN, and 0 * NaN is NaN.
        mask = (kv_pos < length)[:, None] if MASKED else tl.full((1, 1), True, tl.int1)
        k, k_rotated = _load_heads(keys, mask, shape)
        k = _widened(k, q.dtype)
        if shape.ROTATED > 0:
            v, scores = k, tl.dot(q_rotated, _widened(k_rotated, q.dtype).T, tl.dot(q, k.T))
        else:
            v = _load_heads(keys + shape.NUM_KV * BLOCK * KEY_DIM, mask, shape)[0]
            v, scores = _widened(v, q.dtype), tl.dot(q, k.T)
        if shape.SOFTCAP > 0:
            scores = shape.SOFTCAP * (2 * tl.sigmoid(scores * (2 / shape.SOFTCAP)) - 1)
        if MASKED:
            distance = positions[:, None] - kv_pos[None, :]
            visible = distance >= 0
            if shape.WINDOW > 0:
                visible &= distance < shape.WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * shape.SCALE)
        p, alpha = tl.exp2(scores * shape.SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        row_max = new_max
        if shape.SEGMENT > 0:  # Unlike `tl.sum`, a dot adds in the same order in any tile.
            row_sum = tl.dot(p.to(v.dtype), tl.full((BN, 16), 1, v.dtype), row_sum * alpha[:, None])
        elif len(row_sum.shape) == 2:
            row_sum = row_sum * alpha[:, None] + p
        else:
            row_sum = row_sum * alpha + tl.sum(p, 1)
    return acc, row_max, row_sum
