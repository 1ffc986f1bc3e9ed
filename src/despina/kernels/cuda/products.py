"""x @ weight.T with an epilogue: in one kernel, or by cuBLAS and then the epilogue alone."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from despina.kernels.cuda.epilogues import Epilogue, Place, inside, offsets
from despina.kernels.cuda.launch import Launcher, arrives_last, follow, prefetch
from despina.kernels.cuda.stream import Scale, row_factors
from despina.kernels.cuda.tiles import MAX_PARTIAL_FLOATS, MAX_SPLIT_TILES, Tile
from despina.kernels.interface import Projection

_ROW_TILES_TOGETHER = tl.constexpr(16)  # They run at about the same time, and share their weights.
_FINISHED_VALUES = 4096  # By each program of a lone epilogue.


def multiply(
    launch: Launcher,
    x: Tensor,
    scale: Scale | None,
    projection: Projection,
    epilogue: Epilogue,
    tile: Tile,
) -> None:
    (rows, depth), columns = x.shape, projection.out_features
    operands: list[Any] = [x, projection.weight]
    if tile.tma:
        operands = [
            TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(projection.weight, [tile.columns, tile.depth]),
        ]
    partials = launch.buffer("partial products", torch.float32, MAX_PARTIAL_FLOATS)
    arrivals = launch.buffer("partial products' arrivals", torch.int32, MAX_SPLIT_TILES)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(columns, tile.columns)
    launch(
        _multiply,
        (tiles * tile.splits,),
        *(*operands, projection.weight, projection.bias, scale, rows, columns, depth),
        *(partials, arrivals, tile.prefetch, *epilogue),
        BM=tile.rows,
        BN=tile.columns,
        BK=tile.depth,
        SPLITS=tile.splits,
        EVEN=depth % tile.depth == 0,
        TMA=tile.tma,
        LATE=tile.late,
        PREFETCH=tile.prefetch > 0 and depth % 8 == 0,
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
) -> None:
    """Apply the epilogue to a product in memory, in tiles of `width` columns."""
    (rows, columns), padded = product.shape, triton.next_power_of_2(width)
    height = min(_FINISHED_VALUES // padded, 16)
    grid = triton.cdiv(columns, width), triton.cdiv(rows, height)
    arguments = product, bias, scale, rows, columns, *epilogue
    launch(_finish, grid, *arguments, BM=height, BN=padded, WIDTH=width)


@triton.jit(do_not_specialize=["rows", "prefetched"])
def _multiply(
    x: tl.tensor,
    weight: tl.tensor,
    weight_address: tl.tensor,  # With TMA, `x` and `weight` are descriptors.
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
    band_tiles = _ROW_TILES_TOGETHER * tl.cdiv(columns, BN)
    band_start = tile // band_tiles * _ROW_TILES_TOGETHER
    band_height = tl.minimum(tl.cdiv(rows, BM) - band_start, _ROW_TILES_TOGETHER)
    first_row = (band_start + tile % band_tiles % band_height) * BM
    first = tile % band_tiles // band_height * BN
    m, n, k = first_row + tl.arange(0, BM), first + tl.arange(0, BN), tl.arange(0, BK)
    at = Place(m, n, first, rows, columns, n < columns)
    share = tl.cdiv(depth, BK * SPLITS) * BK
    begin, end = split * share, tl.minimum(split * share + share, depth)

    weight_rows = tl.minimum(n, columns - 1).to(tl.int64) * depth
    if PREFETCH:
        threads: tl.constexpr = tl.extra.cuda.num_threads()
        lane = tl.arange(0, threads if threads > BN else BN)
        wanted = (lane < BN) & (first + lane < columns) & (first_row == 0)
        starts = weight_address + (first + lane).to(tl.int64) * depth + begin
        prefetch(starts, tl.where(wanted, 2 * tl.minimum(prefetched, end - begin), 0))
    SMALL: tl.constexpr = BM * BN <= 2048
    if SMALL:
        fetched, biases = FETCH(at, arguments), _load_bias(bias, at)
    if LATE:
        tl.extra.cuda.gdc_wait()  # The first half of `follow`.
    else:
        follow(CHAINED)
    squares = _load_squares(scale, at)

    # The tensor cores take at least 64 rows at full speed, so few rows go in as columns.
    TRANSPOSED: tl.constexpr = BM < 128
    total = tl.zeros((BN, BM) if TRANSPOSED else (BM, BN), tl.float32)
    for start in range(begin, end, BK):
        if TMA:
            xs, ws = x.load([first_row, start]), weight.load([first, start])
        else:
            along = tl.multiple_of(start, BK) + k[None, :]
            has_depth = tl.full((1, BK), True, tl.int1) if EVEN else along < depth
            ws = tl.load(weight + weight_rows[:, None] + along, has_depth, 0.0,
                         eviction_policy="evict_first" if TRANSPOSED else "")  # fmt: skip
            xs = tl.load(x + m[:, None] * depth + along, (m < rows)[:, None] & has_depth, 0.0)
        total = tl.dot(ws, xs.T, total) if TRANSPOSED else tl.dot(xs, ws.T, total)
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
            fetched, biases = FETCH(at, arguments), _load_bias(bias, at)
        FINISH(_scaled(product, squares, scale) + biases, at, arguments, fetched)


@triton.jit(do_not_specialize=["rows"])
def _finish(
    product: tl.tensor,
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
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    first = tl.program_id(0) * WIDTH
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), first + tl.arange(0, BN)
    at = Place(m, n, first, rows, columns, (n < columns) & (n < first + WIDTH))
    x = tl.load(product + offsets(at), inside(at), 0.0).to(tl.float32)
    fetched = FETCH(at, arguments)
    x = _scaled(x, _load_squares(scale, at), scale) + _load_bias(bias, at)
    FINISH(x, at, arguments, fetched)


@triton.jit
def _load_bias(bias: "tl.tensor | None", at: Place) -> tl.tensor:
    return 0.0 if bias is None else tl.load(bias + at.n, at.has_column, 0.0)[None, :]


@triton.jit
def _load_squares(scale: "Scale | None", at: Place) -> tl.tensor:
    return 0.0 if scale is None else tl.load(scale.squares + at.m, at.m < at.rows, 1.0)


@triton.jit
def _scaled(product: tl.tensor, squares: tl.tensor, scale: "Scale | None") -> tl.tensor:
    return product if scale is None else product * row_factors(squares, scale)[:, None]
