"""GEMM and GEMV over a weight packed in panels, with a fused epilogue."""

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
    GEMV_PANELS,
    PANEL,
    TILE_ROWS,
    gemv_microkernel,
    microkernel,
)
from despina.kernels.cpu.vectors import (
    LANES,
    Bytes,
    Floats,
    Ints,
    Pointer,
    Vector,
    claim,
    even_lanes,
    exp,
    fma,
    is_null,
    load,
    load_first,
    maximum,
    odd_lanes,
    stack_floats,
    store_first,
    where,
)
from despina.kernels.interface import SWIGLU, Activation, Projection

# A thread accumulates BLOCK_ROWS rows by PANELS_TOGETHER panels. K is blocked so that SLICE_FLOATS
# of x stay in its L2 cache.
BLOCK_ROWS = 96
PANELS_TOGETHER = 8
SLICE_FLOATS = 96 * 768
PREFETCH_BYTES = 4096
_MIN_PARALLEL_MACS = 1 << 15


class Epilogue(IntEnum):
    STORE = 0
    ADD = 1  # To what the output holds.
    GLU = 2
    GELU = 3


def project(
    x: Tensor,
    projection: Projection,
    out: Tensor,
    epilogue: Epilogue,
    activation: Activation = SWIGLU,
    grouped: tuple[Tensor, bool] | None = None,
) -> Tensor:
    """Write `epilogue(x @ weight.T + bias)` to `out`. Both are contiguous fp32.

    For a stack of experts, `grouped` is `GemmJob.blocks`, and whether each block is one row.
    """
    rows, K = x.shape
    blocks, is_gemv = grouped or (None, rows == 1)
    assert projection.in_features == K and x.is_contiguous()
    assert isinstance(projection, Panels)
    bias = _row_biases(x, projection) if projection.low_rank else projection.bias
    if projection.order is not None:
        original, x = x, scratch("reordered", rows, K)
        perform(partial(torch.index_select, original, 1, projection.order, out=x))
    weight = projection.weight
    w_scales = projection.w_scales
    columns = projection.out_features
    kernels = _GEMV_KERNELS if is_gemv else _GEMM_KERNELS
    kernels[projection.format].launch(
        x.data_ptr(),
        weight.data_ptr(),
        None if bias is None else bias.data_ptr(),
        bias.stride(0) if bias is not None and projection.low_rank else 0,
        None if w_scales is None else w_scales.data_ptr(),
        out.data_ptr(),
        None if blocks is None else blocks.data_ptr(),
        projection.group,
        rows,
        K,
        columns,
        epilogue,
        *activation,
        torch.get_num_threads(),
        parallel=rows * K * columns >= _MIN_PARALLEL_MACS,
    )
    return out


def _row_biases(x: Tensor, projection: Projection) -> Tensor:
    """The bias plus the LoRA term. A row with no adapter gets exactly the bias."""
    assert projection.low_rank
    columns = projection.out_features
    biases = x.new_zeros(len(x), columns + -columns % PANEL)
    projection.low_rank.add(x, biases[:, :columns])
    return biases if projection.bias is None else biases.add_(projection.bias)


class GemmJob(NamedTuple):
    x: Floats  # [rows, K]
    weight: Bytes
    bias: Floats  # Or null.
    bias_stride: int  # From one row's to the next's.
    w_scales: Floats  # Or null.
    out: Floats
    blocks: Ints  # Or null. For experts: a count, and then each block's first row, rows and expert.
    group: int
    rows: int
    K: int
    columns: int
    epilogue: int
    slope: float  # These five are the activation.
    cubic: float
    shift: float
    limit: float
    relu2: int
    shares: int  # A work item is a block of rows by one share of the panels.


def _gemm_kernel(format_name: str) -> Kernel:
    step_bytes, header_bytes = FORMATS[format_name].step_bytes, FORMATS[format_name].header_bytes
    accumulate = microkernel(FORMATS[format_name])

    def gemm(shared: Pointer[GemmJob]) -> None:
        job = shared[0]
        sums = stack_floats(PANELS_TOGETHER * BLOCK_ROWS * PANEL)  # [panel, row, PANEL]
        num_panels = -(-job.columns // PANEL)
        num_blocks = _count_blocks(job)
        group_bytes = header_bytes + job.group * step_bytes
        panel_bytes = -(-job.K // job.group) * group_bytes
        while True:
            item = claim(shared)
            if item >= num_blocks * job.shares:
                return
            first_row, rows, expert = _block(job, item // job.shares)
            share, weight = item % job.shares, job.weight + expert * num_panels * panel_bytes
            block_k = -(-job.K // -(-rows * job.K // SLICE_FLOATS))
            block_k += -block_k % job.group
            run = job.group if header_bytes else block_k
            end_panel = num_panels * (share + 1) // job.shares
            for first in range(num_panels * share // job.shares, end_panel, PANELS_TOGETHER):
                panels = min(PANELS_TOGETHER, end_panel - first)
                for start in range(0, job.K, block_k):
                    end = min(start + block_k, job.K)
                    for index in range(panels):
                        # One tile is memory-bound, and prefetches just ahead of itself. Several
                        # have time to prefetch the whole next panel.
                        if rows <= TILE_ROWS:
                            ahead = PREFETCH_BYTES
                        elif index + 1 < panels:
                            ahead = panel_bytes
                        elif end < job.K:
                            ahead = block_k // job.group * group_bytes - index * panel_bytes
                        else:
                            ahead = panel_bytes - start // job.group * group_bytes
                        panel = weight + (first + index) * panel_bytes
                        for at in range(start, end, run):
                            codes = panel + at // job.group * group_bytes
                            accumulate(
                                sums + index * BLOCK_ROWS * PANEL,
                                PANEL,
                                job.x + (first_row * job.K + at),
                                job.K,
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
                        _epilogue(job, source, first_row + row, (first + index) * PANEL, expert)

    return Kernel(gemm)


def _gemv_kernel(format_name: str) -> Kernel:
    """For M = 1. A thread cuts its share into GEMV_PANELS runs, and reads them side by side."""
    step_bytes, header_bytes = FORMATS[format_name].step_bytes, FORMATS[format_name].header_bytes
    accumulate = gemv_microkernel(FORMATS[format_name])

    def gemv(shared: Pointer[GemmJob]) -> None:
        job, sums = shared[0], stack_floats(GEMV_PANELS * PANEL)
        num_panels, group = -(-job.columns // PANEL), job.group if header_bytes else job.K
        group_bytes = header_bytes + group * step_bytes
        panel_bytes = -(-job.K // group) * group_bytes
        while True:
            item = claim(shared)
            if item >= _count_blocks(job) * job.shares:
                return
            row, _, expert = _block(job, item // job.shares)
            share, weight = item % job.shares, job.weight + expert * num_panels * panel_bytes
            begin, end = num_panels * share // job.shares, num_panels * (share + 1) // job.shares
            run = -((begin - end) // GEMV_PANELS)
            for first in range(begin, begin + run):
                count = -((first - end) // run)
                for at in range(0, job.K, group):
                    accumulate(
                        sums,
                        job.x + (row * job.K + at),
                        weight + (first * panel_bytes + at // group * group_bytes),
                        run * panel_bytes,
                        count,
                        min(group, job.K - at),
                        at > 0,
                        PREFETCH_BYTES // GEMV_PANELS,
                    )
                for index in range(count):
                    _epilogue(job, sums + index * PANEL, row, (first + index * run) * PANEL, expert)

    return Kernel(gemv)


@helper
def _count_blocks(job: GemmJob) -> int:
    return -(-job.rows // BLOCK_ROWS) if is_null(job.blocks) else job.blocks[0]


@helper
def _block(job: GemmJob, block: int) -> tuple[int, int, int]:
    """Its first row, its number of rows, and its expert."""
    if is_null(job.blocks):
        num_tiles, num_blocks = -(-job.rows // TILE_ROWS), _count_blocks(job)
        first = num_tiles * block // num_blocks * TILE_ROWS
        rows, expert = min(num_tiles * (block + 1) // num_blocks * TILE_ROWS, job.rows) - first, 0
    else:
        listed = job.blocks + (1 + 3 * block)
        first, rows, expert = listed[0], listed[1], listed[2]
    return first, rows, expert


@helper
def _epilogue(job: GemmJob, sums: Floats, row: int, column: int, expert: int) -> None:
    """Write the output for one row of one panel's accumulators."""
    low, high = load(sums), load(sums + LANES)
    channel = expert * -(-job.columns // PANEL) * PANEL + column
    if not is_null(job.w_scales):
        w_scales = job.w_scales + channel
        low, high = low * load(w_scales), high * load(w_scales + LANES)
    if not is_null(job.bias):
        bias = job.bias + (row * job.bias_stride + channel)
        low, high = low + load(bias), high + load(bias + LANES)
    at, count = row * job.columns + column, job.columns - column
    if job.epilogue == Epilogue.GLU and not job.relu2:
        gate, up = even_lanes(low, high), odd_lanes(low, high)
        if job.limit:
            gate = where(gate >= job.limit, job.limit, gate)
            up = maximum(where(up >= job.limit, job.limit, up), -job.limit)
        # In this order, a cubic term of 0 stays 0 where the gate's square would overflow.
        decay = exp(0.0 - gate * (gate * job.cubic * gate + job.slope))
        store_first(job.out + at // 2, count // 2, gate / (1.0 + decay) * (up + job.shift))
    else:
        out = job.out + at
        if job.relu2:
            low, high = maximum(0.0, low) * low, maximum(0.0, high) * high
        elif job.epilogue == Epilogue.GELU:
            low, high = _gelu(low), _gelu(high)
        elif job.epilogue == Epilogue.ADD:
            low, high = low + load_first(out, count), high + load_first(out + LANES, count - LANES)
        store_first(out, count, low)
        store_first(out + LANES, count - LANES, high)


@helper
def _gelu(x: Vector) -> Vector:
    """The normal distribution's tail is good to 1e-7 (Abramowitz and Stegun, 26.2.17)."""
    t = 1.0 / fma(maximum(x, 0.0 - x), 0.2316419, 1.0)
    series = fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937)
    series = fma(fma(series, t, -0.356563782), t, 0.319381530) * t
    tail = exp(x * x * -0.5) * 0.3989422804014327 * series
    return x * where(x >= 0.0, 1.0 - tail, tail)


_GEMM_KERNELS = {name: _gemm_kernel(name) for name in FORMATS}
_GEMV_KERNELS = {name: _gemv_kernel(name) for name in FORMATS}
