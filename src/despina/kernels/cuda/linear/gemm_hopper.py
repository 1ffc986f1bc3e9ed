"""The warp-specialised GEMM for large M on Hopper. A task is an output tile, or a K split of it.

Each consumer warpgroup has half of the tile's N. Weights are dequantised in registers, and only
WGMMA's operand A can come from there. So the weights are A, and the accumulator is transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from despina.kernels.cuda import pipeline
from despina.kernels.cuda.epilogues import (
    Epilogue,
    TileCoords,
    load_columns,
    load_squares,
    scale_rows,
)
from despina.kernels.cuda.launch import Launcher
from despina.kernels.cuda.linear.dequantise import dequantise
from despina.kernels.cuda.linear.packed import SLAB, Packed, split_group
from despina.kernels.cuda.linear.tiles import tile_origin
from despina.kernels.cuda.linear.tiles_hopper import HopperTile
from despina.kernels.cuda.pipeline import Pipeline, blocked_layout, mma_layout, tma_descriptor
from despina.kernels.cuda.residual import RowScale
from despina.kernels.interface import Projection

_SUBTILE_VALUES = tl.constexpr(2048)  # What a warpgroup's epilogue handles at once.
_RESERVED_SMEM = 2 * 4 * _SUBTILE_VALUES.value + 1024  # For the subtiles and the mbarriers.
_MAX_STAGES = 24
_GROUP_ROWS = tl.constexpr(2048)


class Config(NamedTuple):
    KIND: tl.constexpr  # The weights' quantisation, if any.
    GROUP: tl.constexpr
    GROUPS: tl.constexpr  # Quantisation groups in a K block; 0 with per-channel scales.
    SLABS: tl.constexpr
    PANEL: tl.constexpr
    SLAB_K: tl.constexpr  # BK / SLABS.
    BM: tl.constexpr
    HALF: tl.constexpr  # BN / 2, for one warpgroup.
    STAGES: tl.constexpr
    WEIGHT_STAGES: tl.constexpr


class Sizes(NamedTuple):
    M: tl.tensor
    N: tl.tensor
    k_blocks: tl.tensor
    split_k: tl.tensor


class Operands(NamedTuple):
    """Shared memory. A K block's weights and scales share the mbarriers of its first slab of x."""

    x: Pipeline  # A stage is one slab.
    weights: gl.shared_memory_descriptor  # By K block and warpgroup.
    groups: gl.shared_memory_descriptor  # By K block, warpgroup and group.


def matmul(
    launch: Launcher,
    x: Tensor,
    scale: RowScale | None,
    projection: Projection,
    epilogue: Epilogue,
    tile: HopperTile,
) -> None:
    """With split-K, the epilogue sees the partial results stacked as [split_k * M, N]."""
    (M, K), N, weight = x.shape, projection.out_features, projection.weight
    w_scales, groups, kind, group, slabs, panel, slab_k = None, None, None, 1, 1, 1, SLAB
    if isinstance(projection, Packed):
        w_scales, groups, kind = projection.w_scales, projection.groups, projection.kind
        group, slabs, panel = projection.group, projection.slabs, projection.panel
        slab_k = projection.block_k // slabs
    half, groups_each = tile.block_n // 2, 0 if groups is None else max(slabs * slab_k // group, 1)
    slab_bytes = 2 * tile.block_m * slab_k
    weight_bytes = tile.block_n * (2 * slab_k + 4 * groups_each)
    stages, room = _MAX_STAGES, launch.card.shared_bytes - _RESERVED_SMEM
    while stages * slab_bytes + (weight_stages := triton.cdiv(stages, slabs)) * weight_bytes > room:
        stages -= 1
    cfg = kind, group, groups_each, slabs, panel, slab_k, tile.block_m, half, stages, weight_stages
    launch(
        _gemm_hopper,
        (min(tile.num_tasks(M, N), launch.card.num_sms),),
        tma_descriptor(x, tile.block_m, slab_k),
        tma_descriptor(weight.view(-1, slab_k) if panel > 1 else weight, half, slab_k),
        None if groups is None else tma_descriptor(groups.view(-1), half),
        *(0 if groups is None else groups.stride(0), w_scales, projection.bias, scale),
        *(M, N, triton.cdiv(K, slabs * slab_k), tile.split_k),
        *(*epilogue, Config(*map(tl.constexpr, cfg))),
        num_warps=4,
    )


@gluon.jit(do_not_specialize=["group_stride", "M", "k_blocks", "split_k"])
def _gemm_hopper(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    groups: "tma.tensor_descriptor | None",
    group_stride: tl.tensor,
    w_scales: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "RowScale | None",
    M: tl.tensor,
    N: tl.tensor,
    k_blocks: tl.tensor,
    split_k: tl.tensor,
    PRELOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    cfg: Config,
    PDL: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 2 * cfg.WEIGHT_STAGES
    slabs = gl.allocate_shared_memory(x.dtype, [cfg.STAGES, cfg.BM, cfg.SLAB_K], x.layout)
    weights = gl.allocate_shared_memory(weight.dtype, [HALVES, cfg.HALF, cfg.SLAB_K], weight.layout)
    if groups is None:
        tables = weights  # Never read.
    else:
        TABLES: tl.constexpr = HALVES * cfg.GROUPS
        tables = gl.allocate_shared_memory(gl.int32, [TABLES, cfg.HALF], groups.layout)
    smem = Operands(pipeline.create(slabs), weights, tables)
    sizes = Sizes(M, N, k_blocks, split_k)
    tl.extra.cuda.gdc_wait()  # No PDL trigger: the next kernel would find no free shared memory.
    gl.warp_specialize(
        [
            (_consumer, (0, smem, sizes, w_scales, bias, scale, PRELOAD, EPILOGUE, arguments, cfg)),
            (_consumer, (1, smem, sizes, w_scales, bias, scale, PRELOAD, EPILOGUE, arguments, cfg)),
            (_producer, (x, weight, groups, group_stride, smem, sizes, cfg)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _count_tasks(sizes: Sizes, cfg: Config) -> tl.tensor:
    return gl.cdiv(sizes.M, cfg.BM) * gl.cdiv(sizes.N, 2 * cfg.HALF) * sizes.split_k


@gluon.jit
def _locate(task: tl.tensor, sizes: Sizes, cfg: Config) -> tl.tuple:
    """A task's first row and column, its split, and its range of K blocks."""
    GROUP_M: tl.constexpr = _GROUP_ROWS // cfg.BM
    tile, split = task // sizes.split_k, task % sizes.split_k
    first_m, first_n = tile_origin(tile, sizes.M, sizes.N, cfg.BM, 2 * cfg.HALF, GROUP_M)
    begin = sizes.k_blocks * split // sizes.split_k
    end = sizes.k_blocks * (split + 1) // sizes.split_k
    return first_m, first_n, split, begin, end


@gluon.jit
def _weights_index(it: tl.tensor, WARPGROUP: tl.constexpr, cfg: Config) -> tl.tensor:
    return (it.to(gl.uint32) // cfg.SLABS % cfg.WEIGHT_STAGES * 2 + WARPGROUP).to(gl.int32)


@gluon.jit
def _producer(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    groups: "tma.tensor_descriptor | None",
    group_stride: tl.tensor,
    smem: Operands,
    sizes: Sizes,
    cfg: Config,
) -> None:
    SLAB_BYTES: tl.constexpr = x.block_type.nbytes
    WEIGHT_BYTES: tl.constexpr = 2 * (weight.block_type.nbytes + 4 * cfg.HALF * cfg.GROUPS)
    it = 0
    for task in range(gl.program_id(0), _count_tasks(sizes, cfg), gl.num_programs(0)):
        first_m, first_n, _, begin, end = _locate(task, sizes, cfg)
        for k_block in range(begin, end):
            for slab in gl.static_range(cfg.SLABS):
                stage, full = pipeline.producer_acquire(
                    smem.x, it, SLAB_BYTES + WEIGHT_BYTES * (slab == 0)
                )
                for warpgroup in gl.static_range(2 * (slab == 0)):
                    index, n = _weights_index(it, warpgroup, cfg), first_n + warpgroup * cfg.HALF
                    if cfg.PANEL > 1:
                        at = (
                            (n // cfg.PANEL * sizes.k_blocks + k_block) * cfg.PANEL + n % cfg.PANEL,
                            0,
                        )
                    else:
                        at = n, k_block * cfg.SLAB_K
                    pipeline.tma_load(weight, at, full, smem.weights.index(index))
                    for each in gl.static_range(cfg.GROUPS):
                        group = k_block * (cfg.SLABS * cfg.SLAB_K) // cfg.GROUP + each
                        table = smem.groups.index(index * cfg.GROUPS + each)
                        pipeline.tma_load(groups, [group * group_stride + n], full, table)
                pipeline.tma_load(
                    x, (first_m, (k_block * cfg.SLABS + slab) * cfg.SLAB_K), full, stage
                )
                it += 1


@gluon.jit
def _consumer(
    WARPGROUP: tl.constexpr,
    smem: Operands,
    sizes: Sizes,
    w_scales: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "RowScale | None",
    PRELOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    cfg: Config,
) -> None:
    it = 0
    for task in range(gl.program_id(0), _count_tasks(sizes, cfg), gl.num_programs(0)):
        first_m, first_n, split, begin, end = _locate(task, sizes, cfg)
        acc = gl.zeros((cfg.HALF, cfg.BM), gl.float32, mma_layout(cfg.BM))
        for _ in range(begin, end):
            acc = _mma_k_block(acc, smem, it, _weights_index(it, WARPGROUP, cfg), cfg)
            it += cfg.SLABS
        above = split * sizes.M
        origin = above + first_m, first_n + WARPGROUP * cfg.HALF, above + sizes.M, sizes.N
        _epilogue(acc.permute(1, 0), origin, w_scales, bias, scale, PRELOAD, EPILOGUE, arguments)


@gluon.jit
def _mma_k_block(
    acc: tl.tensor, smem: Operands, it: tl.tensor, index: tl.tensor, cfg: Config
) -> tl.tensor:
    A_LAYOUT: tl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    x, w, groups = pipeline.consumer_wait(smem.x, it), smem.weights.index(index), ()
    if cfg.KIND is not None:
        w = w.load(A_LAYOUT)
    for each in gl.static_range(cfg.GROUPS):
        table = smem.groups.index(index * cfg.GROUPS + each)
        groups += (table.load(gl.SliceLayout(1, A_LAYOUT)),)  # type: ignore[assignment]
    for slab in gl.static_range(cfg.SLABS):
        if cfg.KIND is None:
            a = w
        elif cfg.GROUPS == 0:
            a = dequantise(w, None, None, cfg.KIND, slab, x.dtype)
        else:
            shifts, scales = split_group(groups[slab * cfg.SLAB_K // cfg.GROUP], x.dtype)
            a = dequantise(w, shifts, scales, cfg.KIND, slab, x.dtype)
        if slab > 0:
            x = pipeline.consumer_wait(smem.x, it + slab)
        # Wait at once: ptxas serialises in-flight WGMMAs that read A from registers.
        pending = hopper.warpgroup_mma(a, x.permute((1, 0)), acc, is_async=True)
        acc = hopper.warpgroup_mma_wait(0, (pending,))
        pipeline.consumer_release(smem.x, it + slab)
    return acc


@gluon.jit
def _epilogue(
    result: tl.tensor,
    origin: tl.tuple,
    w_scales: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "RowScale | None",
    PRELOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
) -> None:
    """Run the epilogue a few rows at a time, to save registers, preloading one subtile ahead."""
    WIDTH: tl.constexpr = result.shape[1]
    HEIGHT: tl.constexpr = min(_SUBTILE_VALUES // WIDTH, result.shape[0])
    first_m, first_n, M, N = origin
    m = first_m + gl.arange(0, HEIGHT, gl.SliceLayout(1, blocked_layout(WIDTH)))
    n = first_n + gl.arange(0, WIDTH, gl.SliceLayout(0, blocked_layout(WIDTH)))
    subtiles, ahead = _subtiles(result, HEIGHT), TileCoords(m, n, first_n, M, N, n < N)
    column_scales, biases = load_columns(w_scales, ahead, 1.0), load_columns(bias, ahead, 0.0)
    squares, preloaded = load_squares(scale, ahead), PRELOAD(ahead, arguments)
    for index in gl.static_range(len(subtiles)):
        x = gl.convert_layout(subtiles[index], blocked_layout(WIDTH))
        x, at, current = scale_rows(x, squares, scale) * column_scales + biases, ahead, preloaded
        if index + 1 < len(subtiles):
            ahead = TileCoords(at.m + HEIGHT, n, first_n, M, N, at.mask_n)
            squares, preloaded = load_squares(scale, ahead), PRELOAD(ahead, arguments)
        EPILOGUE(x, at, arguments, current)


@gluon.jit
def _subtiles(x: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """Split x into subtiles of `HEIGHT` rows. No value leaves its thread."""
    if x.shape[0] == HEIGHT:
        subtiles = (x,)
    else:
        top, bottom = x.reshape(2, x.shape[0] // 2, x.shape[1]).permute(1, 2, 0).split()
        subtiles = _subtiles(top, HEIGHT) + _subtiles(bottom, HEIGHT)
    return subtiles
