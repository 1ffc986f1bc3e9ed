"""How a product is divided among programs. The rules come from benchmarks/tune_tiles.py."""

from dataclasses import dataclass
from functools import cache

from despina.kernels.cuda.launch import Card

MAX_SPLIT_TILES = 1024
MAX_PARTIAL_FLOATS = 2**23


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int
    columns: int
    depth: int  # Taken in each turn of the loop.
    stages: int = 4  # Turns whose loads are under way at once.
    warps: int = 4
    splits: int = 1  # Programs that share the depth.
    tma: bool = False
    prefetch: int = 0  # Depth that is read into the L2 cache while the kernel before still runs.


@cache
def choose_tile(card: Card, rows: int, columns: int, depth: int) -> Tile | None:
    """None leaves the product to cuBLAS."""
    if rows <= 16:
        return Tile(16, 32, 128, prefetch=512 if card.hopper else 0)
    if rows <= 64:
        return Tile(64, 64, 64, splits=2 if columns < 8192 else 1)
    return None
