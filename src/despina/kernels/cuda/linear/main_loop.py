"""A Triton GEMM's loop over K, for weights in any format. Dense and grouped GEMMs share it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from despina.kernels.cuda.launch import itemsize, prefetch
from despina.kernels.cuda.linear.dequantise import dequantise
from despina.kernels.cuda.linear.packed import Packed, load_group, word_offsets
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.interface import Projection
from despina.kernels.quantised import FP8


class Loop(NamedTuple):
    KIND: tl.constexpr  # The weights' quantisation, if they are dequantised.
    GROUP: tl.constexpr
    SLABS: tl.constexpr  # 1 unless they are.
    PANEL: tl.constexpr
    BM: tl.constexpr
    BN: tl.constexpr
    BK: tl.constexpr
    EVEN_K: tl.constexpr
    TMA: tl.constexpr  # For the weights.
    PREFETCH: tl.constexpr
    STAGES: tl.constexpr  # If given, loads that feed no dot are pipelined too.
    IS_BF16: tl.constexpr  # Whether the groups' scales are.
    MAY_SCALE_SUMS: tl.constexpr


def weight_arguments(x: Tensor, projection: Projection, tile: Tile) -> tuple[tuple[Any, ...], Loop]:
    """The weights to load from, their address and row stride, and their `groups` and `w_scales`.

    x may be fp8 only with fp8 weights, which are then not dequantised.
    """
    weight, is_bf16 = projection.weight, False
    w_scales, groups, kind, group, slabs, panel = None, None, None, None, 1, 1
    if isinstance(projection, Packed):
        w_scales, groups, group = projection.w_scales, projection.groups, projection.group
        is_bf16 = projection.dtype == torch.bfloat16
        if x.dtype == FP8:
            weight = weight.view(FP8)
        else:
            kind, slabs, panel = projection.kind, projection.slabs, projection.panel
    source: Any = weight
    if tile.tma:
        slab_k = tile.block_k // slabs
        flat = weight.view(-1, slab_k) if panel > 1 else weight
        source = TensorDescriptor.from_tensor(flat, [tile.block_n, slab_k])
    sizes = tile.block_m, tile.block_n, tile.block_k, x.shape[1] % tile.block_k == 0
    prefetches = tile.prefetch > 0 and weight.stride(0) * weight.itemsize % 16 == 0
    stages = tile.stages if x.dtype == FP8 and groups is not None else None
    loop = kind, group, slabs, panel, *sizes, tile.tma, prefetches, stages, is_bf16
    cfg = Loop(*map(tl.constexpr, (*loop, tile.may_scale_sums)))
    return (source, weight, weight.stride(0), groups, w_scales), cfg


@triton.jit
def prefetch_weights(
    address: tl.tensor,
    stride: tl.tensor,
    first_n: tl.tensor,
    N: tl.tensor,
    begin: tl.tensor,
    depth: tl.tensor,
    cfg: Loop,
) -> None:
    """Into L2: so much of K from `begin`, for the tile's outputs that are below N."""
    if cfg.PREFETCH:
        threads: tl.constexpr = tl.extra.cuda.num_threads()
        lane = tl.arange(0, threads if threads > cfg.BN else cfg.BN)
        mask = (lane < cfg.BN) & (first_n + lane < N)
        items = tl.minimum(depth, stride * cfg.SLABS - begin) // cfg.SLABS
        starts = word_offsets((first_n + lane).to(tl.int64), stride, cfg.PANEL, items)
        starts += begin // cfg.SLABS * cfg.PANEL
        prefetch(address + starts, tl.where(mask, items * itemsize(address), 0))


@triton.jit
def main_loop(
    x: tl.tensor,
    m: tl.tensor,  # The rows of x. Or the first of them, if x is a TMA descriptor.
    M: tl.tensor,
    weight: tl.tensor,
    stride: tl.tensor,
    groups: "tl.tensor | None",
    first_n: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    cfg: Loop,
) -> tl.tensor:
    """x[m, begin:end] @ weight[first_n:, begin:end].T, as fp32 [BM, BN]."""
    BM: tl.constexpr = cfg.BM
    BN: tl.constexpr = cfg.BN
    KIND: tl.constexpr = cfg.KIND
    PANEL: tl.constexpr = cfg.PANEL
    SLAB_K: tl.constexpr = cfg.BK // cfg.SLABS
    DTYPE: tl.constexpr = tl.bfloat16 if cfg.IS_BF16 else tl.float16
    # The tensor cores need 64 rows for full speed, so a small M swaps the operands. So do quantised
    # weights: they are dequantised in registers, and only operand A can come from there.
    TRANSPOSED: tl.constexpr = BM < 128 or cfg.SLABS > 1 or groups is not None
    n, k = first_n + tl.arange(0, BN), tl.arange(0, SLAB_K)
    weight_rows = word_offsets(tl.minimum(n, N - 1).to(tl.int64), stride, PANEL, SLAB_K)
    acc = tl.zeros((BN, BM) if TRANSPOSED else (BM, BN), tl.float32)
    for start in tl.range(begin, end, cfg.BK, num_stages=cfg.STAGES):
        k_block = start // cfg.BK
        if cfg.TMA and PANEL > 1:
            w = weight.load(
                [(first_n // PANEL * (stride // SLAB_K) + k_block) * PANEL + first_n % PANEL, 0]
            )
        elif cfg.TMA:
            w = weight.load([first_n, k_block * SLAB_K])
        else:
            offs_k = k_block * (PANEL * SLAB_K) + k[None, :]
            mask_w = tl.full((1, SLAB_K), True, tl.int1)
            if cfg.SLABS == 1 and not cfg.EVEN_K:
                mask_w = offs_k < K
            w = tl.load(weight + weight_rows[:, None] + offs_k, mask_w, 0.0,
                             eviction_policy="evict_first" if BM < 128 else "")  # fmt: skip
        for slab in tl.static_range(cfg.SLABS):
            slab_start = start + slab * SLAB_K
            if len(m.shape) == 0:
                xs = x.load([m, slab_start])
            else:
                offs_k = tl.multiple_of(slab_start, SLAB_K) + k[None, :]
                mask_k = tl.full((1, SLAB_K), True, tl.int1) if cfg.EVEN_K else offs_k < K
                xs = tl.load(x + m[:, None] * K + offs_k, (m < M)[:, None] & mask_k, 0.0)
            if groups is None and cfg.SLABS == 1:
                acc = tl.dot(w, xs.T, acc) if TRANSPOSED else tl.dot(xs, w.T, acc)
            elif groups is None:
                acc = tl.dot(dequantise(w, None, None, KIND, slab, xs.dtype), xs.T, acc)
            else:
                if slab * SLAB_K % cfg.GROUP == 0:
                    shifts, scales = load_group(groups, slab_start // cfg.GROUP, n, N, DTYPE)
                    group_acc = tl.zeros_like(acc)
                if cfg.SLABS == 1:  # Both are fp8.
                    acc += tl.dot(w, xs.T) * scales.to(tl.float32)
                elif (BM > 32 or KIND == "fp4") or not cfg.MAY_SCALE_SUMS:
                    acc = tl.dot(dequantise(w, shifts, scales, KIND, slab, xs.dtype), xs.T, acc)
                else:  # With a small BM, scaling a group's accumulator is cheaper than its weights.
                    group_acc = tl.dot(
                        dequantise(w, shifts, None, KIND, slab, xs.dtype), xs.T, group_acc
                    )
                    if (slab + 1) * SLAB_K % cfg.GROUP == 0 or slab + 1 == cfg.SLABS:
                        acc += group_acc * scales.to(tl.float32)
    return acc.T if TRANSPOSED else acc
