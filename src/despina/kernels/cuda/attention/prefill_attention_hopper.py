"""Prompts' attention on Hopper, for heads of 128. A task is one piece for one KV head.

Each team has half of the piece's lines. A turn is two blocks of keys, or of values, and they come
last first. While a team works out one turn's weights, its product for the turn before is under way.
"""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from despina.kernels.cuda import pipeline
from despina.kernels.cuda.attention.work import (
    BLOCK,
    HIDDEN,
    PROMPT_LINES,
    load_piece,
    prompt_pieces,
)
from despina.kernels.cuda.launch import Launcher, follow
from despina.kernels.cuda.pipeline import Ring, described, rows_layout, sums_layout
from despina.kernels.interface import Batch, Heads

DIM = tl.constexpr(128)

_LINES = tl.constexpr(PROMPT_LINES.value // 2)
_KEYS = tl.constexpr(2 * BLOCK.value)
_BOX = tl.constexpr(64)  # The tensor cores read rows of this many values, and so they are loaded.
_SCALE = tl.constexpr(math.log2(math.e) / math.sqrt(DIM.value))


class Work(NamedTuple):
    pieces: tl.tensor
    tasks: tl.tensor
    NUM_KV: tl.constexpr


def attend(
    launch: Launcher, queries: Tensor, heads: Heads, cache: Tensor, batch: Batch, out: Tensor
) -> None:
    launch(
        _attend_tall,
        (launch.card.processors,),
        *(queries, described(cache.view(-1, heads.dim), BLOCK.value, _BOX.value), out),
        *(batch.work, batch.block_tables, batch.block_tables.stride(0)),
        NUM_KV=heads.num_kv,
        GROUP=heads.num_query // heads.num_kv,
        num_warps=4,
    )


@gluon.jit
def _attend_tall(
    queries: tl.tensor,
    cache: tma.tensor_descriptor,
    out: tl.tensor,
    plan: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    keys = pipeline.new_ring(gl.allocate_shared_memory(cache.dtype, [2, _KEYS, DIM], cache.layout))
    values = pipeline.new_ring(
        gl.allocate_shared_memory(cache.dtype, [2, _KEYS, DIM], cache.layout)
    )
    pieces, count = prompt_pieces(plan)
    work = Work(pieces, count * NUM_KV, NUM_KV)
    follow(CHAINED)
    gl.warp_specialize(
        [
            (_work, (0, queries, out, keys, values, work, GROUP)),
            (_work, (1, queries, out, keys, values, work, GROUP)),
            (_load, (cache, block_tables, table_stride, keys, values, work)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _task(deal: tl.tensor) -> tl.tensor:
    """The tasks get shorter, so they are dealt back and forth."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return deal * programs + gl.where(deal % 2 == 0, program, programs - 1 - program)


@gluon.jit
def _deals(work: Work) -> tl.tensor:
    whole = work.tasks // gl.num_programs(0)
    return whole + (_task(whole) < work.tasks)


@gluon.jit
def _load(
    cache: tma.tensor_descriptor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    keys: Ring,
    values: Ring,
    work: Work,
) -> None:
    turn = 0
    for deal in range(_deals(work)):
        task = _task(deal)
        _, slot, position, tokens, held, _ = load_piece(work.pieces, task // work.NUM_KV)
        table, head = block_tables + slot * table_stride, task % work.NUM_KV
        for index in range((position + tokens - 1) // _KEYS, -1, -1):
            second = gl.minimum(2 * index + 1, (held - 1) // BLOCK)  # Or the first again, unseen.
            blocks = gl.load(table + 2 * index), gl.load(table + second)
            _load_turn(cache, blocks, head, keys, turn, work)
            _load_turn(cache, blocks, work.NUM_KV + head, values, turn, work)
            turn += 1


@gluon.jit
def _load_turn(
    cache: tma.tensor_descriptor,
    blocks: tl.tuple,
    page: tl.tensor,
    ring: Ring,
    turn: tl.tensor,
    work: Work,
) -> None:
    stage, full = pipeline.claim(ring, turn, 4 * cache.block_type.nbytes)
    # The stage lies in memory as both blocks' first columns, and then their last.
    boxes = pipeline.reinterpret(stage, cache.dtype, [4, BLOCK, _BOX], cache.layout)
    for box in gl.static_range(4):
        corner = (blocks[box % 2] * (2 * work.NUM_KV) + page) * BLOCK, box // 2 * _BOX
        pipeline.load_block(cache, corner, full, boxes.index(box))


@gluon.jit
def _work(
    TEAM: tl.constexpr,
    queries: tl.tensor,
    out: tl.tensor,
    keys: Ring,
    values: Ring,
    work: Work,
    GROUP: tl.constexpr,
) -> None:
    SUMS: tl.constexpr = sums_layout(DIM)
    ROWS: tl.constexpr = rows_layout(DIM)
    q = gl.allocate_shared_memory(keys.stages.dtype, [_LINES, DIM], keys.stages.layout)
    turn = 0
    for deal in range(_deals(work)):
        task = _task(deal)
        row, _, position, tokens, held, _ = load_piece(work.pieces, task // work.NUM_KV)
        line = TEAM * _LINES + gl.arange(0, _LINES, gl.SliceLayout(1, ROWS))[:, None]
        start = (row.to(gl.int64) * work.NUM_KV + task % work.NUM_KV) * (GROUP * DIM)
        places = (line // GROUP * (work.NUM_KV * GROUP) + line % GROUP) * DIM
        places += gl.arange(0, DIM, gl.SliceLayout(0, ROWS))[None, :]
        q.store(gl.load(queries + start + places, line < tokens * GROUP, 0.0))

        last = (position + tokens - 1) // _KEYS
        if held < (last + 1) * _KEYS:
            _clear_past(pipeline.take(values, turn), held - last * _KEYS)
        hopper.fence_async_shared()
        ours = TEAM * _LINES + gl.arange(0, _LINES, gl.SliceLayout(1, SUMS))
        positions = position + gl.minimum(ours // GROUP, tokens - 1)
        scores = hopper.warpgroup_mma_wait(0, (_score(q, keys, turn),))
        pipeline.release(keys, turn)
        top = gl.full((_LINES,), HIDDEN, gl.float32, gl.SliceLayout(1, SUMS))
        weights, top = _weigh(scores, top, positions - last * _KEYS)
        state = gl.zeros((_LINES, DIM), gl.float32, SUMS), weights, top, gl.sum(weights, 1)
        whole = gl.minimum((position + 1) // _KEYS, last)  # Every line sees the turns before this.
        for index in range(last - 1, whole - 1, -1):
            turn += 1
            state = _fold(state, q, keys, values, turn, positions - index * _KEYS)
        for _each in range(whole):
            turn += 1
            state = _fold(state, q, keys, values, turn, None)
        total, weights, _top, mass = state
        left = _as_left(weights, q.dtype)
        total = hopper.warpgroup_mma(left, pipeline.take(values, turn), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, (total,))
        pipeline.release(values, turn)
        turn += 1
        result = gl.convert_layout((total * (1 / mass)[:, None]).to(q.dtype), ROWS)
        gl.store(out + start + places, result, line < tokens * GROUP)


@gluon.jit
def _clear_past(values: gl.shared_memory_descriptor, count: tl.tensor) -> None:
    """What an earlier holder left there may be NaN. Both teams write the same, so neither waits."""
    ROWS: tl.constexpr = rows_layout(DIM)
    kept = gl.arange(0, _KEYS, gl.SliceLayout(1, ROWS))[:, None] < count
    values.store(gl.where(kept, values.load(ROWS), 0.0))


@gluon.jit
def _score(q: gl.shared_memory_descriptor, keys: Ring, turn: tl.tensor) -> tl.tensor:
    room = gl.zeros((_LINES, _KEYS), gl.float32, sums_layout(_KEYS))
    k = pipeline.take(keys, turn).permute((1, 0))
    return hopper.warpgroup_mma(q, k, room, use_acc=False, is_async=True)


@gluon.jit
def _weigh(scores: tl.tensor, top: tl.tensor, last_seen: "tl.tensor | None") -> tl.tuple:
    """The softmax's numerators, in base 2, and the new greatest exponent of each line."""
    if last_seen is not None:
        key = gl.arange(0, _KEYS, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= last_seen[:, None], scores, float("-inf"))
    top = gl.maximum(top, gl.max(scores, 1) * _SCALE)
    return gl.exp2(scores * _SCALE - top[:, None]), top


@gluon.jit
def _as_left(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, sums_layout(DIM), 2))


@gluon.jit
def _fold(
    state: tl.tuple,
    q: gl.shared_memory_descriptor,
    keys: Ring,
    values: Ring,
    turn: tl.tensor,
    last_seen: "tl.tensor | None",
) -> tl.tuple:
    """Weigh this turn's keys, and add the values of the turn before."""
    total, weights, top, mass = state
    left = _as_left(weights, q.dtype)
    scoring = _score(q, keys, turn)
    adding = hopper.warpgroup_mma(left, pipeline.take(values, turn - 1), total, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, (scoring,))
    pipeline.release(keys, turn)
    weights, new_top = _weigh(scores, top, last_seen)
    decay = gl.exp2(top - new_top)
    mass = mass * decay + gl.sum(weights, 1)
    pipeline.take(values, turn)  # Its branch keeps the assembler from putting the next wait first.
    total, weights = hopper.warpgroup_mma_wait(0, (adding, weights))
    pipeline.release(values, turn - 1)
    return total * decay[:, None], weights, new_top, mass
