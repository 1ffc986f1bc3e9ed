"""When the tall product pays, and with which tile: the one with the least estimated time.

The figures are microseconds on an H200, fitted to what benchmarks/tune_tiles.py measures.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from triton import cdiv

from despina.kernels.cuda.launch import Card
from despina.kernels.cuda.packed import SLAB

_SHAPES = (32, 128), (32, 256), (64, 128), (64, 256), (128, 128), (256, 128), (128, 256)
_FULL = 256 * 128  # The most sums that fit in a program's registers.
_MOST_SPLITS = 6
_LEAST_WEIGHT = 2**23  # Values.


class TallTile(NamedTuple):
    rows: int
    columns: int
    splits: int = 1  # With more than one, the epilogue is a kernel of its own.


@cache
def choose_tall_tile(
    card: Card, rows: int, columns: int, depth: int, step: int | None
) -> TallTile | None:
    """`step` is that of weights that are widened, and None for the others."""
    if not card.has_teams or depth % 8 or columns * depth < _LEAST_WEIGHT:
        return None
    if rows <= (16 if step else 128):
        return None
    times = {
        tile: _microseconds(card, tile, rows, columns, depth, step)
        for tile in tall_tiles(rows, cdiv(depth, step or SLAB))
    }
    best = min(times, key=times.__getitem__)
    return best if step or times[best] < _cublas_microseconds(card, rows, columns, depth) else None


def tall_tiles(rows: int, steps: int) -> Iterator[TallTile]:
    for shape, splits in itertools.product(_SHAPES, range(1, min(_MOST_SPLITS, steps) + 1)):
        if min(rows / 4, 128) <= shape[0] < 2 * rows:
            yield TallTile(*shape, splits)


def _microseconds(
    card: Card, tile: TallTile, rows: int, columns: int, depth: int, step: int | None
) -> float:
    share = tile.rows * tile.columns / _FULL
    if step:
        slab = 0.05 + 0.5 * share + 0.07 * tile.columns / 128
    else:  # Bound by the tensor cores, or by shared memory.
        slab = max(0.6 * share, (tile.rows + tile.columns) / 800)
    slabs = cdiv(cdiv(depth, step or SLAB), tile.splits) * (step or SLAB) / SLAB
    tasks = cdiv(rows, tile.rows) * cdiv(columns, tile.columns) * tile.splits
    waves: int = cdiv(tasks, card.processors)
    if tile.splits == 1:
        return float(waves * (slabs * slab + 7 * share))
    return float(waves * (slabs * slab + 4 * share)) + _finishing(rows, columns, tile.splits)


def _cublas_microseconds(card: Card, rows: int, columns: int, depth: int) -> float:
    """It has tiles of every size, and so wastes little."""
    return rows * columns * depth / (_FULL * SLAB * card.processors) * 0.7 + _finishing(
        rows, columns, 1
    )


def _finishing(rows: int, columns: int, parts: int) -> float:
    return 2 + rows * columns * (parts + 1) / 1.6e6
