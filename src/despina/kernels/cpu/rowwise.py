"""The small operations between the GEMMs: RMSNorm, and RoPE with the write to the KV cache."""

import math
from typing import NamedTuple

from torch import Tensor

from despina.kernels.cpu.attention import BLOCK_SIZE
from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    claim,
    complex_product,
    fma,
    is_null,
    lane_sum,
    load_first,
    splat,
    stack_floats,
    store_first,
)
from despina.kernels.interface import AttentionParams, Batch, Norm

ITEM_ROWS = 32


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> Tensor:
    rows, width = x.shape
    _norm_rows.launch(
        x.data_ptr(),
        norm.weight.data_ptr(),
        out.data_ptr(),
        rows,
        width,
        norm.eps,
        parallel=rows > ITEM_ROWS,
    )
    return out


class NormJob(NamedTuple):
    x: Floats
    weight: Floats
    out: Floats
    rows: int
    width: int
    eps: float


@Kernel
def _norm_rows(shared: Pointer[NormJob]) -> None:
    job = shared[0]
    while True:
        item = claim(shared)
        if item * ITEM_ROWS >= job.rows:
            return
        first = item * ITEM_ROWS
        for row in range(first, min(first + ITEM_ROWS, job.rows)):
            at = row * job.width
            norm_row(job.x + at, job.weight, job.out + at, job.width, job.eps)


@helper
def _inverse_rms(x: Floats, width: int, eps: float) -> float:
    squares = splat(0.0)
    for at in range(0, width, LANES):
        values = load_first(x + at, width - at)
        squares = fma(values, values, squares)
    return 1 / math.sqrt(lane_sum(squares) / width + eps)


@helper
def norm_row(x: Floats, weight: Floats, out: Floats, width: int, eps: float) -> None:
    scale = _inverse_rms(x, width, eps)
    for at in range(0, width, LANES):
        left = width - at
        store_first(
            out + at, left, load_first(x + at, left) * scale * load_first(weight + at, left)
        )


def rope_and_cache(
    projected: Tensor,
    qk_norms: tuple[Norm, Norm] | None,
    params: AttentionParams,
    rope: Tensor,
    cache: Tensor,
    batch: Batch,
    queries: Tensor,
) -> Tensor:
    """Apply QK norm and RoPE to a QKV projection, and write it to `queries` and the KV cache."""
    rows = projected.shape[0]
    assert rope.is_contiguous()
    query_norm, key_norm = qk_norms or (None, None)
    _rope_and_cache.launch(
        projected.data_ptr(),
        queries.data_ptr(),
        cache.data_ptr(),
        cache.stride(0),
        rope.data_ptr(),
        batch.slots.data_ptr(),
        batch.positions.data_ptr(),
        (batch.positions if batch.rope_positions is None else batch.rope_positions).data_ptr(),
        batch.block_tables.data_ptr(),
        batch.block_tables.stride(0),
        rows,
        params.num_heads,
        params.num_kv_heads,
        params.head_dim,
        params.gated,
        params.value_norm and qk_norms is not None,
        projected.stride(0),
        projected.shape[1] > params.query_width,
        2 * rope.shape[1],
        *((query_norm.weight.data_ptr(), query_norm.eps) if query_norm else (None, 0)),
        *((key_norm.weight.data_ptr(), key_norm.eps) if key_norm else (None, 0)),
        parallel=rows > 2,
    )
    return queries


class RopeJob(NamedTuple):
    projected: Floats  # [row, queries then keys then values, dim]; overwritten.
    queries: Floats
    cache: Floats
    block_stride: int
    rope: Floats
    slots: Ints
    positions: Ints
    rope_positions: Ints
    block_tables: Ints
    table_stride: int
    rows: int
    num_query: int
    num_kv: int
    dim: int
    gated: int
    norms_values: int
    row_stride: int  # Of `projected`.
    has_keys: int
    rotated: int  # How many of a head's first values are.
    query_norm: Floats  # Or null, as is `key_norm`.
    query_eps: float
    key_norm: Floats
    key_eps: float


@Kernel
def _rope_and_cache(shared: Pointer[RopeJob]) -> None:
    """A work item is some rows of one KV head, and of the query heads that read it."""
    job = shared[0]
    dim, group, page = job.dim, job.num_query // job.num_kv, job.dim * BLOCK_SIZE
    key, query_size = stack_floats(dim), (1 + job.gated) * dim
    while True:
        item = claim(shared)
        if item // job.num_kv * ITEM_ROWS >= job.rows:
            return
        first, head = item // job.num_kv * ITEM_ROWS, item % job.num_kv
        for row in range(first, min(first + ITEM_ROWS, job.rows)):
            position = job.positions[row]
            cos_sin = job.rope + job.rope_positions[row] * job.rotated
            source = job.projected + row * job.row_stride
            for query in range(head * group, (head + 1) * group):
                given = source + query * query_size
                out = job.queries + (row * job.num_query + query) * query_size
                _rope(given, job.query_norm, job.query_eps, cos_sin, out, job)
                copy(given + dim, out + dim, job.gated * dim)
            if not job.has_keys:
                continue
            given = source + (job.num_query * query_size + head * dim)
            _rope(given, job.key_norm, job.key_eps, cos_sin, key, job)

            block = job.block_tables[job.slots[row] * job.table_stride + position // BLOCK_SIZE]
            keys = job.cache + (block * job.block_stride + head * page)
            token = position % BLOCK_SIZE
            for at in range(dim):
                keys[at * BLOCK_SIZE + token] = key[at]
            value, out = given + job.num_kv * dim, keys + (job.num_kv * page + token * dim)
            factor = _inverse_rms(value, dim, job.key_eps) if job.norms_values else 1.0
            for at in range(0, dim, LANES):
                store_first(out + at, dim - at, load_first(value + at, dim - at) * factor)


@helper
def copy(x: Floats, out: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        store_first(out + at, count - at, load_first(x + at, count - at))


@helper
def _rope(
    head: Floats, norm: Floats, eps: float, cos_sin: Floats, out: Floats, job: RopeJob
) -> None:
    if not is_null(norm):
        norm_row(head, norm, head, job.dim, eps)
    rotate(head, cos_sin, out, job.rotated)
    copy(head + job.rotated, out + job.rotated, job.dim - job.rotated)


@helper
def rotate(x: Floats, cos_sin: Floats, out: Floats, count: int) -> None:
    for at in range(0, count, LANES):
        left = count - at
        turned = complex_product(load_first(x + at, left), load_first(cos_sin + at, left))
        store_first(out + at, left, turned)
