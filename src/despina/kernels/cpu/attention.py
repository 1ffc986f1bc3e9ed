"""Batch-invariant paged attention, for prefill and decode alike.

A query row is one query head of one token. The KV is split at fixed positions. A row attends to
each split on its own, and the partial results are combined from first to last. Masked positions
weigh exactly zero. So the bits depend neither on the other rows nor on which thread has a split.

A KV block holds a head's keys as [dim, token] and its values as [token, dim]: both are GEMM panels.
A latent is stored once, as values are. For its scores, the queries are the panels instead.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.tiles import FORMATS, PANEL, TILE_ROWS, microkernel
from despina.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    as_bytes,
    claim,
    exp,
    fma,
    is_null,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    maximum,
    splat,
    stack_floats,
    store,
    store_first,
    where,
)
from despina.kernels.interface import AttentionParams, Batch, Int32Array, Spans

BLOCK_SIZE = 32
SPLIT_SIZE = 8 * BLOCK_SIZE
BLOCK_M = 48  # Query rows computed together; a multiple of the microkernel's height.
SCORES_STRIDE = SPLIT_SIZE + LANES  # Not a power of two, so that rows fall in different cache sets.
MASK_VALUE = -3e38
_PADDED_M = BLOCK_M + -BLOCK_M % PANEL
_PADDED_BLOCK = BLOCK_SIZE + -BLOCK_SIZE % TILE_ROWS

accumulate = microkernel(FORMATS["fp32"])


class Role(IntEnum):
    WHOLE = 0  # Compute the partials and combine them.
    COMPUTE = 1  # Compute some partials and save them.
    COMBINE = 2  # Combine saved partials, in a second launch.


class Task(NamedTuple):
    """Some query rows of a span, for each KV head. Row i is head i % group of token i // group."""

    first_row: int  # Of the span.
    first_q_row: int
    q_rows: int
    first_split: int
    end_split: int
    role: int
    saved_at: int  # In partials. They are saved as [split, KV head, query row].


TASK_WORDS = len(Task._fields)
_HEADER_WORDS = 3


def plan(spans: Spans, params: AttentionParams) -> Int32Array:
    """The numbers of tasks in the two launches and of saved partials, and then the tasks."""
    group = params.group
    whole, row = [], 0
    for start, count in zip(spans.starts.tolist(), spans.counts.tolist(), strict=True):
        for q_row in range(0, count * group, BLOCK_M):
            q_rows = min(BLOCK_M, count * group - q_row)
            last_position = start + (q_row + q_rows - 1) // group
            whole.append(
                Task(row, q_row, q_rows, 0, last_position // SPLIT_SIZE + 1, Role.WHOLE, 0)
            )
        row += count
    whole.sort(key=lambda task: -task.q_rows * task.end_split)

    # Split the tasks that are long enough to leave threads idle.
    threads = torch.get_num_threads()
    total = sum(task.q_rows * task.end_split for task in whole) * params.num_kv_heads
    first, second, num_saved = [], [], 0
    for task in whole:
        step = -(-total // (4 * threads * task.q_rows))
        if threads == 1 or task.end_split <= step:
            first.append(task)
            continue
        for split in range(0, task.end_split, step):
            end = min(split + step, task.end_split)
            first.append(Task(*task[:3], split, end, Role.COMPUTE, num_saved))
        second.append(task._replace(role=Role.COMBINE, saved_at=num_saved))
        num_saved += task.end_split * params.num_kv_heads * task.q_rows
    words = [word for task in first + second for word in task]
    return np.array([len(first), len(second), num_saved, *words], np.int32)


def attend(
    queries: Tensor,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    assert queries.is_contiguous()
    num_first, num_second, num_saved = batch.work.numpy()[:_HEADER_WORDS].tolist()
    saved = queries.new_empty(num_saved, partial_floats(params.value_dim)) if num_saved else out
    common = (
        queries.data_ptr(),
        out.data_ptr(),
        saved.data_ptr(),
        cache.data_ptr(),
        cache.stride(0),
        batch.slots.data_ptr(),
        batch.positions.data_ptr(),
        batch.block_tables.data_ptr(),
        batch.block_tables.stride(0),
        params.num_heads,
        params.num_kv_heads,
        params.head_dim,
        params.value_dim,
        params.window or 1 << 31,
        params.cap,
        params.softmax_scale,
        params.gated,
        None if sinks is None else sinks.data_ptr(),
    )
    tasks = batch.work.data_ptr() + 4 * _HEADER_WORDS
    _attend.launch(*common, tasks, num_first, parallel=True)
    if num_second:
        _attend.launch(*common, tasks + 4 * TASK_WORDS * num_first, num_second, parallel=True)


class AttentionJob(NamedTuple):
    queries: Floats  # [row, query head, dim], as is `out`. A gate doubles the dim.
    out: Floats
    saved: Floats
    cache: Floats
    block_stride: int
    slots: Ints
    positions: Ints
    block_tables: Ints
    table_stride: int
    num_query: int
    num_kv: int
    dim: int
    value_dim: int  # If it is smaller, the keys end in a latent.
    window: int
    cap: float
    scale: float
    gated: int
    sinks: Floats  # Or null.
    tasks: Ints
    num_tasks: int


@helper
def partial_floats(dim: int) -> int:
    """A partial is three things: the accumulator, right-aligned in whole panels; a vector whose
    lanes add up to the softmax's running sum; and a vector of the row max.
    """
    return -(-dim // PANEL) * PANEL + 2 * LANES


@Kernel
def _attend(shared: Pointer[AttentionJob]) -> None:
    job = shared[0]
    dim, group, size = job.dim, job.num_query // job.num_kv, partial_floats(job.value_dim)
    page, width = dim * BLOCK_SIZE, size - 2 * LANES
    queries, scores = stack_floats(BLOCK_M * dim), stack_floats(BLOCK_M * SCORES_STRIDE)
    partials, accs = stack_floats(BLOCK_M * size), stack_floats(BLOCK_M * size)
    is_latent = job.value_dim < dim
    query_panels = stack_floats(_PADDED_M * dim * is_latent)  # [panel, dim, PANEL]
    by_token = stack_floats(_PADDED_BLOCK * PANEL)
    while True:
        item = claim(shared)
        if item >= job.num_tasks * job.num_kv:
            return
        at, head = job.tasks + item // job.num_kv * TASK_WORDS, item % job.num_kv
        task = Task(at[0], at[1], at[2], at[3], at[4], at[5], at[6])
        q_rows, span_start = task.q_rows, job.positions[task.first_row]
        table = job.block_tables + job.slots[task.first_row] * job.table_stride
        for q_row in range(q_rows):
            offset = _q_offset(job, task, head, q_row)
            query = job.queries + offset * (1 + job.gated)
            scale_into(query, job.scale, queries + q_row * dim, dim)
            clear_partial(accs + q_row * size, size)
            if not is_null(job.sinks):  # The sum begins with the sink, whose weight is exp(0).
                accs[q_row * size + width] = 1.0
                store(
                    accs + (q_row * size + width + LANES), job.sinks[offset // dim % job.num_query]
                )
        if is_latent:
            _to_panels(queries, q_rows, dim, query_panels)

        # What any of the query rows can see.
        oldest = max(span_start + task.first_q_row // group + 1 - job.window, 0)
        newest = span_start + (task.first_q_row + q_rows - 1) // group
        end_split = min(task.end_split, newest // SPLIT_SIZE + 1)
        for split in range(max(task.first_split, oldest // SPLIT_SIZE), end_split):
            saved = job.saved + (task.saved_at + (split * job.num_kv + head) * q_rows) * size
            if task.role == Role.COMBINE:
                combine_partials(saved, accs, q_rows, size)
                continue
            base = split * SPLIT_SIZE
            blocks = table + base // BLOCK_SIZE
            begin, end = max(oldest - base, 0), min(newest + 1 - base, SPLIT_SIZE)
            first_block, last_block = begin // BLOCK_SIZE, (end - 1) // BLOCK_SIZE
            keys = job.cache + head * page
            # Starting early keeps whole panels inside the block, since keys come before values.
            values = keys + ((0 if is_latent else job.num_kv * page) + dim - width)

            for block in range(first_block, last_block + 1):
                panels = keys + blocks[block] * job.block_stride
                if block < last_block:
                    upcoming = keys + blocks[block + 1] * job.block_stride
                else:
                    upcoming = values + blocks[first_block] * job.block_stride
                if is_latent:
                    own_scores = scores + block * BLOCK_SIZE
                    _score_latents(
                        panels, query_panels, q_rows, dim, by_token, own_scores, upcoming
                    )
                    continue
                for token in range(0, BLOCK_SIZE, PANEL):
                    accumulate(
                        scores + (block * BLOCK_SIZE + token),
                        SCORES_STRIDE,
                        queries,
                        dim,
                        as_bytes(panels + token),
                        4 * BLOCK_SIZE,
                        q_rows,
                        dim,
                        False,
                        as_bytes(upcoming + token * dim),
                    )
            for q_row in range(q_rows):
                own = span_start + (task.first_q_row + q_row) // group - base
                if job.cap:
                    _softcap(scores + q_row * SCORES_STRIDE, begin, end, job.cap)
                summary = partials + (q_row * size + width)
                softmax(
                    scores + q_row * SCORES_STRIDE, begin, end, own + 1 - job.window, own, summary
                )
            for block in range(first_block, last_block + 1):
                token = max(block * BLOCK_SIZE, begin)
                panels = values + (blocks[block] * job.block_stride + token % BLOCK_SIZE * dim)
                upcoming = values + blocks[min(block + 1, last_block)] * job.block_stride
                for column in range(0, width, PANEL):
                    accumulate(
                        partials + column,
                        size,
                        scores + token,
                        SCORES_STRIDE,
                        as_bytes(panels + column),
                        4 * dim,
                        q_rows,
                        min((block + 1) * BLOCK_SIZE, end) - token,
                        block > first_block,
                        as_bytes(upcoming + column * BLOCK_SIZE),
                    )

            if task.role == Role.COMPUTE:
                scale_into(partials, 1.0, saved, q_rows * size)
            else:
                combine_partials(partials, accs, q_rows, size)

        if task.role != Role.COMPUTE:
            for q_row in range(q_rows):
                weights = accs + (q_row * size + width)
                offset = _q_offset(job, task, head, q_row)
                out = job.out + offset // dim * job.value_dim
                scale_into(
                    weights + -job.value_dim, 1 / lane_sum(load(weights)), out, job.value_dim
                )
                _gate(out, job.queries + (2 * offset + dim), job.gated * dim)


@helper
def _q_offset(job: AttentionJob, task: Task, head: int, q_row: int) -> int:
    group, number = job.num_query // job.num_kv, task.first_q_row + q_row
    row = task.first_row + number // group
    return (row * job.num_query + head * group + number % group) * job.dim


@helper
def _to_panels(queries: Floats, q_rows: int, dim: int, panels: Floats) -> None:
    for q_row in range(-(-q_rows // PANEL) * PANEL):
        column = panels + (q_row // PANEL * dim * PANEL + q_row % PANEL)
        for at in range(dim):
            column[at * PANEL] = queries[q_row * dim + at] if q_row < q_rows else 0.0


@helper
def _score_latents(
    keys: Floats,
    queries: Floats,
    q_rows: int,
    dim: int,
    by_token: Floats,
    scores: Floats,
    upcoming: Floats,
) -> None:
    """One block's scores come as [token, query row], and are transposed."""
    for first in range(0, q_rows, PANEL):
        panel, ahead = as_bytes(queries + first * dim), as_bytes(upcoming + first * dim)
        accumulate(by_token, PANEL, keys, dim, panel, 4 * PANEL, BLOCK_SIZE, dim, False, ahead)
        for q_row in range(first, min(first + PANEL, q_rows)):
            for token in range(BLOCK_SIZE):
                scores[q_row * SCORES_STRIDE + token] = by_token[token * PANEL + q_row - first]


@helper
def scale_into(x: Floats, factor: float, out: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(out + at, count - at, load_first(x + at, count - at) * factor)


@helper
def _gate(x: Floats, gates: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        left = count - at
        store_first(
            x + at, left, load_first(x + at, left) / (1.0 + exp(0.0 - load_first(gates + at, left)))
        )


@helper
def clear_partial(partial: Floats, size: int) -> None:
    for at in range(0, size - LANES, LANES):
        store(partial + at, 0.0)
    store(partial + (size - LANES), MASK_VALUE)


@helper
def _softcap(scores: Floats, begin: int, end: int, cap: float) -> None:
    for at in range(begin - begin % LANES, end, LANES):
        score = load(scores + at)
        decay = exp(maximum(score, 0.0 - score) * (-2.0 / cap))
        size = (1.0 - decay) / (1.0 + decay) * cap
        store(scores + at, where(score >= 0.0, size, 0.0 - size))


@helper
def softmax(scores: Floats, begin: int, end: int, first: int, last: int, summary: Floats) -> None:
    """Turn scores[begin:end] into weights, which are zero outside first..last."""
    begin -= begin % LANES
    row_max = splat(MASK_VALUE)
    for at in range(begin, end, LANES):
        score = load(scores + at)
        if at < first or at + LANES - 1 > last:
            visible = (lane_numbers() >= first - at) & (lane_numbers() <= last - at)
            score = where(visible, score, -np.inf)
            store(scores + at, score)
        row_max = maximum(score, row_max)
    row_max, total = splat(lane_max(row_max)), splat(0.0)
    for at in range(begin, end, LANES):
        weights = exp(load(scores + at) - row_max)
        store(scores + at, weights)
        total = total + weights
    store(summary, total)
    store(summary + LANES, row_max)


@helper
def combine_partials(partials: Floats, accs: Floats, q_rows: int, size: int) -> None:
    """A fully masked split's partial is all zeros, and changes no bit."""
    for q_row in range(q_rows):
        partial, total, last = partials + q_row * size, accs + q_row * size, size - LANES
        row_max = maximum(load(partial + last), load(total + last))
        new, old = exp(load(partial + last) - row_max), exp(load(total + last) - row_max)
        for at in range(0, last, LANES):
            store(total + at, fma(load(partial + at), new, load(total + at) * old))
        store(total + last, row_max)
