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
    tiles_n, short_loop = triton.cdiv(N, tile.block_n), loop._replace(BM=tl.constexpr(tile.short_m))
    terms, (preload, apply, arguments) = finish or (None, (None, None, None))
    launch(
        _grouped_gemm,
        (tiles_m * tiles_n,),
        *(x, *weights, stack.bias, scale, routes.experts, lists, pairs, N, x.shape[1]),
        *(len(stack.weight) // count, len(stack.weight), tile.prefetch),
        *(epilogue.apply, epilogue.arguments, terms),
        launch.buffer("experts' counters", torch.int32, rows, tiles_n) if finish else None,
        *(preload, apply, arguments, loop, short_loop),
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
    terms: Terms,  # These five are None, unless it also sums.
    arrivals: "tl.tensor | None",
    PRELOAD_SUM: tl.constexpr,
    FINISH_SUM: tl.constexpr,
    sum_arguments: tl.tuple,
    cfg: Loop,
    short_cfg: Loop,  # For the end of a list, if its BM is not 0.
    PAIRS_PER_ROW: tl.constexpr,
    IS_FIRST: tl.constexpr,  # If not, the routes are older than the previous kernel.
    LATE_TRIGGER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if IS_FIRST:
        _wait(LATE_TRIGGER, PDL)
    tiles_n = tl.cdiv(N, cfg.BN)
    if lists is None:
        first, height, tile_n = tl.program_id(0) // tiles_n, 1, tl.program_id(0) % tiles_n
        expert = tl.load(chosen + first)
    else:
        expert, first, height, tile_n = _locate(lists, tiles_n, cfg.BM)
    pairs = _load_pairs(lists, first, height, num_pairs, cfg.BM)
    first_n, base = tile_n * cfg.BN, expert * expert_rows
    if not IS_FIRST:
        if expert >= 0:
            prefetch_weights(weight_address, stride, base + first_n, base + N, 0, prefetched, cfg)
        if arrivals is not None:
            row = first // terms.TOP_K
            at = row_coords(row, first_n, num_pairs // terms.TOP_K, N, cfg.BN)
            preloaded = PRELOAD_SUM(at, sum_arguments)
        _wait(LATE_TRIGGER, PDL)

    for is_short in tl.static_range(2 if short_cfg.BM > 0 else 1):
        if (expert >= 0) & ((height <= short_cfg.BM) == is_short):
            own = _load_pairs(lists, first, height, num_pairs, short_cfg.BM) if is_short else pairs
            m, M = own // PAIRS_PER_ROW, num_pairs // PAIRS_PER_ROW
            n = first_n + tl.arange(0, cfg.BN)
            squares = 0.0 if scale is None else tl.load(scale.squares + m, m < M, 1.0)
            result = main_loop(
                x,
                m.to(tl.int64),
                M,
                weight,
                stride,
                groups,
                base + first_n,
                stack_rows,
                K,
                0,
                K,
                short_cfg if is_short else cfg,
            )
            if LATE_TRIGGER:
                tl.extra.cuda.gdc_launch_dependents()
            stacked = TileCoords(own, base + n, first_n, num_pairs, N, n < N)
            result = scale_rows(result, squares, scale) * load_columns(w_scales, stacked, 1.0)
            result += load_columns(bias, stacked, 0.0)
            EPILOGUE(result, TileCoords(own, n, first_n, num_pairs, N, n < N), arguments, 0)
    if arrivals is not None:  # noqa: SIM102  Triton settles this condition when it compiles.
        if arrives_last(arrivals + row * tiles_n + tile_n, terms.TOP_K):
            FINISH_SUM(weighted_sum(terms, row, at), at, sum_arguments, preloaded)


@triton.jit
def _wait(LATE_TRIGGER: tl.constexpr, PDL: tl.constexpr) -> None:
    if LATE_TRIGGER:
        tl.extra.cuda.gdc_wait()
    else:
        pdl_sync(PDL)


@triton.jit
def _locate(lists: Lists, tiles_n: tl.tensor, BM: tl.constexpr) -> tl.tuple:
    """This program's expert or -1, where its pairs are listed, how many remain, and its columns.

    Tiles with the same weights are neighbours, so that they share them in L2.
    """
    e = tl.arange(0, triton.next_power_of_2(lists.COUNT))
    tiles_m = tl.cdiv(tl.load(lists.counts + e, e < lists.COUNT, 0), BM)
    is_before = tl.cumsum(tiles_m) <= tl.program_id(0) // tiles_n
    # One reduction counts both the experts before this one, and their tiles.
    before = tl.sum(tl.where(is_before, (tiles_m << 12) + 1, 0))
    expert, within = before & 4095, tl.program_id(0) - (before >> 12) * tiles_n
    count = tl.load(lists.counts + expert, expert < lists.COUNT, 0)
    own_tiles = tl.maximum(tl.cdiv(count, BM), 1)
    start = within % own_tiles * BM
    first = expert * lists.STRIDE + start
    return tl.where(count > 0, expert, -1), first, count - start, within // own_tiles


@triton.jit
def _load_pairs(
    lists: "Lists | None", first: tl.tensor, count: tl.tensor, padding: tl.tensor, BM: tl.constexpr
) -> tl.tensor:
    index = tl.arange(0, BM)
    if lists is None:
        pairs = tl.where(index == 0, first, padding)
    else:
        pairs = tl.load(lists.pairs + first + index, index < count, padding)
    return pairs
