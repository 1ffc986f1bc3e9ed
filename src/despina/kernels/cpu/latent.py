"""The kernels around latent attention: writing its cache, and each head's own projections."""

from typing import NamedTuple

from torch import Tensor

from despina.kernels.cpu.attention import BLOCK_SIZE
from despina.kernels.cpu.gemm import BLOCK_ROWS, PREFETCH_BYTES
from despina.kernels.cpu.launch import Kernel
from despina.kernels.cpu.panels import Panels
from despina.kernels.cpu.recording import scratch
from despina.kernels.cpu.rowwise import ITEM_ROWS, copy, norm_row, rotate
from despina.kernels.cpu.tiles import FORMATS, PANEL, microkernel
from despina.kernels.cpu.vectors import Bytes, Floats, Ints, Pointer, claim, is_null, stack_floats
from despina.kernels.interface import AttentionParams, Batch, Norm, Projection


def compress(
    projected: Tensor,
    norms: tuple[Norm | None, Norm],
    params: AttentionParams,
    rope: Tensor,
    cache: Tensor,
    batch: Batch,
) -> Tensor:
    rows, width = len(projected), projected.shape[1] - params.head_dim
    queries, (query_norm, latent_norm) = scratch("compressed queries", rows, width), norms
    _compress.launch(
        *(x.data_ptr() for x in (projected, queries, cache, rope, batch.slots, batch.positions)),
        *(batch.block_tables.data_ptr(), batch.block_tables.stride(0), cache.stride(0)),
        *(rows, width, params.head_dim - params.latent_dim, params.latent_dim),
        *((query_norm.weight.data_ptr(), query_norm.eps) if query_norm else (None, 0)),
        *(latent_norm.weight.data_ptr(), latent_norm.eps),
        parallel=rows > ITEM_ROWS,
    )
    return queries


class CompressJob(NamedTuple):
    projected: Floats  # [row, query + rotated + latent]
    queries: Floats
    cache: Floats
    rope: Floats
    slots: Ints
    positions: Ints
    block_tables: Ints
    table_stride: int
    block_stride: int
    rows: int
    query: int
    rotated: int
    latent: int
    query_norm: Floats  # Or null.
    query_eps: float
    latent_norm: Floats
    latent_eps: float


@Kernel
def _compress(shared: Pointer[CompressJob]) -> None:
    job = shared[0]
    dim = job.rotated + job.latent
    while True:
        first = claim(shared) * ITEM_ROWS
        if first >= job.rows:
            return
        for row in range(first, min(first + ITEM_ROWS, job.rows)):
            source, query = job.projected + row * (job.query + dim), job.queries + row * job.query
            if is_null(job.query_norm):
                copy(source, query, job.query)
            else:
                norm_row(source, job.query_norm, query, job.query, job.query_eps)
            position, source = job.positions[row], source + job.query
            block = job.block_tables[job.slots[row] * job.table_stride + position // BLOCK_SIZE]
            key = job.cache + (block * job.block_stride + position % BLOCK_SIZE * dim)
            rotate(source, job.rope + position * job.rotated, key, job.rotated)
            latent = source + job.rotated
            norm_row(latent, job.latent_norm, key + job.rotated, job.latent, job.latent_eps)


def project_heads(
    x: Tensor, heads: int, each: Projection, rope: Tensor | None, batch: Batch
) -> Tensor:
    assert isinstance(each, Panels) and each.out_features % (heads * PANEL) == 0
    rows, columns, depth = len(x), each.out_features // heads, each.in_features
    rotated = x.shape[1] // heads - depth
    out = scratch("absorbed" if rotated else "expanded", rows, heads * (rotated + columns))
    _PROJECT_HEADS[each.format].launch(
        *(x.data_ptr(), each.weight.data_ptr(), out.data_ptr(), batch.positions.data_ptr()),
        *(None if rope is None else rope.data_ptr(), rows, heads, rotated, depth, columns),
        parallel=True,
    )
    return out


class HeadsJob(NamedTuple):
    x: Floats  # [row, head, rotated + depth]
    weight: Bytes
    out: Floats  # [row, head, rotated + columns]
    positions: Ints
    rope: Floats  # Null if nothing is rotated.
    rows: int
    heads: int
    rotated: int
    depth: int
    columns: int


def _project_heads_kernel(format_name: str) -> Kernel:
    step_bytes, accumulate = FORMATS[format_name].step_bytes, microkernel(FORMATS[format_name])

    def project_heads(shared: Pointer[HeadsJob]) -> None:
        """A work item is a block of rows of one head."""
        job, sums = shared[0], stack_floats(BLOCK_ROWS * PANEL)
        in_dim, out_dim = job.rotated + job.depth, job.rotated + job.columns
        in_stride, out_stride = job.heads * in_dim, job.heads * out_dim
        while True:
            item = claim(shared)
            first, head = item // job.heads * BLOCK_ROWS, item % job.heads
            if first >= job.rows:
                return
            rows = min(BLOCK_ROWS, job.rows - first)
            x = job.x + (first * in_stride + head * in_dim)
            out = job.out + (first * out_stride + head * out_dim)
            for row in range(rows):
                turn = job.rope + job.positions[first + row] * job.rotated
                rotate(x + row * in_stride, turn, out + row * out_stride, job.rotated)
            for column in range(0, job.columns, PANEL):
                panel = job.weight + (head * job.columns + column) // PANEL * job.depth * step_bytes
                ahead, inputs = panel + PREFETCH_BYTES, x + job.rotated
                accumulate(
                    sums, PANEL, inputs, in_stride, panel, step_bytes, rows, job.depth, False, ahead
                )
                for row in range(rows):
                    copy(sums + row * PANEL, out + (row * out_stride + job.rotated + column), PANEL)

    return Kernel(project_heads)


_PROJECT_HEADS = {name: _project_heads_kernel(name) for name in ("bf16", "fp16", "fp32")}
