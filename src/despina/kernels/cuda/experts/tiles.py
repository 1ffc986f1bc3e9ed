"""Tile heuristics for a mixture of experts. The rules come from benchmarks/tune_experts.py."""

from dataclasses import replace

import triton

from despina.kernels.cuda.launch import Card
from despina.kernels.cuda.linear.packed import Packed
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.interface import Projection, Router


def is_few(rows: int, router: Router) -> bool:
    """Whether so few rows share an expert that each pair is best a tile of its own."""
    return rows == 1 or (rows == 2 and 8 * router.top_k <= len(router.scales))


def projects_while_routing(rows: int, router: Router) -> bool:
    """That saves a launch, but each row reads the router's weights anew."""
    return rows * len(router.scales) <= 2048


def quantises_activations(card: Card, stack: Projection, per_expert: float) -> bool:
    return card.has_fp8 and isinstance(stack, Packed) and stack.takes_fp8 and per_expert > 8


def choose_tile(
    card: Card, stack: Projection, per_expert: float | None, is_first: bool, is_fp8: bool
) -> Tile:
    """`per_expert` is the mean number of rows for each expert, and None if `is_few`."""
    slabs = 1
    if per_expert is not None and is_fp8:
        block_m = min(_height(per_expert), 64)
        tile = Tile(block_m, 128, 128, stages=4 if block_m == 64 else 3, tma=True)
    elif isinstance(stack, Packed):
        tile, slabs = _for_packed(stack, per_expert, is_first), stack.slabs
    else:
        tile = _for_16_bits(card, per_expert, is_first)
    stage_bytes = tile.block_k * (tile.block_m + tile.block_n // slabs) * (1 if is_fp8 else 2)
    is_aligned = card.hopper and stack.in_features % 16 == 0
    return replace(
        tile,
        stages=max(min(tile.stages, (card.shared_bytes - 8192) // stage_bytes), 2),
        tma=tile.tma and is_aligned,
        prefetch=tile.prefetch * is_aligned,
    )


def _height(per_expert: float) -> int:
    """Most lists then fit in one tile."""
    return int(max(triton.next_power_of_2(int(1.5 * per_expert)), 16))


def _for_16_bits(card: Card, per_expert: float | None, is_first: bool) -> Tile:
    if per_expert is None:
        return Tile(8, 16, 256, warps=2) if is_first else Tile(16, 64, 128, tma=True, prefetch=256)
    if (block_m := _height(per_expert)) == 16:
        return Tile(16, 128, 128, stages=3, tma=True)
    if block_m == 32:
        return Tile(32, *((64, 128) if is_first else (128, 64)), stages=3, tma=True)
    if block_m == 64:
        return Tile(64, 128, 64, tma=True)
    if block_m == 128 or not card.has_wgmma:
        return Tile(128, 128, 64, stages=3, warps=8, tma=True, short_m=32)
    return Tile(128, 256, 64, warps=8, tma=True, short_m=32)


def _for_packed(stack: Packed, per_expert: float | None, is_first: bool) -> Tile:
    """With few rows dequantising is the work, and narrow programs spread it best."""
    block_k = stack.block_k
    if per_expert is None:
        if not is_first:
            return Tile(8, 16, block_k, stages=stack.slabs + 2, warps=1)
        return Tile(8, 16 * stack.slabs, block_k, stages=4 if stack.slabs == 4 else 6, warps=2)
    if per_expert <= 2:
        return Tile(8, 128, block_k)
    if (block_m := _height(per_expert)) == 16:
        return Tile(16, 128, block_k) if is_first else Tile(16, 64, block_k, stages=3)
    block_m = min(block_m, 256 if block_k <= 128 and per_expert > 128 else 128)
    short_m, warps = max(block_m // 4, 32) * (block_m > 32), 8 if block_m >= 128 else 4
    return Tile(block_m, 128, block_k, stages=3, warps=warps, tma=True, short_m=short_m)
