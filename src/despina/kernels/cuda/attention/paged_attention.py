"""Paged FlashAttention in Triton. A KV block holds each head's K and V as [token, dim].

A program takes a decode item, or half of a prefill item, for one KV head. With split-KV
(Flash-Decoding), the last split to finish combines them all.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.attention import prefill_attention_hopper
from despina.kernels.cuda.attention.work import (
    BLOCK,
    LOG2_E,
    MASK_VALUE,
    PREFILL_BM,
    Config,
    decode_config,
    decode_items,
    load_item,
    prefill_config,
    prefill_items,
)
from despina.kernels.cuda.launch import Launcher, arrives_last, itemsize, pdl_sync, prefetch
from despina.kernels.cuda.linear.dequantise import dequantise
from despina.kernels.interface import AttentionParams, Batch


def attend(
    launch: Launcher,
    queries: Tensor,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    card, rows = launch.card, len(queries)
    group, dim = params.group, max(16, triton.next_power_of_2(params.head_dim))
    max_decodes = min(rows, len(batch.block_tables))
    max_splits = 2 * card.num_sms + len(batch.block_tables) * params.num_kv_heads
    partials = launch.buffer("split-KV partials", torch.float32, max_splits, group, dim + 4)
    arrivals = launch.buffer("split-KV counters", torch.int32, max_splits)

    def run(config: Config, programs: int, *, decode: bool) -> None:
        launch(
            _paged_attention,
            (programs,),
            *(
                queries,
                cache.view(torch.uint8) if cache.itemsize == 1 else cache,
                out,
                batch.work,
                batch.block_tables,
            ),
            *(batch.block_tables.stride(0), partials, arrivals, params.window, sinks),
            SCALE=math.log2(math.e) * params.softmax_scale,
            SOFTCAP=params.cap / params.softmax_scale,
            NUM_KV=params.num_kv_heads,
            GROUP=group,
            DIM=params.head_dim,
            GATED=params.gated,
            BLOCK_STRIDE=cache.stride(0),
            PADDED_DIM=dim,
            BM=config.block_m,
            DECODE=decode,
            BESIDE_PREFILL=decode and not batch.decode_only,
            PREFETCH=config.prefetch,
            BN=config.block_n,
            DEFER_SUM=decode and config.warps > 2,  # Two warps lack the registers.
            COMBINED=1024 if config.registers else 8192,
            maxnreg=config.registers,
            num_warps=config.warps,
            num_stages=config.stages,
        )

    if not batch.decode_only:
        is_plain = (
            cache.itemsize == 2
            and cache.is_contiguous()
            and params.window is None
            and not (params.cap or params.gated)
            and sinks is None
        )
        if card.has_wgmma and is_plain and params.head_dim == prefill_attention_hopper.DIM:
            prefill_attention_hopper.attend(launch, queries, params, cache, batch, out)
        else:
            items = triton.cdiv(rows, PREFILL_BM.value // group) + 2
            run(prefill_config(params), 2 * items * params.num_kv_heads, decode=False)
    config = decode_config(card, params, max_decodes, batch.decode_only)
    programs = config.per_sm * card.num_sms + max_decodes * params.num_kv_heads
    run(config, min(programs, (8 if batch.decode_only else 4) * card.num_sms), decode=True)


@triton.jit
def _paged_attention(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    window: "tl.tensor | None",
    sinks: "tl.tensor | None",
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,  # On the scores before they are scaled.
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BM: tl.constexpr,
    DECODE: tl.constexpr,
    BESIDE_PREFILL: tl.constexpr,
    PREFETCH: tl.constexpr,
    BN: tl.constexpr,
    DEFER_SUM: tl.constexpr,  # See `_attend_blocks`.
    COMBINED: tl.constexpr,  # How many values of the splits' partials are read at once.
    PDL: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 1 if DECODE else 2
    items, count = decode_items(work) if DECODE else prefill_items(work)
    num_tasks = count * HALVES * NUM_KV
    if tl.program_id(0) >= num_tasks and not BESIDE_PREFILL:
        pdl_sync(PDL)
    for task in range(tl.program_id(0), num_tasks, tl.num_programs(0)):
        row, slot, position, tokens, split, splits = load_item(items, task // (HALVES * NUM_KV))
        head, first_q_row = task % NUM_KV, task // NUM_KV % HALVES * BM
        if not DECODE:
            tokens = tl.minimum(tokens, tl.cdiv(first_q_row + BM, GROUP))
            has_rows = first_q_row < tokens * GROUP
            position = tl.where(has_rows, position, 0)  # An empty half then does almost nothing.
        table, length = block_tables + slot * table_stride, position + tokens
        first, end = 0, tl.cdiv(length, BLOCK)
        if window is not None:
            first = tl.maximum(position + 1 - window, 0) // BLOCK
        if DECODE:
            span = end - first
            first, end = first + span * split // splits, first + span * (split + 1) // splits
        if PREFETCH:
            lane = tl.arange(0, tl.extra.cuda.num_threads())
            wanted = (first + lane // 2 < end) & (lane < 2 * PREFETCH)
            block = tl.load(table + first + lane // 2, wanted, 0).to(tl.int64)
            starts = cache + block * BLOCK_STRIDE + (lane % 2 * NUM_KV + head) * (BLOCK * DIM)
            cached = tl.minimum(length - (first + lane // 2) * BLOCK, BLOCK)
            prefetch(starts, tl.where(wanted, cached * DIM * itemsize(cache), 0))
        if not BESIDE_PREFILL:
            pdl_sync(PDL)

        q_row, d = first_q_row + tl.arange(0, BM), tl.arange(0, PADDED_DIM)
        heads = ((row + q_row // GROUP).to(tl.int64) * NUM_KV + head) * GROUP + q_row % GROUP
        offsets = heads[:, None] * (2 * DIM if GATED else DIM) + d[None, :]
        q = tl.load(queries + offsets, (q_row < tokens * GROUP)[:, None] & (d < DIM)[None, :], 0.0)
        state = (
            tl.zeros((BM, PADDED_DIM), tl.float32),
            tl.full((BM,), MASK_VALUE, tl.float32),
            tl.zeros((BM, BN) if DEFER_SUM else (BM,), tl.float32),
        )
        positions = position + tl.minimum(q_row // GROUP, tokens - 1)
        context = cache, table, head, positions, length, window
        if not DECODE and window is None:
            # The blocks before this one need no causal mask.
            unmasked = (position + tl.minimum(first_q_row // GROUP, tokens - 1) + 1) // BLOCK
            state = _attend_blocks(
                state,
                q,
                context,
                0,
                unmasked,
                SCALE,
                SOFTCAP,
                NUM_KV,
                DIM,
                BLOCK_STRIDE,
                BN,
                MASKED=False,
            )
            first = unmasked
        acc, row_max, row_sum = _attend_blocks(
            state,
            q,
            context,
            first,
            end,
            SCALE,
            SOFTCAP,
            NUM_KV,
            DIM,
            BLOCK_STRIDE,
            BN,
            MASKED=True,
        )
        if DEFER_SUM:
            row_sum = tl.sum(row_sum, 1)

        results = out, queries
        if not DECODE or splits == 1:
            _finish(
                (acc, row_max, row_sum),
                results,
                heads,
                q_row < tokens * GROUP,
                sinks,
                NUM_KV * GROUP,
                DIM,
                GATED,
            )
        else:
            saved = partials + (task * GROUP + q_row) * (PADDED_DIM + 4)
            tl.store(saved[:, None] + d[None, :], acc, (q_row < GROUP)[:, None])
            tl.store(saved + PADDED_DIM, row_max, q_row < GROUP)
            tl.store(saved + PADDED_DIM + 1, row_sum, q_row < GROUP)
            first_task = task - split * NUM_KV
            if arrives_last(arrivals + first_task, splits):
                combined = _combine(
                    partials + first_task * GROUP * (PADDED_DIM + 4),
                    splits,
                    NUM_KV,
                    GROUP,
                    PADDED_DIM,
                    COMBINED,
                )
                member = tl.arange(0, combined[1].shape[0])
                group = (row * NUM_KV + head) * GROUP + member
                _finish(combined, results, group, member < GROUP, sinks, NUM_KV * GROUP, DIM, GATED)
    # In a mixed step, decode overlaps the prefill kernel, which already waited for the queries. One
    # program waits for that kernel, so that when this one has ended, both have.
    if BESIDE_PREFILL:  # noqa: SIM102  Triton settles this condition when it compiles.
        if tl.program_id(0) == tl.num_programs(0) - 1:
            pdl_sync(PDL)


@triton.jit
def _attend_blocks(
    state: tl.tuple,
    q: tl.tensor,
    context: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NUM_KV: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BN: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The online softmax, in base 2, over KV blocks `first` to `end` of a sequence.

    A `row_sum` with a column for each key is left for the caller to reduce. Where warps share a
    row, that saves a reduction across warps in every iteration.
    """
    acc, row_max, row_sum = state
    cache, table, head, positions, length, window = context
    t, d = tl.arange(0, BN), tl.arange(0, q.shape[1])
    for start in range(first * BLOCK, tl.minimum(end * BLOCK, length), BN):
        index, kv_pos = start // BLOCK, t + start
        page = cache + tl.load(table + index).to(tl.int64) * BLOCK_STRIDE
        keys = page + ((head - index) * BLOCK + start) * DIM + (t[:, None] * DIM + d[None, :])
        # Stale values past the sequence's end may be NaN, and 0 * NaN is NaN.
        mask = (d < DIM)[None, :] & (kv_pos < length)[:, None] if MASKED else (d < DIM)[None, :]
        k, v = tl.load(keys, mask, 0), tl.load(keys + NUM_KV * BLOCK * DIM, mask, 0)
        if k.dtype != q.dtype:
            k = dequantise(k, None, None, "fp8", None, q.dtype)
            v = dequantise(v, None, None, "fp8", None, q.dtype)
        scores = tl.dot(q, k.T)
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        if MASKED:
            distance = positions[:, None] - kv_pos[None, :]
            visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        p, alpha = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        row_max = new_max
        if len(row_sum.shape) == 2:
            row_sum = row_sum * alpha[:, None] + p
        else:
            row_sum = row_sum * alpha + tl.sum(p, 1)
    return acc, row_max, row_sum


@triton.jit
def _combine(
    partials: tl.tensor,
    splits: tl.tensor,
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    COMBINED: tl.constexpr,
) -> tl.tuple:
    BM: tl.constexpr = triton.next_power_of_2(GROUP)
    AT_ONCE: tl.constexpr = min(max(COMBINED // (BM * PADDED_DIM), 1), 16)
    q_row, d = tl.arange(0, BM), tl.arange(0, PADDED_DIM)
    acc = tl.zeros((BM, PADDED_DIM), tl.float32)
    row_max, row_sum = tl.full((BM,), MASK_VALUE, tl.float32), tl.zeros((BM,), tl.float32)
    for start in range(0, splits, AT_ONCE):
        split = start + tl.arange(0, AT_ONCE)
        saved = partials + (split[:, None] * NUM_KV * GROUP + q_row[None, :]) * (PADDED_DIM + 4)
        mask = (split < splits)[:, None] & (q_row < GROUP)[None, :]
        accs = tl.load(saved[:, :, None] + d, mask[:, :, None], 0.0, cache_modifier=".cg")
        maxes = tl.load(saved + PADDED_DIM, mask, MASK_VALUE, cache_modifier=".cg")
        sums = tl.load(saved + PADDED_DIM + 1, mask, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(maxes, 0))
        p, alpha = tl.exp2(maxes - new_max[None, :]), tl.exp2(row_max - new_max)
        acc = acc * alpha[:, None] + tl.sum(accs * p[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(sums * p, 0)
    return acc, row_max, row_sum


@triton.jit
def _finish(
    state: tl.tuple,
    results: tl.tuple,
    heads: tl.tensor,  # Counted through all of the step's rows.
    is_real: tl.tensor,
    sinks: "tl.tensor | None",
    NUM_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    acc, row_max, row_sum = state
    out, queries = results
    d = tl.arange(0, acc.shape[1])[None, :]
    mask = is_real[:, None] & (d < DIM)
    if sinks is not None:
        row_sum += tl.exp2(tl.load(sinks + heads % NUM_HEADS) * LOG2_E - row_max)
    acc /= row_sum[:, None]
    if GATED:
        acc *= tl.sigmoid(
            tl.load(queries + (2 * heads[:, None] + 1) * DIM + d, mask, 0.0).to(tl.float32)
        )
    tl.store(out + heads[:, None] * DIM + d, acc, mask)
