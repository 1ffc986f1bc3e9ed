"""Prefill attention on Hopper, for heads of 64, 128 and 256, in the manner of FlashAttention-3.

A task is one work item for one KV head, and each consumer warpgroup has half of its query rows. A K
or V tile is two KV blocks, or one of the largest heads. Tiles are taken last to first, and a tile's
softmax overlaps the previous tile's PV.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from despina.kernels.cuda import pipeline
from despina.kernels.cuda.attention.hopper import (
    BM,
    BOX,
    cache_descriptor,
    clear_past,
    first_row,
    num_waves,
    operand_a,
    query_heads,
    scaled_rows,
    softmax,
    task_of,
)
from despina.kernels.cuda.attention.work import (
    BLOCK,
    LOG2_E,
    MASK_VALUE,
    Shape,
    load_item,
    prefill_items,
)
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.pipeline import Pipeline, blocked_layout, mma_layout
from despina.kernels.interface import AttentionParams, Batch


class Work(NamedTuple):
    items: tl.tensor
    tasks: tl.tensor


def takes(params: AttentionParams) -> bool:
    return params.head_dim in (64, 128, 256) and not (params.cap or params.latent_dim)


def attend(
    launch: Launcher,
    queries: Tensor,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    sinks: Tensor | None,
    out: Tensor,
) -> None:
    launch(
        _prefill_attention_hopper,
        (launch.card.num_sms,),
        *(queries, cache_descriptor(cache, params.head_dim), out),
        *(batch.work, batch.block_tables, batch.block_tables.stride(0)),
        *(out if sinks is None else sinks, Shape.of(params, cache, launch.policy)),
        SINKS=sinks is not None,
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
    sinks: tl.tensor,
    shape: Shape,
    SINKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    STAGES: tl.constexpr = [2, BLOCK if shape.DIM > 128 else 2 * BLOCK, shape.DIM]
    keys = pipeline.create(gl.allocate_shared_memory(cache.dtype, STAGES, cache.layout))
    values = pipeline.create(gl.allocate_shared_memory(cache.dtype, STAGES, cache.layout))
    items, count = prefill_items(plan)
    work = Work(items, count * shape.NUM_KV)
    pdl_sync(PDL)
    gl.warp_specialize(
        [
            (_consumer, (0, queries, sinks, out, keys, values, work, shape, SINKS)),
            (_consumer, (1, queries, sinks, out, keys, values, work, shape, SINKS)),
            (_producer, (cache, block_tables, table_stride, keys, values, work, shape)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _load_task(work: Work, wave: tl.tensor, shape: Shape) -> tl.tuple:
    """Positions count from the first block that any row sees. Older ones may be given away."""
    task = task_of(wave)
    row, slot, position, tokens, kv_len, _ = load_item(work.items, task // shape.NUM_KV)
    first = 0
    if shape.WINDOW > 0:
        first = gl.maximum(position + 1 - shape.WINDOW, 0) // BLOCK
        position, kv_len = position - first * BLOCK, kv_len - first * BLOCK
    return task % shape.NUM_KV, row, slot, first, position, tokens, kv_len


@gluon.jit
def _producer(
    cache: tma.tensor_descriptor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    keys: Pipeline,
    values: Pipeline,
    work: Work,
    shape: Shape,
) -> None:
    BLOCKS: tl.constexpr = keys.stages.shape[1] // BLOCK  # In a tile.
    it = 0
    for wave in range(num_waves(work.tasks)):
        head, _, slot, first, position, tokens, kv_len = _load_task(work, wave, shape)
        table = block_tables + slot * table_stride + first
        for index in range((position + tokens - 1) // (BLOCKS * BLOCK), -1, -1):
            second = gl.minimum(2 * index + 1, (kv_len - 1) // BLOCK)  # Or the first again, masked.
            blocks = gl.load(table + BLOCKS * index), gl.load(table + second)
            _load_tile(cache, blocks, head, keys, it, shape)
            _load_tile(cache, blocks, shape.NUM_KV + head, values, it, shape)
            it += 1


@gluon.jit
def _load_tile(
    cache: tma.tensor_descriptor,
    blocks: tl.tuple,
    page: tl.tensor,
    pipe: Pipeline,
    it: tl.tensor,
    shape: Shape,
) -> None:
    BLOCKS: tl.constexpr = pipe.stages.shape[1] // BLOCK
    BOXES: tl.constexpr = BLOCKS * shape.DIM // BOX
    stage, full = pipeline.producer_acquire(pipe, it, BOXES * cache.block_type.nbytes)
    # The stage lies in memory as all blocks' first columns, and then their next.
    boxes = pipeline.reinterpret(stage, cache.dtype, [BOXES, BLOCK, BOX], cache.layout)
    for box in gl.static_range(BOXES):
        origin = first_row(blocks[box % BLOCKS], page, shape), box // BLOCKS * BOX
        pipeline.tma_load(cache, origin, full, boxes.index(box))


@gluon.jit
def _consumer(
    WARPGROUP: tl.constexpr,
    queries: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    keys: Pipeline,
    values: Pipeline,
    work: Work,
    shape: Shape,
    SINKS: tl.constexpr,
) -> None:
    BN: tl.constexpr = keys.stages.shape[1]
    DIM: tl.constexpr = shape.DIM
    ROWS: tl.constexpr = gl.SliceLayout(1, mma_layout(BN))
    BLOCKED: tl.constexpr = blocked_layout(DIM)
    q = gl.allocate_shared_memory(keys.stages.dtype, [BM, DIM], keys.stages.layout)
    pipes, it = (keys, values), 0
    for wave in range(num_waves(work.tasks)):
        head, row, _slot, _first, position, tokens, kv_len = _load_task(work, wave, shape)
        q_row = WARPGROUP * BM + gl.arange(0, BM, gl.SliceLayout(1, BLOCKED))[:, None]
        d = gl.arange(0, DIM, gl.SliceLayout(0, BLOCKED))[None, :]
        is_real = q_row < tokens * shape.GROUP
        first_head = (row.to(gl.int64) * shape.NUM_KV + head) * shape.GROUP
        own_queries = queries + first_head * shape.QUERY_DIM
        offsets = query_heads(q_row, shape) * shape.QUERY_DIM + d
        q.store(gl.load(own_queries + offsets, is_real, 0.0))

        last = (position + tokens - 1) // BN
        if kv_len < (last + 1) * BN:
            clear_past(pipeline.consumer_wait(values, it), kv_len - last * BN)
        hopper.fence_async_shared()
        q_rows = WARPGROUP * BM + gl.arange(0, BM, ROWS)
        positions = position + gl.minimum(q_rows // shape.GROUP, tokens - 1)
        scores = hopper.warpgroup_mma_wait(0, (_qk(q, keys, it),))
        pipeline.consumer_release(keys, it)
        row_max = gl.full((BM,), MASK_VALUE, gl.float32, ROWS)
        p, row_max = softmax(scores, row_max, positions - last * BN, shape)
        state = gl.zeros((BM, DIM), gl.float32, mma_layout(DIM)), p, row_max, gl.sum(p, 1)
        # Every row sees all of the tiles from `begin` to `end`.
        begin, end = 0, gl.minimum((position + 1) // BN, last)
        if shape.WINDOW > 0:
            begin = gl.minimum(gl.cdiv(gl.maximum(position + tokens - shape.WINDOW, 0), BN), end)
        for index in range(last - 1, end - 1, -1):
            it += 1
            state = _attend_tile(state, q, pipes, it, positions - index * BN, shape)
        for _each in range(end - begin):
            it += 1
            state = _attend_tile(state, q, pipes, it, None, shape)
        if shape.WINDOW > 0:
            for index in range(begin - 1, -1, -1):
                it += 1
                state = _attend_tile(state, q, pipes, it, positions - index * BN, shape)
        acc, p, row_max, row_sum = state
        a = operand_a(p, q.dtype, DIM)
        acc = hopper.warpgroup_mma(a, pipeline.consumer_wait(values, it), acc, is_async=True)
        if SINKS:
            sink = gl.load(sinks + head * shape.GROUP + q_rows % shape.GROUP)
            row_sum += gl.exp2(sink * LOG2_E - row_max)
        acc = hopper.warpgroup_mma_wait(0, (acc,))
        pipeline.consumer_release(values, it)
        it += 1
        q.store(scaled_rows(acc, 1 / row_sum).to(q.dtype))  # To change its layout.
        result = q.load(BLOCKED)
        if shape.GATED:
            gates = gl.load(own_queries + DIM + offsets, is_real, 0.0).to(gl.float32)
            result = (result / (1 + gl.exp2(gates * -LOG2_E))).to(q.dtype)
        gl.store(out + first_head * DIM + (query_heads(q_row, shape) * DIM + d), result, is_real)


@gluon.jit
def _qk(q: gl.shared_memory_descriptor, keys: Pipeline, it: tl.tensor) -> tl.tensor:
    BN: tl.constexpr = keys.stages.shape[1]
    acc = gl.zeros((BM, BN), gl.float32, mma_layout(BN))
    k = pipeline.consumer_wait(keys, it).permute((1, 0))
    return hopper.warpgroup_mma(q, k, acc, use_acc=False, is_async=True)


@gluon.jit
def _attend_tile(
    state: tl.tuple,
    q: gl.shared_memory_descriptor,
    pipes: tl.tuple,
    it: tl.tensor,
    own: "tl.tensor | None",
    shape: Shape,
) -> tl.tuple:
    """QK and softmax for this iteration's keys, overlapped with PV for the previous one's."""
    acc, p, row_max, row_sum = state
    keys, values = pipes
    a = operand_a(p, q.dtype, shape.DIM)
    qk = _qk(q, keys, it)
    pv = hopper.warpgroup_mma(a, pipeline.consumer_wait(values, it - 1), acc, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, (qk,))
    pipeline.consumer_release(keys, it)
    p, new_max = softmax(scores, row_max, own, shape)
    alpha = gl.exp2(row_max - new_max)
    row_sum = row_sum * alpha + gl.sum(p, 1)
    pipeline.consumer_wait(values, it)  # Its branch stops ptxas from hoisting the next wait.
    acc, p = hopper.warpgroup_mma_wait(0, (pv, p))
    pipeline.consumer_release(values, it - 1)
    return scaled_rows(acc, alpha), p, new_max, row_sum
