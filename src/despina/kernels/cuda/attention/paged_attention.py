"""Paged attention. A KV block holds a head's keys, and its values, as [token, dim].

A program takes one piece of a stream, or half of a prompt's, for one KV head. Whichever part of a
stream's context ends last combines them all.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.attention import prefill_attention_hopper
from despina.kernels.cuda.attention.work import (
    BLOCK,
    HIDDEN,
    PROMPT_LINES,
    Shape,
    load_piece,
    prompt_pieces,
    prompt_shape,
    stream_pieces,
    stream_shape,
)
from despina.kernels.cuda.launch import Launcher, arrives_last, bytes_each, follow, prefetch
from despina.kernels.cuda.linear.dequantise import widen
from despina.kernels.interface import Batch, Heads


def attend(
    launch: Launcher,
    queries: Tensor,
    heads: Heads,
    window: int | None,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    card, rows = launch.card, len(queries)
    group, dim = heads.num_query // heads.num_kv, max(16, triton.next_power_of_2(heads.dim))
    max_streams = min(rows, len(batch.block_tables))
    most_parts = 2 * card.processors + len(batch.block_tables) * heads.num_kv
    partials = launch.buffer("partial attention", torch.float32, most_parts, group, dim + 4)
    arrivals = launch.buffer("partial attention's arrivals", torch.int32, most_parts)

    def run(shape: Shape, programs: int, *, streams: bool) -> None:
        launch(
            _attend,
            (programs,),
            *(
                queries,
                cache.view(torch.uint8) if cache.itemsize == 1 else cache,
                out,
                batch.work,
                batch.block_tables,
            ),
            *(batch.block_tables.stride(0), partials, arrivals, window),
            SCALE=math.log2(math.e) / math.sqrt(heads.dim),
            CAP=heads.cap * math.sqrt(heads.dim),
            NUM_KV=heads.num_kv,
            GROUP=group,
            DIM=heads.dim,
            PADDED_DIM=dim,
            LINES=shape.lines,
            STREAMS=streams,
            BESIDE_PROMPTS=streams and not batch.decode_only,
            PREFETCH=shape.prefetch,
            KEYS=shape.keys,
            WIDE_MASS=streams and shape.warps > 2,  # Two warps lack the registers.
            COMBINED=1024 if shape.registers else 8192,
            maxnreg=shape.registers,
            num_warps=shape.warps,
            num_stages=shape.stages,
        )

    if not batch.decode_only:
        is_plain = cache.itemsize == 2 and window is None and not heads.cap
        if card.has_teams and is_plain and heads.dim == prefill_attention_hopper.DIM:
            prefill_attention_hopper.attend(launch, queries, heads, cache, batch, out)
        else:
            pieces = triton.cdiv(rows, PROMPT_LINES.value // group) + 2
            run(prompt_shape(heads), 2 * pieces * heads.num_kv, streams=False)
    shape = stream_shape(card, heads, max_streams, batch.decode_only)
    programs = shape.programs * card.processors + max_streams * heads.num_kv
    run(shape, min(programs, (8 if batch.decode_only else 4) * card.processors), streams=True)


@triton.jit
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    window: "tl.tensor | None",
    SCALE: tl.constexpr,
    CAP: tl.constexpr,  # On the scores before they are scaled.
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LINES: tl.constexpr,
    STREAMS: tl.constexpr,
    BESIDE_PROMPTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    KEYS: tl.constexpr,
    WIDE_MASS: tl.constexpr,  # See `_fold`.
    COMBINED: tl.constexpr,  # Values of the parts that are read at once.
    CHAINED: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 1 if STREAMS else 2
    pieces, count = stream_pieces(work) if STREAMS else prompt_pieces(work)
    num_tasks = count * HALVES * NUM_KV
    if tl.program_id(0) >= num_tasks and not BESIDE_PROMPTS:
        follow(CHAINED)
    for task in range(tl.program_id(0), num_tasks, tl.num_programs(0)):
        row, slot, position, tokens, part, parts = load_piece(pieces, task // (HALVES * NUM_KV))
        head, first_line = task % NUM_KV, task // NUM_KV % HALVES * LINES
        if not STREAMS:
            tokens = tl.minimum(tokens, tl.cdiv(first_line + LINES, GROUP))
            has_lines = first_line < tokens * GROUP
            position = tl.where(has_lines, position, 0)  # Which leaves next to nothing to do.
        table, length = block_tables + slot * table_stride, position + tokens
        first, end = 0, tl.cdiv(length, BLOCK)
        if window is not None:
            first = tl.maximum(position + 1 - window, 0) // BLOCK
        if STREAMS:
            span = end - first
            first, end = first + span * part // parts, first + span * (part + 1) // parts
        if PREFETCH:
            lane = tl.arange(0, tl.extra.cuda.num_threads())
            wanted = (first + lane // 2 < end) & (lane < 2 * PREFETCH)
            block = tl.load(table + first + lane // 2, wanted, 0).to(tl.int64)
            starts = cache + ((2 * block + lane % 2) * NUM_KV + head) * (BLOCK * DIM)
            held = tl.minimum(length - (first + lane // 2) * BLOCK, BLOCK)
            prefetch(starts, tl.where(wanted, held * DIM * bytes_each(cache), 0))
        if not BESIDE_PROMPTS:
            follow(CHAINED)

        line, d = first_line + tl.arange(0, LINES), tl.arange(0, PADDED_DIM)
        heads = ((row + line // GROUP).to(tl.int64) * NUM_KV + head) * GROUP + line % GROUP
        places = heads[:, None] * DIM + d[None, :]
        is_real = (line < tokens * GROUP)[:, None] & (d < DIM)[None, :]
        q = tl.load(queries + places, is_real, 0.0)
        state = (
            tl.zeros((LINES, PADDED_DIM), tl.float32),
            tl.full((LINES,), HIDDEN, tl.float32),
            tl.zeros((LINES, KEYS) if WIDE_MASS else (LINES,), tl.float32),
        )
        positions = position + tl.minimum(line // GROUP, tokens - 1)
        context = cache, table, head, positions, length, window
        if not STREAMS and window is None:
            # Every line sees all of the blocks before this one.
            whole = (position + tl.minimum(first_line // GROUP, tokens - 1) + 1) // BLOCK
            state = _fold(state, q, context, 0, whole, SCALE, CAP, NUM_KV, DIM, KEYS, MASKED=False)
            first = whole
        total, top, mass = _fold(
            state, q, context, first, end, SCALE, CAP, NUM_KV, DIM, KEYS, MASKED=True
        )
        if WIDE_MASS:
            mass = tl.sum(mass, 1)

        if not STREAMS or parts == 1:
            tl.store(out + places, total / mass[:, None], is_real)
        else:
            saved = partials + (task * GROUP + line) * (PADDED_DIM + 4)
            tl.store(saved[:, None] + d[None, :], total, (line < GROUP)[:, None])
            tl.store(saved + PADDED_DIM, top, line < GROUP)
            tl.store(saved + PADDED_DIM + 1, mass, line < GROUP)
            first_task = task - part * NUM_KV
            if arrives_last(arrivals + first_task, parts):
                _combine(
                    partials + first_task * GROUP * (PADDED_DIM + 4),
                    parts,
                    out + (row * NUM_KV + head) * GROUP * DIM,
                    NUM_KV,
                    GROUP,
                    DIM,
                    PADDED_DIM,
                    COMBINED,
                )
    # This kernel runs beside the prompts', which began only when the queries were ready. One
    # program waits for that kernel, so that the end of this one stands for the end of both.
    if BESIDE_PROMPTS:  # noqa: SIM102  Triton settles this condition when it compiles.
        if tl.program_id(0) == tl.num_programs(0) - 1:
            follow(CHAINED)


@triton.jit
def _fold(
    state: tl.tuple,
    q: tl.tensor,
    context: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    NUM_KV: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """The online softmax, in base 2, over blocks `first` to `end` of a sequence.

    A mass that has a column for each key is left for the caller to add up. Where the warps share a
    line, that saves them a meeting in every turn.
    """
    total, top, mass = state
    cache, table, head, positions, length, window = context
    t, d = tl.arange(0, KEYS), tl.arange(0, q.shape[1])
    for start in range(first * BLOCK, tl.minimum(end * BLOCK, length), KEYS):
        index, keyed = start // BLOCK, t + start
        page = (2 * tl.load(table + index) * NUM_KV + head).to(tl.int64)
        keys = cache + ((page - index) * BLOCK + start) * DIM + (t[:, None] * DIM + d[None, :])
        # What an earlier holder left past the end may be NaN, which no zero weight hides.
        held = (d < DIM)[None, :] & (keyed < length)[:, None] if MASKED else (d < DIM)[None, :]
        k, v = tl.load(keys, held, 0), tl.load(keys + NUM_KV * BLOCK * DIM, held, 0)
        if k.dtype != q.dtype:
            k = widen(k, None, None, "fp8", None, q.dtype)
            v = widen(v, None, None, "fp8", None, q.dtype)
        scores = tl.dot(q, k.T)
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        if MASKED:
            distance = positions[:, None] - keyed[None, :]
            visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        top = new_top
        if len(mass.shape) == 2:
            mass = mass * decay[:, None] + weights
        else:
            mass = mass * decay + tl.sum(weights, 1)
    return total, top, mass


@triton.jit
def _combine(
    partials: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    COMBINED: tl.constexpr,
) -> None:
    LINES: tl.constexpr = triton.next_power_of_2(GROUP)
    AT_ONCE: tl.constexpr = min(max(COMBINED // (LINES * PADDED_DIM), 1), 16)
    line, d = tl.arange(0, LINES), tl.arange(0, PADDED_DIM)
    total = tl.zeros((LINES, PADDED_DIM), tl.float32)
    top, mass = tl.full((LINES,), HIDDEN, tl.float32), tl.zeros((LINES,), tl.float32)
    for start in range(0, parts, AT_ONCE):
        part = start + tl.arange(0, AT_ONCE)
        saved = partials + (part[:, None] * NUM_KV * GROUP + line[None, :]) * (PADDED_DIM + 4)
        held = (part < parts)[:, None] & (line < GROUP)[None, :]
        totals = tl.load(saved[:, :, None] + d, held[:, :, None], 0.0, cache_modifier=".cg")
        tops = tl.load(saved + PADDED_DIM, held, HIDDEN, cache_modifier=".cg")
        masses = tl.load(saved + PADDED_DIM + 1, held, 0.0, cache_modifier=".cg")
        new_top = tl.maximum(top, tl.max(tops, 0))
        weights, decay = tl.exp2(tops - new_top[None, :]), tl.exp2(top - new_top)
        total = total * decay[:, None] + tl.sum(totals * weights[:, :, None], 0)
        top, mass = new_top, mass * decay + tl.sum(masses * weights, 0)
    is_real = (line < GROUP)[:, None] & (d < DIM)[None, :]
    tl.store(out + line[:, None] * DIM + d[None, :], total / mass[:, None], is_real)
