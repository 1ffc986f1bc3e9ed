"""Prefill attention on Hopper, for a head size of 128, in the manner of FlashAttention-3.

A task is one work item for one KV head, and each consumer warpgroup has half of its query rows. A K
or V tile is two KV blocks, taken last to first. A tile's softmax overlaps the previous tile's PV.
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
    MASK_VALUE,
    PREFILL_BM,
    load_item,
    prefill_items,
)
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.pipeline import Pipeline, blocked_layout, mma_layout, tma_descriptor
from despina.kernels.interface import AttentionParams, Batch

DIM = tl.constexpr(128)

_BM = tl.constexpr(PREFILL_BM.value // 2)
_BN = tl.constexpr(2 * BLOCK.value)
_BOX = tl.constexpr(64)  # The TMA box's width: WGMMA reads shared memory in rows of this size.


class Work(NamedTuple):
    items: tl.tensor
    tasks: tl.tensor
    NUM_KV: tl.constexpr


def attend(
    launch: Launcher,
    queries: Tensor,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    launch(
        _prefill_attention_hopper,
        (launch.card.num_sms,),
        *(queries, tma_descriptor(cache.view(-1, params.head_dim), BLOCK.value, _BOX.value), out),
        *(batch.work, batch.block_tables, batch.block_tables.stride(0)),
        NUM_KV=params.num_kv_heads,
        GROUP=params.group,
        SCALE=math.log2(math.e) * params.softmax_scale,
        num_warps=4,
    )


@gluon.jit
def _prefill_attention_hopper(
    queries: tl.tensor,
    cache: tma.tensor_descriptor,
    out: tl.tensor,
    plan: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    NUM_KV: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    keys = pipeline.create(gl.allocate_shared_memory(cache.dtype, [2, _BN, DIM], cache.layout))
    values = pipeline.create(gl.allocate_shared_memory(cache.dtype, [2, _BN, DIM], cache.layout))
    items, count = prefill_items(plan)
    work = Work(items, count * NUM_KV, NUM_KV)
    pdl_sync(PDL)
    gl.warp_specialize(
        [
            (_consumer, (0, queries, out, keys, values, work, GROUP, SCALE)),
            (_consumer, (1, queries, out, keys, values, work, GROUP, SCALE)),
            (_producer, (cache, block_tables, table_stride, keys, values, work)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _task(wave: tl.tensor) -> tl.tensor:
    """Tasks are sorted longest first, so programs take them in snake order to balance the load."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return wave * programs + gl.where(wave % 2 == 0, program, programs - 1 - program)


@gluon.jit
def _num_waves(work: Work) -> tl.tensor:
    whole = work.tasks // gl.num_programs(0)
    return whole + (_task(whole) < work.tasks)


@gluon.jit
def _producer(
    cache: tma.tensor_descriptor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    keys: Pipeline,
    values: Pipeline,
    work: Work,
) -> None:
    it = 0
    for wave in range(_num_waves(work)):
        task = _task(wave)
        _, slot, position, tokens, kv_len, _ = load_item(work.items, task // work.NUM_KV)
        table, head = block_tables + slot * table_stride, task % work.NUM_KV
        for index in range((position + tokens - 1) // _BN, -1, -1):
            second = gl.minimum(2 * index + 1, (kv_len - 1) // BLOCK)  # Or the first again, masked.
            blocks = gl.load(table + 2 * index), gl.load(table + second)
            _load_tile(cache, blocks, head, keys, it, work)
            _load_tile(cache, blocks, work.NUM_KV + head, values, it, work)
            it += 1


@gluon.jit
def _load_tile(
    cache: tma.tensor_descriptor,
    blocks: tl.tuple,
    page: tl.tensor,
    pipe: Pipeline,
    it: tl.tensor,
    work: Work,
) -> None:
    stage, full = pipeline.producer_acquire(pipe, it, 4 * cache.block_type.nbytes)
    # The stage lies in memory as both blocks' first columns, and then their last.
    boxes = pipeline.reinterpret(stage, cache.dtype, [4, BLOCK, _BOX], cache.layout)
    for box in gl.static_range(4):
        origin = (blocks[box % 2] * (2 * work.NUM_KV) + page) * BLOCK, box // 2 * _BOX
        pipeline.tma_load(cache, origin, full, boxes.index(box))


@gluon.jit
def _consumer(
    WARPGROUP: tl.constexpr,
    queries: tl.tensor,
    out: tl.tensor,
    keys: Pipeline,
    values: Pipeline,
    work: Work,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    MMA: tl.constexpr = mma_layout(DIM)
    BLOCKED: tl.constexpr = blocked_layout(DIM)
    q = gl.allocate_shared_memory(keys.stages.dtype, [_BM, DIM], keys.stages.layout)
    it = 0
    for wave in range(_num_waves(work)):
        task = _task(wave)
        row, _, position, tokens, kv_len, _ = load_item(work.items, task // work.NUM_KV)
        q_row = WARPGROUP * _BM + gl.arange(0, _BM, gl.SliceLayout(1, BLOCKED))[:, None]
        start = (row.to(gl.int64) * work.NUM_KV + task % work.NUM_KV) * (GROUP * DIM)
        offsets = (q_row // GROUP * (work.NUM_KV * GROUP) + q_row % GROUP) * DIM
        offsets += gl.arange(0, DIM, gl.SliceLayout(0, BLOCKED))[None, :]
        q.store(gl.load(queries + start + offsets, q_row < tokens * GROUP, 0.0))

        last = (position + tokens - 1) // _BN
        if kv_len < (last + 1) * _BN:
            _clear_past(pipeline.consumer_wait(values, it), kv_len - last * _BN)
        hopper.fence_async_shared()
        q_rows = WARPGROUP * _BM + gl.arange(0, _BM, gl.SliceLayout(1, MMA))
        positions = position + gl.minimum(q_rows // GROUP, tokens - 1)
        scores = hopper.warpgroup_mma_wait(0, (_qk(q, keys, it),))
        pipeline.consumer_release(keys, it)
        row_max = gl.full((_BM,), MASK_VALUE, gl.float32, gl.SliceLayout(1, MMA))
        p, row_max = _softmax(scores, row_max, positions - last * _BN, SCALE)
        state = gl.zeros((_BM, DIM), gl.float32, MMA), p, row_max, gl.sum(p, 1)
        whole = gl.minimum((position + 1) // _BN, last)  # Earlier tiles need no causal mask.
        for index in range(last - 1, whole - 1, -1):
            it += 1
            state = _attend_tile(state, q, keys, values, it, positions - index * _BN, SCALE)
        for _each in range(whole):
            it += 1
            state = _attend_tile(state, q, keys, values, it, None, SCALE)
        acc, p, _row_max, row_sum = state
        a = _operand_a(p, q.dtype)
        acc = hopper.warpgroup_mma(a, pipeline.consumer_wait(values, it), acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        pipeline.consumer_release(values, it)
        it += 1
        result = gl.convert_layout((acc * (1 / row_sum)[:, None]).to(q.dtype), BLOCKED)
        gl.store(out + start + offsets, result, q_row < tokens * GROUP)


@gluon.jit
def _clear_past(values: gl.shared_memory_descriptor, count: tl.tensor) -> None:
    """Zero stale values, which may be NaN. Both warpgroups write the same, so neither waits."""
    BLOCKED: tl.constexpr = blocked_layout(DIM)
    kept = gl.arange(0, _BN, gl.SliceLayout(1, BLOCKED))[:, None] < count
    values.store(gl.where(kept, values.load(BLOCKED), 0.0))


@gluon.jit
def _qk(q: gl.shared_memory_descriptor, keys: Pipeline, it: tl.tensor) -> tl.tensor:
    acc = gl.zeros((_BM, _BN), gl.float32, mma_layout(_BN))
    k = pipeline.consumer_wait(keys, it).permute((1, 0))
    return hopper.warpgroup_mma(q, k, acc, use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    scores: tl.tensor, row_max: tl.tensor, last_visible: "tl.tensor | None", SCALE: tl.constexpr
) -> tl.tuple:
    """The softmax's numerators, in base 2, and the new row max."""
    if last_visible is not None:
        key = gl.arange(0, _BN, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= last_visible[:, None], scores, float("-inf"))
    row_max = gl.maximum(row_max, gl.max(scores, 1) * SCALE)
    return gl.exp2(scores * SCALE - row_max[:, None]), row_max


@gluon.jit
def _operand_a(p: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return gl.convert_layout(p.to(DTYPE), gl.DotOperandLayout(0, mma_layout(DIM), 2))


@gluon.jit
def _attend_tile(
    state: tl.tuple,
    q: gl.shared_memory_descriptor,
    keys: Pipeline,
    values: Pipeline,
    it: tl.tensor,
    last_visible: "tl.tensor | None",
    SCALE: tl.constexpr,
) -> tl.tuple:
    """QK and softmax for this iteration's keys, overlapped with PV for the previous one's."""
    acc, p, row_max, row_sum = state
    a = _operand_a(p, q.dtype)
    qk = _qk(q, keys, it)
    pv = hopper.warpgroup_mma(a, pipeline.consumer_wait(values, it - 1), acc, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, (qk,))
    pipeline.consumer_release(keys, it)
    p, new_max = _softmax(scores, row_max, last_visible, SCALE)
    alpha = gl.exp2(row_max - new_max)
    row_sum = row_sum * alpha + gl.sum(p, 1)
    pipeline.consumer_wait(values, it)  # Its branch stops ptxas from hoisting the next wait.
    acc, p = hopper.warpgroup_mma_wait(0, (pv, p))
    pipeline.consumer_release(values, it - 1)
    return acc * alpha[:, None], p, new_max, row_sum
