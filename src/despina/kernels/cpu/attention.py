"""Paged attention that sums in one order, for prefill and decode alike.

A *line* is one query head of one token. A sequence's positions are cut into fixed *segments*. A
line attends to each segment on its own, which gives a *partial* result, and the partials are
folded from first to last. Hidden positions weigh exactly zero. So the bits depend neither on the
lines that are computed together, nor on which threads compute the segments.

A block holds a head's keys as [dim, token] and its values as [token, dim]: both are panels.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.tiles import FORMATS, PANEL, accumulator
from despina.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    as_bytes,
    claim,
    exp,
    fma,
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
from despina.kernels.interface import Batch, Heads, Int32Array, Spans

BLOCK_SIZE = 32
SEGMENT = 8 * BLOCK_SIZE
MAX_LINES = 48  # Computed together; a multiple of the tile's height.
SCORES_STRIDE = SEGMENT + LANES  # Not a power of two, so that lines fall in different cache sets.
LOWEST = -3e38

accumulate = accumulator(FORMATS["fp32"])


class Role(IntEnum):
    WHOLE = 0  # Compute the partials and fold them.
    COMPUTE = 1  # Compute some partials and save them.
    FOLD = 2  # Fold saved partials, in a second launch.


class Task(NamedTuple):
    """Some lines of a span, for each KV head. Line i is head `i % group` of token `i // group`."""

    first_row: int  # Of the span.
    first_line: int
    lines: int
    first_segment: int
    end_segment: int
    role: int
    saved_at: int  # In partials. They are saved as [segment, KV head, line].


TASK_WORDS = len(Task._fields)
_HEADER_WORDS = 3


def plan(spans: Spans, heads: Heads) -> Int32Array:
    """The numbers of tasks in the two launches and of saved partials, and then the tasks."""
    group = heads.num_query // heads.num_kv
    whole, row = [], 0
    for start, count in zip(spans.starts.tolist(), spans.counts.tolist(), strict=True):
        for line in range(0, count * group, MAX_LINES):
            lines = min(MAX_LINES, count * group - line)
            last_position = start + (line + lines - 1) // group
            whole.append(Task(row, line, lines, 0, last_position // SEGMENT + 1, Role.WHOLE, 0))
        row += count
    whole.sort(key=lambda task: -task.lines * task.end_segment)

    # Split the tasks that are long enough to leave threads idle.
    threads = torch.get_num_threads()
    total = sum(task.lines * task.end_segment for task in whole) * heads.num_kv
    first, second, num_saved = [], [], 0
    for task in whole:
        step = -(-total // (4 * threads * task.lines))
        if threads == 1 or task.end_segment <= step:
            first.append(task)
            continue
        for segment in range(0, task.end_segment, step):
            end = min(segment + step, task.end_segment)
            first.append(Task(*task[:3], segment, end, Role.COMPUTE, num_saved))
        second.append(task._replace(role=Role.FOLD, saved_at=num_saved))
        num_saved += task.end_segment * heads.num_kv * task.lines
    words = [word for task in first + second for word in task]
    return np.array([len(first), len(second), num_saved, *words], np.int32)


def attend(
    queries: Tensor, heads: Heads, window: int | None, cache: Tensor, batch: Batch, out: Tensor
) -> None:
    assert queries.is_contiguous()
    num_first, num_second, num_saved = batch.work.numpy()[:_HEADER_WORDS].tolist()
    saved = queries.new_empty(num_saved, _partial_floats(heads.dim)) if num_saved else out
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
        heads.num_query,
        heads.num_kv,
        heads.dim,
        window or 1 << 31,
        heads.cap,
    )
    tasks = batch.work.data_ptr() + 4 * _HEADER_WORDS
    _attend.launch(*common, tasks, num_first, parallel=True)
    if num_second:
        _attend.launch(*common, tasks + 4 * TASK_WORDS * num_first, num_second, parallel=True)


class Attention(NamedTuple):
    queries: Floats  # [row, query head, dim], as is `out`.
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
    window: int
    cap: float
    tasks: Ints
    num_tasks: int


@helper
def _partial_floats(dim: int) -> int:
    """A partial is: the weighted values, right-aligned in whole panels; a vector whose lanes add
    up to the sum of the weights; and a vector of the highest score, whose weight is 1.
    """
    return -(-dim // PANEL) * PANEL + 2 * LANES


@Kernel
def _attend(shared: Pointer[Attention]) -> None:
    job = shared[0]
    dim, group, size = job.dim, job.num_query // job.num_kv, _partial_floats(job.dim)
    page, width = dim * BLOCK_SIZE, size - 2 * LANES
    queries, scores = stack_floats(MAX_LINES * dim), stack_floats(MAX_LINES * SCORES_STRIDE)
    partials, totals = stack_floats(MAX_LINES * size), stack_floats(MAX_LINES * size)
    while True:
        piece = claim(shared)
        if piece >= job.num_tasks * job.num_kv:
            return
        at, head = job.tasks + piece // job.num_kv * TASK_WORDS, piece % job.num_kv
        task = Task(at[0], at[1], at[2], at[3], at[4], at[5], at[6])
        lines, span_start = task.lines, job.positions[task.first_row]
        table = job.block_tables + job.slots[task.first_row] * job.table_stride
        for line in range(lines):
            query = job.queries + _offset_of_line(job, task, head, line)
            _scale(query, dim**-0.5, queries + line * dim, dim)
            _clear(totals + line * size, size)

        # What any of the lines can see.
        oldest = max(span_start + task.first_line // group + 1 - job.window, 0)
        newest = span_start + (task.first_line + lines - 1) // group
        for segment in range(max(task.first_segment, oldest // SEGMENT), task.end_segment):
            saved = job.saved + (task.saved_at + (segment * job.num_kv + head) * lines) * size
            if task.role == Role.FOLD:
                _fold(saved, totals, lines, size)
                continue
            base = segment * SEGMENT
            blocks = table + base // BLOCK_SIZE
            begin, end = max(oldest - base, 0), min(newest + 1 - base, SEGMENT)
            first_block, last_block = begin // BLOCK_SIZE, (end - 1) // BLOCK_SIZE
            keys = job.cache + head * page
            # Starting early keeps whole panels inside the block, since keys come before values.
            values = keys + (job.num_kv * page + dim - width)

            for block in range(first_block, last_block + 1):
                panels = keys + blocks[block] * job.block_stride
                if block < last_block:
                    upcoming = keys + blocks[block + 1] * job.block_stride
                else:
                    upcoming = values + blocks[first_block] * job.block_stride
                for token in range(0, BLOCK_SIZE, PANEL):
                    accumulate(
                        scores + (block * BLOCK_SIZE + token),
                        SCORES_STRIDE,
                        queries,
                        dim,
                        as_bytes(panels + token),
                        4 * BLOCK_SIZE,
                        lines,
                        dim,
                        False,
                        as_bytes(upcoming + token * dim),
                    )
            for line in range(lines):
                own = span_start + (task.first_line + line) // group - base
                if job.cap:
                    _cap(scores + line * SCORES_STRIDE, begin, end, job.cap)
                summary = partials + (line * size + width)
                _weigh(
                    scores + line * SCORES_STRIDE, begin, end, own + 1 - job.window, own, summary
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
                        lines,
                        min((block + 1) * BLOCK_SIZE, end) - token,
                        block > first_block,
                        as_bytes(upcoming + column * BLOCK_SIZE),
                    )

            if task.role == Role.COMPUTE:
                _scale(partials, 1.0, saved, lines * size)
            else:
                _fold(partials, totals, lines, size)

        if task.role != Role.COMPUTE:
            for line in range(lines):
                weights = totals + (line * size + width)
                out = job.out + _offset_of_line(job, task, head, line)
                _scale(weights + -dim, 1 / lane_sum(load(weights)), out, dim)


@helper
def _offset_of_line(job: Attention, task: Task, head: int, line: int) -> int:
    group, number = job.num_query // job.num_kv, task.first_line + line
    row = task.first_row + number // group
    return (row * job.num_query + head * group + number % group) * job.dim


@helper
def _scale(x: Floats, factor: float, out: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(out + at, count - at, load_first(x + at, count - at) * factor)


@helper
def _clear(partial: Floats, size: int) -> None:
    for at in range(0, size - LANES, LANES):
        store(partial + at, 0.0)
    store(partial + (size - LANES), LOWEST)


@helper
def _cap(scores: Floats, begin: int, end: int, cap: float) -> None:
    for at in range(begin - begin % LANES, end, LANES):
        score = load(scores + at)
        decay = exp(maximum(score, 0.0 - score) * (-2.0 / cap))
        size = (1.0 - decay) / (1.0 + decay) * cap
        store(scores + at, where(score >= 0.0, size, 0.0 - size))


@helper
def _weigh(scores: Floats, begin: int, end: int, first: int, last: int, summary: Floats) -> None:
    """Turn scores[begin:end] into weights, which are zero outside first..last."""
    begin -= begin % LANES
    highest = splat(LOWEST)
    for at in range(begin, end, LANES):
        score = load(scores + at)
        if at < first or at + LANES - 1 > last:
            visible = (lane_numbers() >= first - at) & (lane_numbers() <= last - at)
            score = where(visible, score, -np.inf)
            store(scores + at, score)
        highest = maximum(score, highest)
    highest, total = splat(lane_max(highest)), splat(0.0)
    for at in range(begin, end, LANES):
        weights = exp(load(scores + at) - highest)
        store(scores + at, weights)
        total = total + weights
    store(summary, total)
    store(summary + LANES, highest)


@helper
def _fold(partials: Floats, totals: Floats, lines: int, size: int) -> None:
    """A partial of a segment that its line cannot see is all zeros, and changes no bit."""
    for line in range(lines):
        partial, total, last = partials + line * size, totals + line * size, size - LANES
        highest = maximum(load(partial + last), load(total + last))
        new, old = exp(load(partial + last) - highest), exp(load(total + last) - highest)
        for at in range(0, last, LANES):
            store(total + at, fma(load(partial + at), new, load(total + at) * old))
        store(total + last, highest)
