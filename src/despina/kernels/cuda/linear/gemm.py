"""The Triton GEMM, x[M, K] @ weight[N, K].T with a fused epilogue; and the epilogue on its own."""

import math
from typing import Any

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
from despina.kernels.cuda.launch import Launcher, arrives_last, itemsize, pdl_sync, prefetch
from despina.kernels.cuda.linear.dequantise import dequantise
from despina.kernels.cuda.linear.packed import Packed, load_group, word_offsets
from despina.kernels.cuda.linear.tiles import MAX_PARTIAL_FLOATS, MAX_SPLIT_TILES, Tile, tile_origin
from despina.kernels.cuda.residual import RowScale
from despina.kernels.interface import Projection
from despina.kernels.quantised import FP8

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
    """x may be fp8 only with fp8 weights, which are then not dequantised."""
    (M, K), N, weight = x.shape, projection.out_features, projection.weight
    w_scales, groups, kind, group, slabs, panel = None, None, None, None, 1, 1
    if isinstance(projection, Packed):
        w_scales, groups = projection.w_scales, projection.groups
        if x.dtype == FP8:
            weight = weight.view(FP8)
        else:
            kind, group = projection.kind, projection.group
            slabs, panel = projection.slabs, projection.panel
    slab_k = tile.block_k // slabs
    operands: list[Any] = [x, weight]
    if tile.tma:
        flat = weight.view(-1, slab_k) if panel > 1 else weight
        operands = [
            TensorDescriptor.from_tensor(x, [tile.block_m, slab_k]),
            TensorDescriptor.from_tensor(flat, [tile.block_n, slab_k]),
        ]
    partials = launch.buffer("split-K partials", torch.float32, MAX_PARTIAL_FLOATS)
    arrivals = launch.buffer("split-K counters", torch.int32, MAX_SPLIT_TILES)
    tiles = triton.cdiv(M, tile.block_m) * triton.cdiv(N, tile.block_n)
    launch(
        _gemm,
        (tiles * tile.split_k,),
        *(*operands, weight, weight.stride(0), groups, w_scales, projection.bias, scale),
        *(M, N, K),
        *(partials, arrivals, tile.prefetch, *epilogue),
        KIND=kind,
        GROUP=group,
        SLABS=slabs,
        PANEL=panel,
        BM=tile.block_m,
        BN=tile.block_n,
        BK=tile.block_k,
        SPLIT_K=tile.split_k,
        EVEN_K=K % tile.block_k == 0,
        TMA=tile.tma,
        LATE_TRIGGER=tile.late_trigger,
        PREFETCH=tile.prefetch > 0 and weight.stride(0) * weight.itemsize % 16 == 0,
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
    KIND: tl.constexpr,  # The weights' quantisation, if they are dequantised.
    GROUP: tl.constexpr,
    SLABS: tl.constexpr,
    PANEL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLIT_K: tl.constexpr,
    EVEN_K: tl.constexpr,
    TMA: tl.constexpr,
    LATE_TRIGGER: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
    first_m, first_n = tile_origin(tile, M, N, BM, BN, _GROUP_M)
    m, n = first_m + tl.arange(0, BM), first_n + tl.arange(0, BN)
    at = TileCoords(m, n, first_n, M, N, n < N)
    SLAB_K: tl.constexpr = BK // SLABS
    split_size = tl.cdiv(K, BK * SPLIT_K) * BK
    begin, end = split * split_size, tl.minimum(split * split_size + split_size, K)

    weight_rows = word_offsets(tl.minimum(n, N - 1).to(tl.int64), stride, PANEL, SLAB_K)
    if PREFETCH:
        threads: tl.constexpr = tl.extra.cuda.num_threads()
        lane = tl.arange(0, threads if threads > BN else BN)
        mask = (lane < BN) & (first_n + lane < N) & (first_m == 0)
        items = tl.minimum(tl.minimum(prefetched, split_size), stride * SLABS - begin) // SLABS
        starts = word_offsets((first_n + lane).to(tl.int64), stride, PANEL, items)
        starts += begin // SLABS * PANEL
        prefetch(weight_address + starts, tl.where(mask, items * itemsize(weight_address), 0))
    SMALL: tl.constexpr = BM * BN <= 2048
    if SMALL:
        preloaded, biases = PRELOAD(at, arguments), load_columns(bias, at, 0.0)
        column_scales = load_columns(w_scales, at, 1.0)
    if LATE_TRIGGER:
        tl.extra.cuda.gdc_wait()  # `pdl_sync` without its trigger, which follows the main loop.
    else:
        pdl_sync(PDL)
    squares = load_squares(scale, at)

    # The tensor cores need 64 rows for full speed, so a small M swaps the operands. So do quantised
    # weights: they are dequantised in registers, and only operand A can come from there.
    TRANSPOSED: tl.constexpr = BM < 128 or KIND is not None
    acc, k = tl.zeros((BN, BM) if TRANSPOSED else (BM, BN), tl.float32), tl.arange(0, SLAB_K)
    for start in range(begin, end, BK):
        k_block = start // BK
        if TMA and PANEL > 1:
            w = weight.load(
                [(first_n // PANEL * (stride // SLAB_K) + k_block) * PANEL + first_n % PANEL, 0]
            )
        elif TMA:
            w = weight.load([first_n, k_block * SLAB_K])
        else:
            offs_k = k_block * (PANEL * SLAB_K) + k[None, :]
            mask_w = tl.full((1, SLAB_K), True, tl.int1)
            if KIND is None and not EVEN_K:
                mask_w = offs_k < K
            w = tl.load(weight + weight_rows[:, None] + offs_k, mask_w, 0.0,
                             eviction_policy="evict_first" if BM < 128 else "")  # fmt: skip
        for slab in tl.static_range(SLABS):
            slab_start = start + slab * SLAB_K
            if TMA:
                xs = x.load([first_m, slab_start])
            else:
                offs_k = tl.multiple_of(slab_start, SLAB_K) + k[None, :]
                mask_k = tl.full((1, SLAB_K), True, tl.int1) if EVEN_K else offs_k < K
                xs = tl.load(x + m[:, None] * K + offs_k, (m < M)[:, None] & mask_k, 0.0)
            if KIND is None:
                acc = tl.dot(w, xs.T, acc) if TRANSPOSED else tl.dot(xs, w.T, acc)
            elif groups is None:
                acc = tl.dot(dequantise(w, None, None, KIND, slab, xs.dtype), xs.T, acc)
            else:
                if slab * SLAB_K % GROUP == 0:
                    shifts, scales = load_group(groups, slab_start // GROUP, n, N, xs.dtype)
                    group_acc = tl.zeros_like(acc)
                if BM > 32:
                    acc = tl.dot(dequantise(w, shifts, scales, KIND, slab, xs.dtype), xs.T, acc)
                else:  # With a small BM, scaling a group's accumulator is cheaper than its weights.
                    group_acc = tl.dot(
                        dequantise(w, shifts, None, KIND, slab, xs.dtype), xs.T, group_acc
                    )
                    if (slab + 1) * SLAB_K % GROUP == 0 or slab + 1 == SLABS:
                        acc += group_acc * scales.to(tl.float32)
    if LATE_TRIGGER:
        tl.extra.cuda.gdc_launch_dependents()
    result = acc.T if TRANSPOSED else acc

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
