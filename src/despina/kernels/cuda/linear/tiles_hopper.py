"""When the Hopper GEMM pays, and with which tile."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from triton import cdiv

from despina.kernels.cuda.launch import Card
from despina.kernels.cuda.linear.packed import SLAB


class HopperTile(NamedTuple):
    block_m: int
    block_n: int
    split_k: int = 1  # With more than one, the epilogue is a kernel of its own.

    def num_tasks(self, M: int, N: int) -> int:
        return int(cdiv(M, self.block_m) * cdiv(N, self.block_n) * self.split_k)


_SHAPES = (32, 128), (32, 256), (64, 128), (64, 256), (128, 128), (256, 128), (128, 256)
_LARGEST = HopperTile(256, 128)
_MAX_ACC = _LARGEST.block_m * _LARGEST.block_n  # The largest accumulator that fits in registers.
_MAX_SPLIT_K = 6
_MIN_WEIGHT = 2**23  # Values.
_MIN_16_BIT_M = 1024
_MAX_TRITON_M = 256  # Where cuBLAS may not be used.
_MIN_UTILISATION = 0.92


@cache
def choose_hopper_tile(
    card: Card, M: int, N: int, K: int, block_k: int | None, deterministic: bool = False
) -> HopperTile | None:
    """`block_k` is that of quantised weights, and None for 16-bit ones."""
    if not card.has_wgmma or K % 8 or N * K < _MIN_WEIGHT or M <= 16:
        return None
    if block_k or (deterministic and M > _MAX_TRITON_M):
        block_k = block_k or SLAB
        most_splits = 1 if deterministic else cdiv(K, block_k)
        tiles = [tile for tile in hopper_tiles(M) if tile.split_k <= most_splits]
        return min(tiles, key=lambda tile: _microseconds(card, tile, M, N, K, block_k))
    # The GPU is at its power limit here, and cuBLAS has more tile sizes and uses less energy.
    # Fusing the epilogue is our only gain, so tile and wave quantisation may waste very little.
    waves = _waves(card, _LARGEST, M, N)
    is_full = _MIN_UTILISATION * waves * card.num_sms * _MAX_ACC <= M * N
    return _LARGEST if M >= _MIN_16_BIT_M and is_full else None


def hopper_tiles(M: int) -> Iterator[HopperTile]:
    for shape, split_k in itertools.product(_SHAPES, range(1, _MAX_SPLIT_K + 1)):
        if min(M / 4, 128) <= shape[0] < 2 * M:
            yield HopperTile(*shape, split_k)


def _waves(card: Card, tile: HopperTile, M: int, N: int) -> int:
    return int(cdiv(tile.num_tasks(M, N), card.num_sms))


def _microseconds(card: Card, tile: HopperTile, M: int, N: int, K: int, block_k: int) -> float:
    """Fitted to timings on an H200. benchmarks/tune_tiles.py checks the choices."""
    share, waves = tile.block_m * tile.block_n / _MAX_ACC, _waves(card, tile, M, N)
    slabs: float = cdiv(cdiv(K, block_k), tile.split_k) * block_k / SLAB
    loop = slabs * (0.05 + 0.5 * share + 0.07 * tile.block_n / 128)
    if tile.split_k == 1:
        return waves * (loop + 7 * share)
    return waves * (loop + 4 * share) + 2 + M * N * (tile.split_k + 1) / 1.6e6
