"""x @ weight.T with an epilogue: in one kernel, or by cuBLAS and then the epilogue alone."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from despina.kernels.cuda.epilogues import (
    Epilogue,
    Place,
    by_column,
    inside,
    load_squares,
    offsets,
    scaled,
)
from despina.kernels.cuda.launch import Launcher, arrives_last, bytes_each, follow, prefetch
from despina.kernels.cuda.linear.dequantise import widen
from despina.kernels.cuda.linear.packed import Packed, first_words, load_group
from despina.kernels.cuda.linear.tiles import MAX_PARTIAL_FLOATS, MAX_SPLIT_TILES, Tile, tile_corner
from despina.kernels.cuda.residual import Scale
from despina.kernels.interface import Projection
from despina.kernels.quantised import FP8

_ROW_TILES_TOGETHER = tl.constexpr(16)
_FINISHED_VALUES = 4096  # By each program of a lone epilogue.


def multiply(
    launch: Launcher,
    x: Tensor,
    scale: Scale | None,
    projection: Projection,
    epilogue: Epilogue,
    tile: Tile,
) -> None:
    """x is in fp8 only with fp8 weights, which then need no widening."""
    (rows, depth), columns, weight = x.shape, projection.out_features, projection.weight
    gains, groups, kind, group, slabs, panel = None, None, None, None, 1, 1
    if isinstance(projection, Packed):
        gains, groups = projection.gains, projection.groups
        if x.dtype == FP8:
            weight = weight.view(FP8)
        else:
            kind, group = projection.kind, projection.group
            slabs, panel = projection.slabs, projection.panel
    wide = tile.depth // slabs
    operands: list[Any] = [x, weight]
    if tile.tma:
        lines = weight.view(-1, wide) if panel > 1 else weight
        operands = [
            TensorDescriptor.from_tensor(x, [tile.rows, wide]),
            TensorDescriptor.from_tensor(lines, [tile.columns, wide]),
        ]
    partials = launch.buffer("partial products", torch.float32, MAX_PARTIAL_FLOATS)
    arrivals = launch.buffer("partial products' arrivals", torch.int32, MAX_SPLIT_TILES)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns)
    launch(
        _multiply,
        (tiles * tile.splits,),
        *(*operands, weight, weight.stride(0), groups, gains, projection.bias, scale),
        *(rows, columns, depth),
        *(partials, arrivals, tile.prefetch, *epilogue),
        KIND=kind,
        GROUP=group,
        SLABS=slabs,
        PANEL=panel,
        BM=tile.rows,
        BN=tile.columns,
        BK=tile.depth,
        SPLITS=tile.splits,
        EVEN=depth % tile.depth == 0,
        TMA=tile.tma,
        LATE=tile.late,
        PREFETCH=tile.prefetch > 0 and weight.stride(0) * weight.itemsize % 16 == 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def finish(
    launch: Launcher,
    product: Tensor,
    scale: Scale | None,
    bias: Tensor | None,
    epilogue: Epilogue,
    width: int = 1024,
    gains: Tensor | None = None,
) -> None:
    """Apply the epilogue to a product in memory, in tiles of `width` columns.

    With three dimensions, it is the sum over the first.
    """
    (*parts, rows, columns), padded = product.shape, triton.next_power_of_2(width)
    height = min(_FINISHED_VALUES // padded, 16)
    grid = triton.cdiv(columns, width), triton.cdiv(rows, height)
    arguments = product, gains, bias, scale, rows, columns, *epilogue
    launch(_finish, grid, *arguments, BM=height, BN=padded, WIDTH=width, PARTS=math.prod(parts))


@triton.jit(do_not_specialize=["rows", "prefetched"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    weight_address: tl.tensor,  # With TMA, `x` and `weight` are descriptors.
    stride: tl.tensor,
    groups: "tl.tensor | None",
    gains: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "Scale | None",
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    prefetched: tl.tensor,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    arguments: tl.tuple,
    KIND: tl.constexpr,  # Of the codes to widen, if any.
    GROUP: tl.constexpr,
    SLABS: tl.constexpr,
    PANEL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    EVEN: tl.constexpr,
    TMA: tl.constexpr,
    LATE: tl.constexpr,
    PREFETCH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    first_row, first = tile_corner(tile, rows, columns, BM, BN, _ROW_TILES_TOGETHER)
    m, n = first_row + tl.arange(0, BM), first + tl.arange(0, BN)
    at = Place(m, n, first, rows, columns, n < columns)
    WIDE: tl.constexpr = BK // SLABS
    share = tl.cdiv(depth, BK * SPLITS) * BK
    begin, end = split * share, tl.minimum(split * share + share, depth)

    weight_rows = first_words(tl.minimum(n, columns - 1).to(tl.int64), stride, PANEL, WIDE)
    if PREFETCH:
        threads: tl.constexpr = tl.extra.cuda.num_threads()
        lane = tl.arange(0, threads if threads > BN else BN)
        wanted = (lane < BN) & (first + lane < columns) & (first_row == 0)
        items = tl.minimum(tl.minimum(prefetched, share), stride * SLABS - begin) // SLABS
        starts = first_words((first + lane).to(tl.int64), stride, PANEL, items)
        starts += begin // SLABS * PANEL
        prefetch(weight_address + starts, tl.where(wanted, items * bytes_each(weight_address), 0))
    SMALL: tl.constexpr = BM * BN <= 2048
    if SMALL:
        fetched, biases = FETCH(at, arguments), by_column(bias, at, 0.0)
        factors = by_column(gains, at, 1.0)
    if LATE:
        tl.extra.cuda.gdc_wait()  # The first half of `follow`.
    else:
        follow(CHAINED)
    squares = load_squares(scale, at)

    # The tensor cores take at least 64 rows at full speed, so few rows go in as columns. So does
    # any number beside weights that are widened, which only that side can take from registers.
    TRANSPOSED: tl.constexpr = BM < 128 or KIND is not None
    total, k = tl.zeros((BN, BM) if TRANSPOSED else (BM, BN), tl.float32), tl.arange(0, WIDE)
    for start in range(begin, end, BK):
        step = start // BK
        if TMA and PANEL > 1:
            stored = weight.load(
                [(first // PANEL * (stride // WIDE) + step) * PANEL + first % PANEL, 0]
            )
        elif TMA:
            stored = weight.load([first, step * WIDE])
        else:
            along = step * (PANEL * WIDE) + k[None, :]
            is_stored = tl.full((1, WIDE), True, tl.int1)
            if KIND is None and not EVEN:
                is_stored = along < depth
            stored = tl.load(weight + weight_rows[:, None] + along, is_stored, 0.0,
                             eviction_policy="evict_first" if BM < 128 else "")  # fmt: skip
        for slab in tl.static_range(SLABS):
            at_depth = start + slab * WIDE
            if TMA:
                xs = x.load([first_row, at_depth])
            else:
                along = tl.multiple_of(at_depth, WIDE) + k[None, :]
                has_depth = tl.full((1, WIDE), True, tl.int1) if EVEN else along < depth
                xs = tl.load(x + m[:, None] * depth + along, (m < rows)[:, None] & has_depth, 0.0)
            if KIND is None:
                total = tl.dot(stored, xs.T, total) if TRANSPOSED else tl.dot(xs, stored.T, total)
            elif groups is None:
                total = tl.dot(widen(stored, None, None, KIND, slab, xs.dtype), xs.T, total)
            else:
                if slab * WIDE % GROUP == 0:
                    shifts, scales = load_group(groups, at_depth // GROUP, n, columns, xs.dtype)
                    sums = tl.zeros_like(total)
                if BM > 32:
                    total = tl.dot(widen(stored, shifts, scales, KIND, slab, xs.dtype), xs.T, total)
                else:  # A group has fewer sums to scale than weights.
                    sums = tl.dot(widen(stored, shifts, None, KIND, slab, xs.dtype), xs.T, sums)
                    if (slab + 1) * WIDE % GROUP == 0 or slab + 1 == SLABS:
                        total += sums * scales.to(tl.float32)
    if LATE:
        tl.extra.cuda.gdc_launch_dependents()
    product = total.T if TRANSPOSED else total

    complete = True
    if SPLITS > 1:
        # Whichever program ends last adds up the parts, always in the same order.
        parts = partials + tile * (SPLITS * BM * BN) + tl.arange(0, BM)[:, None] * BN
        parts += tl.arange(0, BN)[None, :]
        tl.store(parts + split * (BM * BN), product, (m < rows)[:, None])
        complete = arrives_last(arrivals + tile, SPLITS)
    if complete:
        if SPLITS > 1:
            product = tl.zeros((BM, BN), tl.float32)
            for part in tl.static_range(SPLITS):
                addresses = parts + part * (BM * BN)
                product += tl.load(addresses, (m < rows)[:, None], 0.0, cache_modifier=".cg")
        if not SMALL:
            fetched, biases = FETCH(at, arguments), by_column(bias, at, 0.0)
            factors = by_column(gains, at, 1.0)
        FINISH(scaled(product, squares, scale) * factors + biases, at, arguments, fetched)


@triton.jit(do_not_specialize=["rows"])
def _finish(
    product: tl.tensor,
    gains: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "Scale | None",
    rows: tl.tensor,
    columns: tl.tensor,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    arguments: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    first = tl.program_id(0) * WIDTH
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), first + tl.arange(0, BN)
    at = Place(m, n, first, rows, columns, (n < columns) & (n < first + WIDTH))
    x = tl.load(product + offsets(at), inside(at), 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        x += tl.load(product + part * rows * columns + offsets(at), inside(at), 0.0).to(tl.float32)
    fetched = FETCH(at, arguments)
    x = scaled(x, load_squares(scale, at), scale) * by_column(gains, at, 1.0)
    x += by_column(bias, at, 0.0)
    FINISH(x, at, arguments, fetched)
