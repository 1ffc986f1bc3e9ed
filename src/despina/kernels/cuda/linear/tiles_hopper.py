"""When the product of tall_products.py pays, and with which tile."""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from triton import cdiv

from despina.kernels.cuda.launch import Card
from despina.kernels.cuda.linear.packed import SLAB


class TallTile(NamedTuple):
    rows: int
    columns: int
    splits: int = 1  # With more than one, the epilogue is a kernel of its own.

    def tasks(self, rows: int, columns: int) -> int:
        return int(cdiv(rows, self.rows) * cdiv(columns, self.columns) * self.splits)


_SHAPES = (32, 128), (32, 256), (64, 128), (64, 256), (128, 128), (256, 128), (128, 256)
_LARGEST = TallTile(256, 128)
_MOST_SUMS = _LARGEST.rows * _LARGEST.columns  # No more fit in a program's registers.
_MOST_SPLITS = 6
_LEAST_WEIGHT = 2**23  # Values.
_LEAST_PLAIN_ROWS = 1024
_LEAST_USE = 0.92


@cache
def choose_tall_tile(
    card: Card, rows: int, columns: int, depth: int, step: int | None
) -> TallTile | None:
    """`step` is that of weights that are widened, and None for the others."""
    if not card.has_teams or depth % 8 or columns * depth < _LEAST_WEIGHT or rows <= 16:
        return None
    if step:
        tiles = [tile for tile in tall_tiles(rows) if tile.splits <= cdiv(depth, step)]
        return min(tiles, key=lambda tile: _microseconds(card, tile, rows, columns, depth, step))
    # The card is at its power limit, and cuBLAS has tiles of every size and spends less energy.
    # Only the epilogue is saved, so next to nothing may be wasted.
    waves = _waves(card, _LARGEST, rows, columns)
    is_full = rows * columns >= _LEAST_USE * waves * card.processors * _MOST_SUMS
    return _LARGEST if rows >= _LEAST_PLAIN_ROWS and is_full else None


def tall_tiles(rows: int) -> Iterator[TallTile]:
    for shape, splits in itertools.product(_SHAPES, range(1, _MOST_SPLITS + 1)):
        if min(rows / 4, 128) <= shape[0] < 2 * rows:
            yield TallTile(*shape, splits)


def _waves(card: Card, tile: TallTile, rows: int, columns: int) -> int:
    return int(cdiv(tile.tasks(rows, columns), card.processors))


def _microseconds(
    card: Card, tile: TallTile, rows: int, columns: int, depth: int, step: int
) -> float:
    """Fitted to timings on an H200. benchmarks/tune_tiles.py checks the choices."""
    share, waves = tile.rows * tile.columns / _MOST_SUMS, _waves(card, tile, rows, columns)
    slabs: float = cdiv(cdiv(depth, step), tile.splits) * step / SLAB
    loop = slabs * (0.05 + 0.5 * share + 0.07 * tile.columns / 128)
    if tile.splits == 1:
        return waves * (loop + 7 * share)
    return waves * (loop + 4 * share) + 2 + rows * columns * (tile.splits + 1) / 1.6e6
