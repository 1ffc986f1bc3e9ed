"""The Triton GEMM, x[M, K] @ weight[N, K].T with a fused epilogue; and the epilogue on its own."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from despina.kernels.cuda.epilogues import (
    Epilogue,
    TileCoords,
    load_columns,
    load_squares,
    offsets,
    scale_rows,
    tile_mask,
)
from despina.kernels.cuda.launch import Launcher, arrives_last, pdl_sync
from despina.kernels.cuda.linear.main_loop import (
    Loop,
    main_loop,
    prefetch_weights,
    weight_arguments,
)
from despina.kernels.cuda.linear.tiles import MAX_PARTIAL_FLOATS, MAX_SPLIT_TILES, Tile, tile_origin
from despina.kernels.cuda.residual import RowScale
from despina.kernels.interface import Projection

_GROUP_M = tl.constexpr(16)
_EPILOGUE_VALUES = 4096  # For each program of the standalone epilogue.


def matmul(
    launch: Launcher,
    x: Tensor,
    scale: RowScale | None,
    projection: Projection,
    epilogue: Epilogue,
    tile: Tile,
) -> None:
    (M, K), N = x.shape, projection.out_features
    weights, loop = weight_arguments(x, projection, tile)
    slab_k = tile.block_k // loop.SLABS.value
    source = TensorDescriptor.from_tensor(x, [tile.block_m, slab_k]) if tile.tma else x
    partials = launch.buffer("split-K partials", torch.float32, MAX_PARTIAL_FLOATS)
    arrivals = launch.buffer("split-K counters", torch.int32, MAX_SPLIT_TILES)
    tiles = triton.cdiv(M, tile.block_m) * triton.cdiv(N, tile.block_n)
    launch(
        _gemm,
        (tiles * tile.split_k,),
        *(source, *weights, projection.bias, scale, M, N, K),
        *(partials, arrivals, tile.prefetch, *epilogue, loop),
        SPLIT_K=tile.split_k,
        LATE_TRIGGER=tile.late_trigger,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def apply_epilogue(
    launch: Launcher,
    result: Tensor,
    scale: RowScale | None,
    bias: Tensor | None,
    epilogue: Epilogue,
    width: int = 1024,
    w_scales: Tensor | None = None,
) -> None:
    """Apply the epilogue to a GEMM's result in memory, in tiles of `width` columns.

    A result of three dimensions holds split-K partials, and is summed over the first.
    """
    (*parts, M, N), padded = result.shape, triton.next_power_of_2(width)
    block_m = min(_EPILOGUE_VALUES // padded, 16)
    grid = triton.cdiv(N, width), triton.cdiv(M, block_m)
    arguments = result, w_scales, bias, scale, M, N, *epilogue
    launch(_epilogue, grid, *arguments, BM=block_m, BN=padded, WIDTH=width, PARTS=math.prod(parts))


@triton.jit(do_not_specialize=["M", "prefetched"])
def _gemm(
    x: tl.tensor,
    weight: tl.tensor,
    weight_address: tl.tensor,  # With TMA, `x` and `weight` are descriptors.
    stride: tl.tensor,
    groups: "tl.tensor | None",
    w_scales: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "RowScale | None",
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    prefetched: tl.tensor,
    PRELOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    cfg: Loop,
    SPLIT_K: tl.constexpr,
    LATE_TRIGGER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BM: tl.constexpr = cfg.BM
    BN: tl.constexpr = cfg.BN
    tile, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
    first_m, first_n = tile_origin(tile, M, N, BM, BN, _GROUP_M)
    m, n = first_m + tl.arange(0, BM), first_n + tl.arange(0, BN)
    at = TileCoords(m, n, first_n, M, N, n < N)
    split_size = tl.cdiv(K, cfg.BK * SPLIT_K) * cfg.BK
    begin, end = split * split_size, tl.minimum(split * split_size + split_size, K)

    depth = tl.where(first_m == 0, tl.minimum(prefetched, split_size), 0)
    prefetch_weights(weight_address, stride, first_n, N, begin, depth, cfg)
    SMALL: tl.constexpr = BM * BN <= 2048
    if SMALL:
        preloaded, biases = PRELOAD(at, arguments), load_columns(bias, at, 0.0)
        column_scales = load_columns(w_scales, at, 1.0)
    if LATE_TRIGGER:
        tl.extra.cuda.gdc_wait()  # `pdl_sync` without its trigger, which follows the main loop.
    else:
        pdl_sync(PDL)
    squares = load_squares(scale, at)

    rows = first_m if cfg.TMA else m
    result = main_loop(x, rows, M, weight, stride, groups, first_n, N, K, begin, end, cfg)
    if LATE_TRIGGER:
        tl.extra.cuda.gdc_launch_dependents()

    complete = True
    if SPLIT_K > 1:
        # Split-K: the last program to finish reduces the partials, always in the same order.
        parts = partials + tile * (SPLIT_K * BM * BN) + tl.arange(0, BM)[:, None] * BN
        parts += tl.arange(0, BN)[None, :]
        tl.store(parts + split * (BM * BN), result, (m < M)[:, None])
        complete = arrives_last(arrivals + tile, SPLIT_K)
    if complete:
        if SPLIT_K > 1:
            result = tl.zeros((BM, BN), tl.float32)
            for part in tl.static_range(SPLIT_K):
                addresses = parts + part * (BM * BN)
                result += tl.load(addresses, (m < M)[:, None], 0.0, cache_modifier=".cg")
        if not SMALL:
            preloaded, biases = PRELOAD(at, arguments), load_columns(bias, at, 0.0)
            column_scales = load_columns(w_scales, at, 1.0)
        EPILOGUE(
            scale_rows(result, squares, scale) * column_scales + biases, at, arguments, preloaded
        )


@triton.jit(do_not_specialize=["M"])
def _epilogue(
    result: tl.tensor,
    w_scales: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "RowScale | None",
    M: tl.tensor,
    N: tl.tensor,
    PRELOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    BM: tl.constexpr,
    BN: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    first_n = tl.program_id(0) * WIDTH
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), first_n + tl.arange(0, BN)
    at = TileCoords(m, n, first_n, M, N, (n < N) & (n < first_n + WIDTH))
    x = tl.load(result + offsets(at), tile_mask(at), 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        x += tl.load(result + part * M * N + offsets(at), tile_mask(at), 0.0).to(tl.float32)
    preloaded = PRELOAD(at, arguments)
    x = scale_rows(x, load_squares(scale, at), scale) * load_columns(w_scales, at, 1.0)
    x += load_columns(bias, at, 0.0)
    EPILOGUE(x, at, arguments, preloaded)
