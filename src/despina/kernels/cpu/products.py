"""Projections: packing a weight into panels, and multiplying by it with a fused last step."""

from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.tiles import FORMATS, PANEL, TILE_ROWS, accumulator
from despina.kernels.cpu.vectors import (
    LANES,
    Bytes,
    Floats,
    Pointer,
    claim,
    even_lanes,
    exp,
    is_null,
    load,
    load_first,
    odd_lanes,
    stack_floats,
    store_first,
)
from despina.kernels.interface import Projection

# A thread keeps the sums of BLOCK_ROWS rows by GROUP_PANELS panels, and passes over the depth in
# slices such that SLICE_FLOATS of x stay in its L2 cache.
BLOCK_ROWS = 96
GROUP_PANELS = 8
SLICE_FLOATS = 96 * 768
PREFETCH_BYTES = 4096
_MIN_PARALLEL_PRODUCTS = 1 << 15


class Finish(IntEnum):
    STORE = 0
    ADD = 1  # To what the output holds.
    SWIGLU = 2


def pack(weight: Tensor, bias: Tensor | None) -> Projection:
    """The packed weight is a [panel, 2, LANES, in] view of memory in the order [panel, in, ...]."""
    out_features, in_features = weight.shape
    stored = next(
        (each for each in FORMATS.values() if each.dtype == weight.dtype), FORMATS["fp32"]
    )
    padding = -out_features % PANEL
    num_panels = (out_features + padding) // PANEL
    packed = torch.empty_strided(
        (num_panels, 2, LANES, in_features),
        (in_features * PANEL, *((1, 2) if stored.interleaved else (LANES, 1)), PANEL),
        dtype=stored.dtype,
    )
    whole = out_features // PANEL
    packed[:whole] = weight[: whole * PANEL].unflatten(0, (whole, 2, LANES))
    if padding:
        packed[whole] = F.pad(weight[whole * PANEL :], (0, 0, 0, padding)).unflatten(0, (2, LANES))
    if bias is not None:
        bias = F.pad(bias.float(), (0, padding)).contiguous()
    return Projection(packed, bias, out_features, in_features)


def weight_rows(projection: Projection, numbers: Tensor) -> Tensor:
    """Rows of the weight that was packed, in fp32."""
    rows = projection.weight[numbers // PANEL, numbers // LANES % 2, numbers % LANES]
    return rows.float().contiguous()


def project(x: Tensor, projection: Projection, out: Tensor, finish: Finish) -> Tensor:
    """Write `finish(x @ weight.T + bias)` to `out`. Both are contiguous fp32."""
    rows, depth = x.shape
    assert depth == projection.in_features and x.is_contiguous()
    weight, bias, columns = projection.weight, projection.bias, projection.out_features
    _KERNELS[weight.dtype].launch(
        x.data_ptr(),
        weight.data_ptr(),
        None if bias is None else bias.data_ptr(),
        out.data_ptr(),
        rows,
        depth,
        columns,
        finish,
        torch.get_num_threads(),
        parallel=rows * depth * columns >= _MIN_PARALLEL_PRODUCTS,
    )
    return out


class Product(NamedTuple):
    x: Floats  # [rows, depth]
    weight: Bytes
    bias: Floats  # Or null.
    out: Floats
    rows: int
    depth: int
    columns: int
    finish: int
    shares: int  # A piece is a block of rows by one share of the panels.


def _product_kernel(format_name: str) -> Kernel:
    step_bytes = PANEL * FORMATS[format_name].dtype.itemsize
    accumulate = accumulator(FORMATS[format_name])

    def multiply(shared: Pointer[Product]) -> None:
        job = shared[0]
        sums = stack_floats(GROUP_PANELS * BLOCK_ROWS * PANEL)  # [panel, row, PANEL]
        num_panels = -(-job.columns // PANEL)
        num_blocks = -(-job.rows // BLOCK_ROWS)
        num_tiles = -(-job.rows // TILE_ROWS)
        while True:
            piece = claim(shared)
            if piece >= num_blocks * job.shares:
                return
            block, share = piece // job.shares, piece % job.shares
            first_row = num_tiles * block // num_blocks * TILE_ROWS
            rows = min(num_tiles * (block + 1) // num_blocks * TILE_ROWS, job.rows) - first_row
            slice_depth = -(-job.depth // -(-rows * job.depth // SLICE_FLOATS))
            end_panel = num_panels * (share + 1) // job.shares
            for group in range(num_panels * share // job.shares, end_panel, GROUP_PANELS):
                panels = min(GROUP_PANELS, end_panel - group)
                for start in range(0, job.depth, slice_depth):
                    for index in range(panels):
                        panel = job.weight + ((group + index) * job.depth + start) * step_bytes
                        # One tile is held up by memory, and reads just ahead of itself. Several
                        # have the time to fetch the whole of what comes next.
                        if rows <= TILE_ROWS:
                            ahead = PREFETCH_BYTES
                        elif index + 1 < panels:
                            ahead = job.depth * step_bytes
                        elif start + slice_depth < job.depth:
                            ahead = (slice_depth - index * job.depth) * step_bytes
                        else:
                            ahead = (job.depth - start) * step_bytes
                        accumulate(
                            sums + index * BLOCK_ROWS * PANEL,
                            PANEL,
                            job.x + (first_row * job.depth + start),
                            job.depth,
                            panel,
                            step_bytes,
                            rows,
                            min(slice_depth, job.depth - start),
                            start > 0,
                            panel + ahead,
                        )
                for row in range(rows):
                    for index in range(panels):
                        source = sums + (index * BLOCK_ROWS + row) * PANEL
                        _finish(job, source, first_row + row, (group + index) * PANEL)

    return Kernel(multiply)


@helper
def _finish(job: Product, sums: Floats, row: int, column: int) -> None:
    """Turn one row of one panel's sums into output."""
    low, high = load(sums), load(sums + LANES)
    if not is_null(job.bias):
        low, high = low + load(job.bias + column), high + load(job.bias + (column + LANES))
    at, count = row * job.columns + column, job.columns - column
    if job.finish == Finish.SWIGLU:
        gate, up = even_lanes(low, high), odd_lanes(low, high)
        store_first(job.out + at // 2, count // 2, gate / (1.0 + exp(0.0 - gate)) * up)
    else:
        out = job.out + at
        if job.finish == Finish.ADD:
            low, high = low + load_first(out, count), high + load_first(out + LANES, count - LANES)
        store_first(out, count, low)
        store_first(out + LANES, count - LANES, high)


_KERNELS = {stored.dtype: _product_kernel(name) for name, stored in FORMATS.items()}
