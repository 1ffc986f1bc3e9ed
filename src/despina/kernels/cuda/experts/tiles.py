"""Tile heuristics for a mixture of experts. The rules come from benchmarks/tune_experts.py."""

import triton

from despina.kernels.cuda.launch import Card
from despina.kernels.cuda.linear.packed import Packed
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.interface import Projection, Router


def is_few(rows: int, router: Router) -> bool:
    """Whether so few rows share an expert that each pair is best a tile of its own."""
    return rows == 1 or 4 * rows * router.top_k <= len(router.scales)


def projects_while_routing(rows: int, router: Router) -> bool:
    """That saves a launch, but each row reads the router's weights anew."""
    return rows * len(router.scales) <= 2048


def router_programs(width: int) -> tuple[int, int]:
    """The logits and the warps of each."""
    return 2, max(triton.next_power_of_2(width) // 2048, 1)


def quantises_activations(card: Card, stack: Projection, per_expert: float) -> bool:
    return card.has_fp8 and isinstance(stack, Packed) and stack.takes_fp8 and per_expert > 16


def fuses_sum() -> bool:
    return True


def choose_tile(
    card: Card, stack: Projection, per_expert: float | None, is_first: bool, is_fp8: bool
) -> Tile:
    """`per_expert` is the mean number of rows for each expert, and None if `is_few`."""
    K, packed = stack.in_features, stack if isinstance(stack, Packed) and not is_fp8 else None
    aligned = card.hopper and K % 16 == 0
    if per_expert is None:
        block_k = packed.block_k if packed else 128
        return Tile(16, 64, block_k, prefetch=K // 64 * 64 * (aligned and not is_first))
    block_m = min(max(triton.next_power_of_2(int(1.5 * per_expert)), 16), 128)
    block_k = packed.block_k if packed else 128 if is_fp8 or block_m * (2 - is_first) <= 32 else 64
    block_n = 64 if block_m == 32 and is_first else 128
    stage_bytes = block_k * (block_m + block_n // (packed.slabs if packed else 1)) * (2 - is_fp8)
    return Tile(
        block_m,
        block_n,
        block_k,
        stages=min(
            max(card.shared_bytes // 2 // stage_bytes, 2), 4 if packed or block_m == 64 else 3
        ),
        warps=8 if block_m == 128 else 4,
        tma=aligned and (block_m > 16 or not packed),
    )
