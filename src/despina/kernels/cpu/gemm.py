"""Multiplying by a weight in panels, with a fused last step."""

from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.panels import Panels
from despina.kernels.cpu.recording import perform, scratch
from despina.kernels.cpu.tiles import (
    FORMATS,
    PANEL,
    ROW_PANELS,
    TILE_ROWS,
    accumulator,
    row_accumulator,
)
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

# A thread keeps the sums of BLOCK_ROWS rows by PANELS_TOGETHER panels, and passes over the depth in
# slices such that SLICE_FLOATS of x stay in its L2 cache.
BLOCK_ROWS = 96
PANELS_TOGETHER = 8
SLICE_FLOATS = 96 * 768
PREFETCH_BYTES = 4096
_MIN_PARALLEL_PRODUCTS = 1 << 15


class Finish(IntEnum):
    STORE = 0
    ADD = 1  # To what the output holds.
    SWIGLU = 2


def project(x: Tensor, projection: Projection, out: Tensor, finish: Finish) -> Tensor:
    """Write `finish(x @ weight.T + bias)` to `out`. Both are contiguous fp32."""
    rows, depth = x.shape
    assert depth == projection.in_features and x.is_contiguous()
    assert isinstance(projection, Panels)
    bias = _row_biases(x, projection) if projection.low_rank else projection.bias
    if projection.order is not None:
        given, x = x, scratch("reordered", rows, depth)
        perform(partial(torch.index_select, given, 1, projection.order, out=x))
    weight, gains, columns = projection.weight, projection.gains, projection.out_features
    kernels = _ROW_KERNELS if rows == 1 else _KERNELS
    kernels[projection.format].launch(
        x.data_ptr(),
        weight.data_ptr(),
        None if bias is None else bias.data_ptr(),
        bias.stride(0) if bias is not None and projection.low_rank else 0,
        None if gains is None else gains.data_ptr(),
        out.data_ptr(),
        projection.group,
        rows,
        depth,
        columns,
        finish,
        torch.get_num_threads(),
        parallel=rows * depth * columns >= _MIN_PARALLEL_PRODUCTS,
    )
    return out


def _row_biases(x: Tensor, projection: Projection) -> Tensor:
    """What the adapters add. For a row without one it is exactly the bias, so no bit changes."""
    assert projection.low_rank
    columns = projection.out_features
    biases = x.new_zeros(len(x), columns + -columns % PANEL)
    projection.low_rank.add(x, biases[:, :columns])
    return biases if projection.bias is None else biases.add_(projection.bias)


class Product(NamedTuple):
    x: Floats  # [rows, depth]
    weight: Bytes
    bias: Floats  # Or null.
    bias_stride: int  # From one row's to the next's.
    gains: Floats  # Or null.
    out: Floats
    group: int
    rows: int
    depth: int
    columns: int
    finish: int
    shares: int  # A piece is a block of rows by one share of the panels.


def _product_kernel(format_name: str) -> Kernel:
    step_bytes, header_bytes = FORMATS[format_name].step_bytes, FORMATS[format_name].header_bytes
    accumulate = accumulator(FORMATS[format_name])

    def multiply(shared: Pointer[Product]) -> None:
        job = shared[0]
        sums = stack_floats(PANELS_TOGETHER * BLOCK_ROWS * PANEL)  # [panel, row, PANEL]
        num_panels = -(-job.columns // PANEL)
        num_blocks = -(-job.rows // BLOCK_ROWS)
        num_tiles = -(-job.rows // TILE_ROWS)
        group_bytes = header_bytes + job.group * step_bytes
        panel_bytes = -(-job.depth // job.group) * group_bytes
        while True:
            piece = claim(shared)
            if piece >= num_blocks * job.shares:
                return
            block, share = piece // job.shares, piece % job.shares
            first_row = num_tiles * block // num_blocks * TILE_ROWS
            rows = min(num_tiles * (block + 1) // num_blocks * TILE_ROWS, job.rows) - first_row
            slice_depth = -(-job.depth // -(-rows * job.depth // SLICE_FLOATS))
            slice_depth += -slice_depth % job.group
            run = job.group if header_bytes else slice_depth
            end_panel = num_panels * (share + 1) // job.shares
            for first in range(num_panels * share // job.shares, end_panel, PANELS_TOGETHER):
                panels = min(PANELS_TOGETHER, end_panel - first)
                for start in range(0, job.depth, slice_depth):
                    end = min(start + slice_depth, job.depth)
                    for index in range(panels):
                        # One tile is held up by memory, and reads just ahead of itself. Several
                        # have the time to fetch the whole of what comes next.
                        if rows <= TILE_ROWS:
                            ahead = PREFETCH_BYTES
                        elif index + 1 < panels:
                            ahead = panel_bytes
                        elif end < job.depth:
                            ahead = slice_depth // job.group * group_bytes - index * panel_bytes
                        else:
                            ahead = panel_bytes - start // job.group * group_bytes
                        panel = job.weight + (first + index) * panel_bytes
                        for at in range(start, end, run):
                            codes = panel + at // job.group * group_bytes
                            accumulate(
                                sums + index * BLOCK_ROWS * PANEL,
                                PANEL,
                                job.x + (first_row * job.depth + at),
                                job.depth,
                                codes,
                                step_bytes,
                                rows,
                                min(run, end - at),
                                at > 0,
                                codes + ahead,
                            )
                for row in range(rows):
                    for index in range(panels):
                        source = sums + (index * BLOCK_ROWS + row) * PANEL
                        _finish(job, source, first_row + row, (first + index) * PANEL)

    return Kernel(multiply)


def _row_kernel(format_name: str) -> Kernel:
    """For one row. A thread cuts its share into ROW_PANELS runs, and reads them side by side."""
    step_bytes, header_bytes = FORMATS[format_name].step_bytes, FORMATS[format_name].header_bytes
    accumulate = row_accumulator(FORMATS[format_name])

    def multiply_row(shared: Pointer[Product]) -> None:
        job, sums = shared[0], stack_floats(ROW_PANELS * PANEL)
        num_panels, group = -(-job.columns // PANEL), job.group if header_bytes else job.depth
        group_bytes = header_bytes + group * step_bytes
        panel_bytes = -(-job.depth // group) * group_bytes
        while True:
            share = claim(shared)
            if share >= job.shares:
                return
            begin, end = num_panels * share // job.shares, num_panels * (share + 1) // job.shares
            run = -((begin - end) // ROW_PANELS)
            for first in range(begin, begin + run):
                count = -((first - end) // run)
                for at in range(0, job.depth, group):
                    accumulate(
                        sums,
                        job.x + at,
                        job.weight + (first * panel_bytes + at // group * group_bytes),
                        run * panel_bytes,
                        count,
                        min(group, job.depth - at),
                        at > 0,
                        PREFETCH_BYTES // ROW_PANELS,
                    )
                for index in range(count):
                    _finish(job, sums + index * PANEL, 0, (first + index * run) * PANEL)

    return Kernel(multiply_row)


@helper
def _finish(job: Product, sums: Floats, row: int, column: int) -> None:
    """Turn one row of one panel's sums into output."""
    low, high = load(sums), load(sums + LANES)
    if not is_null(job.gains):
        low, high = low * load(job.gains + column), high * load(job.gains + (column + LANES))
    if not is_null(job.bias):
        bias = job.bias + (row * job.bias_stride + column)
        low, high = low + load(bias), high + load(bias + LANES)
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


_KERNELS = {name: _product_kernel(name) for name in FORMATS}
_ROW_KERNELS = {name: _row_kernel(name) for name in FORMATS}
