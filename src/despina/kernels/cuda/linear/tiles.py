"""How a product is divided among programs. The rules come from benchmarks/tune_tiles.py."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from despina.kernels.cuda.launch import Card

MAX_SPLIT_TILES = 1024
MAX_PARTIAL_FLOATS = 2**23

_MAX_SPLITS = 8
_LARGE_WEIGHT = 2**24  # Values.
_PREFETCH_VALUES = 3 * 2**20


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    columns: int
    depth: int  # Taken in each turn of the loop.
    stages: int = 4  # Turns whose loads are under way at once.
    warps: int = 4
    splits: int = 1  # Programs that share the depth.
    tma: bool = False
    # The next kernel may start only after the loop. Its programs take whatever room comes free
    # first, so an early start can crowd them onto a few processors.
    late: bool = False
    prefetch: int = 0  # Depth that is read into the L2 cache while the kernel before still runs.


@triton.jit
def tile_corner(
    tile: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BAND: tl.constexpr,
) -> tl.tuple:
    """A tile's first row and column.

    Tiles are numbered down the columns of bands that are BAND tiles high. So those that share their
    weights run at about the same time.
    """
    band_tiles = BAND * tl.cdiv(columns, BN)
    band_start, within = tile // band_tiles * BAND, tile % band_tiles
    band_height = tl.minimum(tl.cdiv(rows, BM) - band_start, BAND)
    return (band_start + within % band_height) * BM, within // band_height * BN


class _Choice(NamedTuple):
    shape: tuple[int, int, int]  # Rows, columns and depth.
    together: int  # Programs that share a processor's memory.
    splits: int = 1


@cache
def choose_tile(card: Card, rows: int, columns: int, depth: int) -> Tile | None:
    """None leaves the product to cuBLAS, which is faster once it is bound by arithmetic."""
    if rows > 64 and not card.hopper:
        return None
    is_wide, least_prefetch = triton.cdiv(columns, 64) > card.processors, 64
    if columns * depth >= _LARGE_WEIGHT:
        choice, late = _for_large_weight(card, rows, columns), is_wide or not 16 < rows <= 64
        least_prefetch = 256 if is_wide and rows <= 64 else 64
    elif is_wide:
        choice, late = _for_wide_weight(rows), True
    else:
        choice, late = _for_narrow_weight(card, rows, columns, depth), rows > 16
    if choice is None:
        return None
    (height, width, step), together, splits = choice
    stages = (card.shared_bytes // together - 2048) // (2 * (height + width) * step)
    aligned = card.hopper and depth % 8 == 0
    return Tile(
        *choice.shape,
        stages=min(max(stages, 3), 8),
        warps=8 if height * width >= 16384 else 4,
        splits=splits,
        tma=aligned and height > 16 and width >= 64,
        late=card.hopper and late,
        prefetch=max(_PREFETCH_VALUES // (columns * splits) // 64 * 64, least_prefetch) * aligned,
    )


def _for_large_weight(card: Card, rows: int, columns: int) -> _Choice | None:
    """Bound by memory, so the aim is to have every processor reading from start to end."""
    if rows > 128:
        return None
    tallest = max(16, triton.next_power_of_2(rows))
    for shape in (16, 64, 128), (32, 64, 128), (64, 64, 128), (64, 128, 64):
        programs = _programs(shape, rows, columns)
        if shape[0] <= tallest and programs <= card.processors:
            splits = _splits_to_fill(card, programs)
            if rows <= 16 and splits * programs < 0.8 * card.processors:
                return _Choice(shape, 3, min(4 * splits, _MAX_SPLITS))
            return _Choice(shape, 1, splits)
    return _Choice((tallest, 64, 128) if tallest < 128 else (128, 128, 64), 2)


def _for_wide_weight(rows: int) -> _Choice:
    """A small model's gate/up, where a lone SwiGLU would cost a third as much as the product."""
    shapes = {16: (16, 32, 128), 32: (16, 64, 128), 64: (32, 64, 128), 128: (64, 64, 64)}
    shapes[256] = 128, 64, 64
    if shape := shapes.get(max(16, triton.next_power_of_2(rows))):
        return _Choice(shape, 3)
    return _Choice((128, 128, 64), 2)


def _for_narrow_weight(card: Card, rows: int, columns: int, depth: int) -> _Choice | None:
    """Bound by latency, so the aim is few turns of the loop."""
    shallow = depth <= 1024
    if rows > (512 if shallow else 256):
        return None
    if shallow and rows <= 32:
        return _Choice((16, 16, 256), 3)
    shape = 16 if rows <= 32 else 32 if rows <= 64 else 64, 64, 128
    most = 1 if rows > 128 else 1 << max(depth // 384, 1).bit_length() - 1
    splits = min(_splits_to_fill(card, _programs(shape, rows, columns)), most)
    return _Choice(shape, 3 if rows <= 16 else 2 if shallow else 1, splits)


def _programs(shape: tuple[int, int, int], rows: int, columns: int) -> int:
    return int(triton.cdiv(rows, shape[0]) * triton.cdiv(columns, shape[1]))


def _splits_to_fill(card: Card, programs: int) -> int:
    return min(1 << max(card.processors // programs, 1).bit_length() - 1, _MAX_SPLITS)


def narrows_activations(card: Card, rows: int) -> bool:
    """Whether to round x to fp8 for fp8 weights. That is a launch more, and saves arithmetic."""
    return card.has_fp8 and rows > 16


@cache
def choose_fp8_tile(card: Card, rows: int, columns: int, depth: int) -> Tile | None:
    """For x and weights that are both in fp8. A turn takes as many bytes as it does in 16 bits."""
    if card.hopper and 128 < rows <= 256 and triton.cdiv(columns, 128) > card.processors:
        return Tile(256, 128, 128, warps=8, tma=True, late=True, prefetch=256)
    tile = choose_tile(card, rows, columns, depth)
    return tile and replace(tile, depth=min(2 * tile.depth, 256), prefetch=2 * tile.prefetch)


@cache
def choose_packed_tile(
    card: Card, rows: int, columns: int, depth: int, step: int, slabs: int
) -> Tile | None:
    """For weights that are widened. None has them unpacked for cuBLAS."""
    if rows > (256 if card.hopper else 128):
        return None
    is_int4, is_large = slabs == 4, columns * depth >= _LARGE_WEIGHT
    tallest = 128 if rows > 192 or not is_int4 else 64
    height = min(max(triton.next_power_of_2(rows), 8 if is_int4 else 16), tallest)
    few = height <= 16
    width = 128 if is_large and (is_int4 or rows > 64) else 64 if is_large or not few else 32
    # A chained kernel's programs take whatever room is free, and so may pair up on a processor.
    # Widening is bound by arithmetic, so it pays to have such pairs on all of them.
    together = 4 if few and not is_int4 else 2
    programs, turns = _programs((height, width, step), rows, columns), triton.cdiv(depth, step)
    splits = max(min(together * card.processors // programs, _MAX_SPLITS, turns // 2), 1)
    splits = triton.cdiv(turns, triton.cdiv(turns, splits))
    feeds_attention = columns > depth and splits > 1  # Gate/up is too wide to be split.
    fit_twice = card.shared_bytes // 2 // (2 * step * (height + width // slabs))
    stages = min(fit_twice, 5 if few and (is_int4 or (is_large and splits == 1)) else 3)
    aligned = card.hopper and depth % 8 == 0
    return Tile(
        height,
        width,
        step,
        stages=max(stages, 2),
        warps=2 if width == 32 else 8 if height * width >= 8192 else 4,
        splits=splits,
        tma=aligned and not few,
        late=card.hopper and (not few or (rows <= 8 and is_large and feeds_attention)),
        prefetch=max(slabs * 2**22 // (columns * splits) // step, 1) * step * aligned,
    )
