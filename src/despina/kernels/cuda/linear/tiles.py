"""Tile heuristics for the Triton GEMM. The rules come from benchmarks/tune_tiles.py."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from despina.kernels.cuda.launch import Card

MAX_SPLIT_TILES = 1024
MAX_PARTIAL_FLOATS = 2**23

_MAX_SPLIT_K = 8
_LARGE_WEIGHT = 2**24  # Values.
_PREFETCH_VALUES = 3 * 2**20
_GEMV_VALUES_PER_SM = 80_000  # Of the 131,072 that its registers could hold.
_GEMV_MAX_K = 8192


@dataclass(frozen=True, slots=True)
class Tile:
    block_m: int
    block_n: int
    block_k: int
    stages: int = 4  # Pipeline stages.
    warps: int = 4
    split_k: int = 1
    tma: bool = False
    # Trigger the next kernel (PDL) only after the main loop. Its programs take whichever SM has
    # room first, so an early trigger can crowd them onto a few SMs.
    late_trigger: bool = False
    prefetch: int = 0  # How much of K is prefetched into L2 while the previous kernel runs.
    short_m: int = 0  # In a grouped GEMM, a lower tile for when no more rows are left.
    # With few rows, a quantisation group's scale may multiply its sum, and not each weight.
    may_scale_sums: bool = True

    def deterministic(self) -> "Tile":
        """The tensor cores then add up a row's products in the order of K, whatever the tile."""
        return replace(self, split_k=1, may_scale_sums=False)


@triton.jit
def tile_origin(
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> tl.tuple:
    """A tile's first row and column.

    Tiles are numbered down the columns of groups that are GROUP_M tiles high, so that tiles with
    the same weights run together and share them in L2.
    """
    group_tiles = GROUP_M * tl.cdiv(N, BN)
    group_start, within = tile // group_tiles * GROUP_M, tile % group_tiles
    group_height = tl.minimum(tl.cdiv(M, BM) - group_start, GROUP_M)
    return (group_start + within % group_height) * BM, within // group_height * BN


class _Choice(NamedTuple):
    shape: tuple[int, int, int]  # BM, BN, BK.
    occupancy: int  # Programs that share an SM's shared memory.
    split_k: int = 1


@cache
def choose_tile(card: Card, M: int, N: int, K: int) -> Tile | None:
    """None leaves the GEMM to cuBLAS, which is faster once it is compute-bound."""
    if M > 64 and not card.hopper:
        return None
    is_wide, min_prefetch = triton.cdiv(N, 64) > card.num_sms, 64
    if N * K >= _LARGE_WEIGHT:
        choice, late_trigger = _for_large_weight(card, M, N), is_wide or not 16 < M <= 64
        min_prefetch = 256 if is_wide and M <= 64 else 64
    elif is_wide:
        choice, late_trigger = _for_wide_weight(M), True
    elif M <= 8 and N * K >= _LARGE_WEIGHT // 2:
        return _for_medium_weight(card, N, K)
    else:
        choice, late_trigger = _for_narrow_weight(card, M, N, K), M > 16
    return choice and _tile_of(card, choice, N, K, late_trigger, min_prefetch)


@cache
def choose_deterministic_tile(card: Card, M: int, N: int, K: int) -> Tile:
    """With no split of K, only smaller tiles can give every SM work."""
    if (tile := choose_tile(card, M, N, K)) and tile.split_k == 1:
        return tile
    max_m = max(16, triton.next_power_of_2(M))
    shapes = (128, 128, 64), (64, 128, 64), (64, 64, 128), (32, 64, 128), (16, 64, 128)
    for shape in (*shapes, (16, 32, 256), (16, 16, 256)):
        if shape[0] <= max_m and _programs(shape, M, N) >= 0.9 * card.num_sms:
            break
    occupancy = min(triton.cdiv(_programs(shape, M, N), card.num_sms), 2)
    return _tile_of(card, _Choice(shape, occupancy), N, K, M > 16, 256)


def _tile_of(
    card: Card, choice: _Choice, N: int, K: int, late_trigger: bool, min_prefetch: int
) -> Tile:
    (block_m, block_n, block_k), occupancy, split_k = choice
    stages = (card.shared_bytes // occupancy - 2048) // (2 * (block_m + block_n) * block_k)
    aligned = card.hopper and K % 8 == 0
    return Tile(
        *choice.shape,
        stages=min(max(stages, 3), 8),
        warps=8 if block_m * block_n >= 16384 else 4,
        split_k=split_k,
        tma=aligned and block_m > 16 and block_n >= 64,
        late_trigger=card.hopper and late_trigger,
        prefetch=max(_PREFETCH_VALUES // (N * split_k) // 64 * 64, min_prefetch) * aligned,
    )


def _for_large_weight(card: Card, M: int, N: int) -> _Choice | None:
    """Memory-bound, so the aim is to keep every SM reading from start to end."""
    if M > 128:
        return None
    max_m = max(16, triton.next_power_of_2(M))
    for shape in (16, 64, 128), (32, 64, 128), (64, 64, 128), (64, 128, 64):
        programs = _programs(shape, M, N)
        if shape[0] <= max_m and programs <= card.num_sms:
            split_k = _splits_to_fill(card, programs)
            if M <= 16 and split_k * programs < 0.8 * card.num_sms:
                return _Choice(shape, 3, min(4 * split_k, _MAX_SPLIT_K))
            return _Choice(shape, 1, split_k)
    return _Choice((max_m, 64, 128) if max_m < 128 else (128, 128, 64), 2)


def _for_medium_weight(card: Card, N: int, K: int) -> Tile:
    """A mixture's attention. Every SM must have work, or two parts of it."""
    programs, aligned = triton.cdiv(N, 64), card.hopper and K % 8 == 0
    if (split_k := _splits_to_fill(card, programs)) == 1:
        return Tile(8, 16, 256, warps=2, prefetch=512 * aligned)
    if split_k * programs < 0.8 * card.num_sms:
        split_k = min(2 * card.num_sms // programs, _MAX_SPLIT_K)
    return Tile(16, 64, 128, split_k=split_k, prefetch=1024 * aligned)


def _for_wide_weight(M: int) -> _Choice:
    """A small model's gate/up, where an unfused SwiGLU would cost a third as much as the GEMM."""
    shapes = {16: (16, 32, 128), 32: (16, 64, 128), 64: (32, 64, 128), 128: (64, 64, 64)}
    shapes[256] = 128, 64, 64
    if shape := shapes.get(max(16, triton.next_power_of_2(M))):
        return _Choice(shape, 3)
    return _Choice((128, 128, 64), 2)


def _for_narrow_weight(card: Card, M: int, N: int, K: int) -> _Choice | None:
    """Latency-bound, so the aim is few iterations of the main loop."""
    short_k = K <= 1024
    if (512 if short_k else 256) < M:
        return None
    if short_k and M <= 32:
        return _Choice((16, 16, 256), 3)
    shape = 16 if M <= 32 else 32 if M <= 64 else 64, 64, 128
    max_split_k = 1 if M > 128 else 1 << max(K // 384, 1).bit_length() - 1
    split_k = min(_splits_to_fill(card, _programs(shape, M, N)), max_split_k)
    return _Choice(shape, 3 if M <= 16 else 2 if short_k else 1, split_k)


def _programs(shape: tuple[int, int, int], M: int, N: int) -> int:
    return int(triton.cdiv(M, shape[0]) * triton.cdiv(N, shape[1]))


def _splits_to_fill(card: Card, programs: int) -> int:
    return min(1 << max(card.num_sms // programs, 1).bit_length() - 1, _MAX_SPLIT_K)


def choose_gemv_tile(card: Card, N: int, K: int) -> Tile | None:
    """For one row. A thread has 16 bytes of each K block, of one output or of a few."""
    if not card.hopper or K % 8 or K > _GEMV_MAX_K or _GEMV_VALUES_PER_SM * card.num_sms < N * K:
        return None
    if K > 1024:
        return Tile(1, 4 if K > 2048 else 8, 256)
    return Tile(1, 32 if 64 * card.num_sms < N else 8 if N <= 4096 else 16, 128)


@cache
def choose_head_tile(card: Card, M: int, N: int, K: int, head_dim: int) -> Tile | None:
    """One that is a whole head wide, for QK norm. None leaves that to a launch of its own."""
    if M > 16 or head_dim not in (64, 128) or not card.hopper or K % 8:
        return None
    split_k = min(card.num_sms // (heads := triton.cdiv(N, head_dim)), _MAX_SPLIT_K)
    if N * K >= _LARGE_WEIGHT or split_k * heads < 0.8 * card.num_sms:
        return None
    stages = min((card.shared_bytes - 8192) // (2 * (16 + head_dim) * 128), 6)
    return Tile(16, head_dim, 128, stages=stages, split_k=split_k, tma=True, prefetch=256)


def quantises_activations(card: Card, M: int) -> bool:
    """Whether to quantise x to fp8 for fp8 weights: one more launch, for a faster GEMM."""
    return card.has_fp8 and M > 16


@cache
def choose_fp8_tile(card: Card, M: int, N: int, K: int) -> Tile | None:
    """For W8A8. A K block has as many bytes as it does in 16 bits."""
    if card.has_wgmma and 128 < M <= 256 and triton.cdiv(N, 128) > card.num_sms:
        return Tile(256, 128, 128, warps=8, tma=True, late_trigger=True, prefetch=256)
    tile = choose_tile(card, M, N, K)
    return tile and replace(tile, block_k=min(2 * tile.block_k, 256), prefetch=2 * tile.prefetch)


@cache
def choose_packed_tile(
    card: Card, M: int, N: int, K: int, block_k: int, slabs: int, deterministic: bool = False
) -> Tile | None:
    """For weight-only quantisation. None has the weight dequantised whole, for cuBLAS."""
    if deterministic:
        tile = choose_packed_tile(card, min(M, 128), N, K, block_k, slabs)
        return (
            tile
            and replace(
                tile, block_n=min(tile.block_n, 64), warps=min(tile.warps, 4)
            ).deterministic()
        )
    if (256 if card.hopper else 128) < M:
        return None
    is_int4, is_large = slabs == 4, N * K >= _LARGE_WEIGHT
    max_m = 128 if M > 192 or not is_int4 else 64
    block_m = min(max(triton.next_power_of_2(M), 8 if is_int4 else 16), max_m)
    small_m = block_m <= 16
    block_n = 128 if is_large and (is_int4 or M > 64) else 64 if is_large or not small_m else 32
    # With PDL, programs take whichever SM has room, so two may share one. Dequantising is
    # compute-bound, so it pays to have two on every SM.
    occupancy = 4 if small_m and not is_int4 else 2
    programs, k_blocks = _programs((block_m, block_n, block_k), M, N), triton.cdiv(K, block_k)
    split_k = max(min(occupancy * card.num_sms // programs, _MAX_SPLIT_K, k_blocks // 2), 1)
    split_k = triton.cdiv(k_blocks, triton.cdiv(k_blocks, split_k))
    feeds_attention = N > K and split_k > 1  # Gate/up is too wide to be split.
    fit_twice = card.shared_bytes // 2 // (2 * block_k * (block_m + block_n // slabs))
    stages = min(fit_twice, 5 if small_m and (is_int4 or (is_large and split_k == 1)) else 3)
    aligned = card.hopper and K % 8 == 0
    return Tile(
        block_m,
        block_n,
        block_k,
        stages=max(stages, 2),
        warps=2 if block_n == 32 else 8 if block_m * block_n >= 8192 else 4,
        split_k=split_k,
        tma=aligned and not small_m,
        late_trigger=card.hopper and (not small_m or (M <= 8 and is_large and feeds_attention)),
        prefetch=max(slabs * 2**22 // (N * split_k) // block_k, 1) * block_k * aligned,
    )
