"""Prefill and decode on Hopper for values of 512: a latent, or a head of that size.

A task is 64 query rows of a work item, for one KV head. Their accumulator is too large for one
warpgroup, so two have half of its columns each. The first also computes the scores, and hands the
softmax's weights to the second. A tile is one KV block. A latent is read once, as keys and as
values; other keys and values take turns in the two stages. A second kernel combines split-KV.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from despina.kernels.cuda import pipeline
from despina.kernels.cuda.attention import splits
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
    MASK_VALUE,
    Shape,
    decode_items,
    load_item,
    prefill_items,
)
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.pipeline import Pipeline, blocked_layout, mma_layout
from despina.kernels.interface import AttentionParams, Batch

_HALF = tl.constexpr(256)
# Half of a result, so that a store fills sectors of 32 bytes. Shuffles make it from the
# accumulator's layout. A wider one would go through shared memory, of which none is left.
_STORED = tl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64], [0, 128]],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[BM.value, _HALF.value],
    )
)


class Work(NamedTuple):
    items: tl.tensor  # The decodes' and then the prefills'. Their tasks go in the other order.
    positions: tl.tensor
    num_decodes: tl.tensor
    prefill_tasks: tl.tensor
    tasks: tl.tensor


class Task(NamedTuple):
    item: tl.tensor
    head: tl.tensor
    first_q_row: tl.tensor
    row: tl.tensor  # These four are the item's.
    slot: tl.tensor
    position: tl.tensor
    tokens: tl.tensor
    kv_len: tl.tensor
    first: tl.tensor  # Block.
    end: tl.tensor
    is_split: tl.tensor


class Shared(NamedTuple):
    tiles: Pipeline
    rotated: gl.shared_memory_descriptor  # For each stage of `tiles`, a latent's first values.
    weights: Pipeline
    factors: gl.shared_memory_descriptor  # For the accumulator's rows. They go with `weights`.


def takes(params: AttentionParams) -> bool:
    widths = (BOX.value + 2 * _HALF.value, 2 * _HALF.value), (2 * _HALF.value, 0)
    is_plain = not (params.window or params.cap or params.gated)
    return is_plain and (params.head_dim, params.latent_dim) in widths


def attend(
    launch: Launcher,
    queries: Tensor,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    out: Tensor,
) -> None:
    partials, shape = splits.partials(launch, params, batch), Shape.of(params, cache, launch.policy)
    launch(
        _wide_attention_hopper,
        (launch.card.num_sms,),
        *(queries, cache_descriptor(cache, params.head_dim), out, partials),
        *(batch.work, batch.positions, batch.block_tables, batch.block_tables.stride(0), shape),
        num_warps=4,
    )
    splits.combine_heads(launch, partials, queries, None, out, batch, shape)


@gluon.jit
def _wide_attention_hopper(
    queries: tl.tensor,
    cache: tma.tensor_descriptor,
    out: tl.tensor,
    partials: tl.tensor,
    plan: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    shape: Shape,
    PDL: tl.constexpr,
) -> None:
    shared = Shared(
        pipeline.create(
            gl.allocate_shared_memory(cache.dtype, [2, BLOCK, 2 * _HALF], cache.layout)
        ),
        gl.allocate_shared_memory(cache.dtype, [2, BLOCK, BOX], cache.layout),
        pipeline.create(gl.allocate_shared_memory(cache.dtype, [1, BM, BLOCK], cache.layout), 1),
        gl.allocate_shared_memory(gl.float32, [BM], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    items, num_decodes = decode_items(plan)
    prefill_tasks = prefill_items(plan)[1] * (2 * shape.NUM_KV)
    decode_tasks = num_decodes * ((shape.GROUP + BM - 1) // BM * shape.NUM_KV)
    work = Work(items, positions, num_decodes, prefill_tasks, prefill_tasks + decode_tasks)
    gl.warp_specialize(
        [
            (_first_consumer, (queries, out, partials, shared, work, shape, PDL)),
            (_second_consumer, (out, partials, shared, work, shape)),
            (_producer, (cache, block_tables, table_stride, shared, work, shape, PDL)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _load_task(work: Work, wave: tl.tensor, shape: Shape) -> Task:
    task = task_of(wave)
    is_prefill = task < work.prefill_tasks
    task = gl.where(is_prefill, task, task - work.prefill_tasks)
    head, part = task % shape.NUM_KV, task // shape.NUM_KV
    has_halves = (is_prefill | (shape.GROUP > BM)).to(gl.int32)
    item = (part >> has_halves) + gl.where(is_prefill, work.num_decodes, 0)
    first_q_row = (part & has_halves) * BM
    row, slot, _, tokens, fifth, num_splits = load_item(work.items, item)
    position = gl.load(work.positions + row)
    kv_len, split = gl.where(is_prefill, fifth, position + 1), gl.where(is_prefill, 0, fifth)
    tokens = gl.minimum(tokens, gl.cdiv(first_q_row + BM, shape.GROUP))
    # A half with no rows still takes one tile, so that no loop is empty.
    blocks = gl.where(first_q_row < tokens * shape.GROUP, gl.cdiv(position + tokens, BLOCK), 1)
    first, end = blocks * split // num_splits, blocks * (split + 1) // num_splits
    return Task(
        item, head, first_q_row, row, slot, position, tokens, kv_len, first, end, num_splits > 1
    )


@gluon.jit
def _producer(
    cache: tma.tensor_descriptor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    shared: Shared,
    work: Work,
    shape: Shape,
    PDL: tl.constexpr,
) -> None:
    BOXES: tl.constexpr = shape.DIM // BOX
    BYTES: tl.constexpr = (BOXES + shape.ROTATED // BOX) * cache.block_type.nbytes
    it = 0
    for wave in range(num_waves(work.tasks)):
        task = _load_task(work, wave, shape)
        if shape.ROTATED == 0:  # A latent was stored before the previous kernel.
            pdl_sync(PDL)
        for index in range(task.end - 1, task.first - 1, -1):
            block = gl.load(block_tables + task.slot * table_stride + index)
            for part in gl.static_range(1 if shape.ROTATED > 0 else 2):
                row = first_row(block, part * shape.NUM_KV + task.head, shape)
                stage, full = pipeline.producer_acquire(shared.tiles, it, BYTES)
                boxes = pipeline.reinterpret(stage, cache.dtype, [BOXES, BLOCK, BOX], cache.layout)
                if shape.ROTATED > 0:
                    pipeline.tma_load(cache, (row, 0), full, shared.rotated.index(it & 1))
                for box in gl.static_range(BOXES):
                    pipeline.tma_load(
                        cache, (row, shape.ROTATED + box * BOX), full, boxes.index(box)
                    )
                it += 1


@gluon.jit
def _half(shared: Shared, it: tl.tensor, HALF: tl.constexpr) -> gl.shared_memory_descriptor:
    """Wait for a tile, and return half of its columns."""
    tile = pipeline.consumer_wait(shared.tiles, it)
    return pipeline.reinterpret(tile, tile.dtype, [2, BLOCK, _HALF], tile.layout).index(HALF)


@gluon.jit
def _clear_last(task: Task, shared: Shared, it: tl.tensor, HALF: tl.constexpr) -> None:
    if task.kv_len < task.end * BLOCK:
        clear_past(_half(shared, it, HALF), task.kv_len - (task.end - 1) * BLOCK)
    hopper.fence_async_shared()


@gluon.jit
def _first_consumer(
    queries: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    shared: Shared,
    work: Work,
    shape: Shape,
    PDL: tl.constexpr,
) -> None:
    TO_VALUES: tl.constexpr = 0 if shape.ROTATED > 0 else 1  # Iterations, from a tile's keys.
    SCORES: tl.constexpr = mma_layout(BLOCK)
    ROWS: tl.constexpr = gl.SliceLayout(1, SCORES)
    DTYPE: tl.constexpr = shared.rotated.dtype
    q = gl.allocate_shared_memory(DTYPE, [2, BM, _HALF], shared.rotated.layout)
    q_rotated = gl.allocate_shared_memory(DTYPE, [BM, BOX], shared.rotated.layout)
    it, handed = 0, 0
    for wave in range(num_waves(work.tasks)):
        task = _load_task(work, wave, shape)
        pdl_sync(PDL)
        low = _load_queries(queries + shape.ROTATED, task, _HALF, shape)
        high = _load_queries(queries + shape.ROTATED + _HALF, task, _HALF, shape)
        if shape.ROTATED > 0:
            q_rotated.store(_load_queries(queries, task, BOX, shape))
        q.index(0).store(low)
        q.index(1).store(high)
        _clear_last(task, shared, it + TO_VALUES, 0)
        q_rows = task.first_q_row + gl.arange(0, BM, ROWS)
        positions = task.position + gl.minimum(q_rows // shape.GROUP, task.tokens - 1)
        acc = gl.zeros((BM, _HALF), gl.float32, mma_layout(_HALF))
        row_max = gl.full((BM,), MASK_VALUE, gl.float32, ROWS)
        row_sum = gl.zeros((BM,), gl.float32, ROWS)
        for index in range(task.end - 1, task.first - 1, -1):
            k_low = _half(shared, it, 0).permute((1, 0))
            k_high = _half(shared, it, 1).permute((1, 0))
            scores = gl.zeros((BM, BLOCK), gl.float32, SCORES)
            scores = hopper.warpgroup_mma(q.index(0), k_low, scores, use_acc=False, is_async=True)
            scores = hopper.warpgroup_mma(q.index(1), k_high, scores, is_async=True)
            if shape.ROTATED > 0:
                k_rotated = shared.rotated.index(it & 1).permute((1, 0))
                scores = hopper.warpgroup_mma(q_rotated, k_rotated, scores, is_async=True)
            scores = hopper.warpgroup_mma_wait(0, (scores,))
            for _each in gl.static_range(2 * TO_VALUES):  # For the second consumer too.
                pipeline.consumer_release(shared.tiles, it)
            it += TO_VALUES
            p, new_max = softmax(scores, row_max, positions - index * BLOCK, shape)
            alpha = gl.exp2(row_max - new_max)
            _hand_over(shared, handed, p.to(DTYPE), alpha)
            a, acc = operand_a(p, DTYPE, _HALF), scaled_rows(acc, alpha)
            acc = hopper.warpgroup_mma(a, _half(shared, it, 0), acc, is_async=True)
            row_max, row_sum = new_max, row_sum * alpha + gl.sum(p, 1)
            acc = hopper.warpgroup_mma_wait(0, (acc,))
            pipeline.consumer_release(shared.tiles, it)
            it, handed = it + 1, handed + 1
        factors = gl.where(task.is_split, 1.0, 1 / row_sum)
        _hand_over(shared, handed, None, factors)
        handed += 1
        saved = splits.place(partials, task.item, task.head * shape.GROUP + q_rows, shape)
        splits.save_sums(saved, row_max, row_sum, task.is_split & (q_rows < shape.GROUP), shape)
        _store(scaled_rows(acc, factors), out, partials, task, shape)
    if gl.program_id(0) == 0:  # The others leave their SMs at once, if they have no task.
        pdl_sync(PDL)


@gluon.jit
def _second_consumer(
    out: tl.tensor, partials: tl.tensor, shared: Shared, work: Work, shape: Shape
) -> None:
    TO_VALUES: tl.constexpr = 0 if shape.ROTATED > 0 else 1
    ROWS: tl.constexpr = gl.SliceLayout(1, mma_layout(_HALF))
    it, handed = TO_VALUES * gl.to_tensor(1), 0
    for wave in range(num_waves(work.tasks)):
        task = _load_task(work, wave, shape)
        _clear_last(task, shared, it, 1)
        acc = gl.zeros((BM, _HALF), gl.float32, mma_layout(_HALF))
        for _each in range(task.end - task.first):
            p = pipeline.consumer_wait(shared.weights, handed)
            acc = scaled_rows(acc, shared.factors.load(ROWS))
            acc = hopper.warpgroup_mma(p, _half(shared, it, 1), acc, is_async=True)
            acc = hopper.warpgroup_mma_wait(0, (acc,))
            pipeline.barrier()
            pipeline.consumer_release(shared.weights, handed)
            pipeline.consumer_release(shared.tiles, it)
            it, handed = it + 1 + TO_VALUES, handed + 1
        pipeline.consumer_wait(shared.weights, handed)
        acc = scaled_rows(acc, shared.factors.load(ROWS))
        pipeline.barrier()
        pipeline.consumer_release(shared.weights, handed)
        handed += 1
        _store(acc, out + _HALF, partials + _HALF, task, shape)


@gluon.jit
def _hand_over(
    shared: Shared, handed: tl.tensor, p: "tl.tensor | None", factors: tl.tensor
) -> None:
    stage, full = pipeline.producer_wait(shared.weights, handed)
    shared.factors.store(factors)
    if p is not None:
        stage.store(p)
    pipeline.producer_commit(full)


@gluon.jit
def _load_queries(queries: tl.tensor, task: Task, WIDTH: tl.constexpr, shape: Shape) -> tl.tensor:
    q_row, d, is_real = _indices(task, WIDTH, blocked_layout(WIDTH), shape)
    offsets = query_heads(q_row, shape) * shape.QUERY_DIM + d
    return gl.load(queries + _first_head(task, shape) * shape.QUERY_DIM + offsets, is_real, 0.0)


@gluon.jit
def _indices(task: Task, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, shape: Shape) -> tl.tuple:
    """A task's query rows, some columns, and which of the rows there are."""
    q_row = task.first_q_row + gl.arange(0, BM, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return q_row, columns, q_row < task.tokens * shape.GROUP


@gluon.jit
def _store(acc: tl.tensor, out: tl.tensor, partials: tl.tensor, task: Task, shape: Shape) -> None:
    if task.is_split:
        q_row, d, is_real = _indices(task, _HALF, mma_layout(_HALF), shape)
        saved = splits.place(partials, task.item, task.head * shape.GROUP + q_row, shape)
        gl.store(saved + d, acc, is_real)
    else:
        result = gl.convert_layout(acc.to(out.dtype.element_ty), _STORED)
        rows, columns, mask = _indices(task, _HALF, _STORED, shape)
        offsets = query_heads(rows, shape) * shape.DIM + columns
        gl.store(out + _first_head(task, shape) * shape.DIM + offsets, result, mask)


@gluon.jit
def _first_head(task: Task, shape: Shape) -> tl.tensor:
    return (task.row.to(gl.int64) * shape.NUM_KV + task.head) * shape.GROUP
