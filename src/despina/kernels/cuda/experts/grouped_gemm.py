"""The grouped GEMM: for each pair, its row of x times its expert's weight.

The grid is the most tiles that any routing can need, so a graph replays it. A program finds its
expert and its pairs on the device, and those beyond the last tile have nothing to do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.epilogues import Epilogue, TileCoords, load_columns, scale_rows
from despina.kernels.cuda.experts.combine import Terms, row_coords, weighted_sum
from despina.kernels.cuda.experts.routing import ListedRoutes, Lists
from despina.kernels.cuda.launch import Launcher, arrives_last, pdl_sync
from despina.kernels.cuda.linear.main_loop import (
    Loop,
    main_loop,
    prefetch_weights,
    weight_arguments,
)
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.cuda.residual import RowScale
from despina.kernels.interface import Projection

_MAX_COUNTERS = 2**16


def grouped_matmul(
    launch: Launcher,
    x: Tensor,
    scale: RowScale | None,
    stack: Projection,
    count: int,
    routes: ListedRoutes,
    epilogue: Epilogue,
    tile: Tile,
    is_first: bool,
    finish: tuple[Terms, Epilogue] | None = None,
) -> None:
    """The first GEMM of the two has a row of x for each row, and the second one for each pair.

    With `finish`, the last program to store a part of a row also sums that part.
    """
    (rows, top_k), N, lists = routes.experts.shape, stack.out_features, routes.lists
    pairs = tiles_m = rows * top_k
    if lists:
        tiles_m = min(pairs, (pairs + count * (tile.block_m - 1)) // tile.block_m)
    weights, loop = weight_arguments(x, stack, tile)
    terms, (preload, apply, arguments) = finish or (None, (None, None, None))
    arrivals = launch.buffer("experts' counters", torch.int32, _MAX_COUNTERS)
    launch(
        _grouped_gemm,
        (tiles_m * triton.cdiv(N, tile.block_n),),
        *(x, *weights, stack.bias, scale, routes.experts, lists, pairs, N, x.shape[1]),
        *(len(stack.weight) // count, len(stack.weight), tile.prefetch),
        *(epilogue.apply, epilogue.arguments, terms, arrivals, preload, apply, arguments, loop),
        PAIRS_PER_ROW=top_k if is_first else 1,
        IS_FIRST=is_first,
        LATE_TRIGGER=tile.late_trigger,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit(do_not_specialize=["num_pairs", "prefetched"])
def _grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    weight_address: tl.tensor,
    stride: tl.tensor,
    groups: "tl.tensor | None",
    w_scales: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "RowScale | None",
    chosen: tl.tensor,
    lists: "Lists | None",
    num_pairs: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    expert_rows: tl.tensor,  # Of the stack, for each expert and in all.
    stack_rows: tl.tensor,
    prefetched: tl.tensor,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    terms: "Terms | None",
    arrivals: tl.tensor,
    PRELOAD_SUM: tl.constexpr,
    FINISH_SUM: tl.constexpr,
    sum_arguments: "tl.tuple | None",
    cfg: Loop,
    PAIRS_PER_ROW: tl.constexpr,
    IS_FIRST: tl.constexpr,  # If not, the routes are older than the previous kernel.
    LATE_TRIGGER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if IS_FIRST:
        _wait(LATE_TRIGGER, PDL)
    tiles_n = tl.cdiv(N, cfg.BN)
    if lists is None:
        pair, tile_n = tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n
        expert = tl.load(chosen + pair)
        pairs = tl.where(tl.arange(0, cfg.BM) == 0, pair, num_pairs)
    else:
        expert, tile_n, pairs = _locate(lists, tiles_n, num_pairs, cfg.BM)
    first_n, base = tile_n * cfg.BN, expert * expert_rows
    if not IS_FIRST:
        if expert >= 0:
            prefetch_weights(weight_address, stride, base + first_n, base + N, 0, prefetched, cfg)
        if terms is not None:
            row = pair // terms.TOP_K
            at = row_coords(row, first_n, num_pairs // terms.TOP_K, N, cfg.BN)
            preloaded = PRELOAD_SUM(at, sum_arguments)
        _wait(LATE_TRIGGER, PDL)

    if expert >= 0:
        m, M = pairs // PAIRS_PER_ROW, num_pairs // PAIRS_PER_ROW
        n = first_n + tl.arange(0, cfg.BN)
        squares = 0.0 if scale is None else tl.load(scale.squares + m, m < M, 1.0)
        result = main_loop(
            x, m.to(tl.int64), M, weight, stride, groups, base + first_n, stack_rows, K, 0, K, cfg
        )
        if LATE_TRIGGER:
            tl.extra.cuda.gdc_launch_dependents()
        stacked = TileCoords(pairs, base + n, first_n, num_pairs, N, n < N)
        result = scale_rows(result, squares, scale) * load_columns(w_scales, stacked, 1.0)
        result += load_columns(bias, stacked, 0.0)
        EPILOGUE(result, TileCoords(pairs, n, first_n, num_pairs, N, n < N), arguments, 0)
    if terms is not None:  # noqa: SIM102  Triton settles this condition when it compiles.
        if arrives_last(arrivals + row * tiles_n + tile_n, terms.TOP_K):
            FINISH_SUM(weighted_sum(terms, row, at), at, sum_arguments, preloaded)


@triton.jit
def _wait(LATE_TRIGGER: tl.constexpr, PDL: tl.constexpr) -> None:
    if LATE_TRIGGER:
        tl.extra.cuda.gdc_wait()
    else:
        pdl_sync(PDL)


@triton.jit
def _locate(lists: Lists, tiles_n: tl.tensor, num_pairs: tl.tensor, BM: tl.constexpr) -> tl.tuple:
    """This program's expert or -1, its tile of columns, and its pairs, padded with `num_pairs`.

    Tiles with the same weights are neighbours, so that they share them in L2.
    """
    e = tl.arange(0, triton.next_power_of_2(lists.COUNT))
    counts = tl.load(lists.counts + e, e < lists.COUNT, 0)
    tiles_m = tl.cdiv(counts, BM)
    is_before = tl.cumsum(tiles_m) <= tl.program_id(0) // tiles_n
    # One reduction counts both the experts before this one, and their tiles.
    before = tl.sum(tl.where(is_before, (tiles_m << 12) + 1, 0))
    expert, within = before & 4095, tl.program_id(0) - (before >> 12) * tiles_n
    count = tl.load(lists.counts + expert, expert < lists.COUNT, 0)
    height = tl.maximum(tl.cdiv(count, BM), 1)
    places = within % height * BM + tl.arange(0, BM)
    pairs = tl.load(lists.pairs + expert * lists.STRIDE + places, places < count, num_pairs)
    return tl.where(count > 0, expert, -1), within // height, pairs
