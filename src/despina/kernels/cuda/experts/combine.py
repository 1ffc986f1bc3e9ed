"""The weighted sum of each row's experts, and of its shared expert, with any epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.epilogues import Epilogue, TileCoords, offsets, tile_mask
from despina.kernels.cuda.experts.routing import ListedRoutes, Lists
from despina.kernels.cuda.launch import Launcher, pdl_sync

_WIDTH = 1024  # Columns for each program.


class Terms(NamedTuple):
    results: Tensor  # [pair, hidden]
    chosen: Tensor
    weights: Tensor
    shared: Tensor | None
    TOP_K: tl.constexpr
    NUM_WEIGHTS: tl.constexpr


def terms_of(results: Tensor, routes: ListedRoutes, shared: Tensor | None) -> Terms:
    sizes = routes.experts.shape[1], routes.weights.shape[1]
    return Terms(results, routes.experts, routes.weights, shared, *map(tl.constexpr, sizes))


def combine(launch: Launcher, terms: Terms, lists: Lists, epilogue: Epilogue) -> None:
    M, N = len(terms.chosen), terms.results.shape[1]
    launch(_combine, (M, triton.cdiv(N, _WIDTH)), terms, lists, M, N, *epilogue, BN=_WIDTH)


@triton.jit
def row_coords(
    row: tl.tensor, first_n: tl.tensor, M: tl.tensor, N: tl.tensor, BN: tl.constexpr
) -> TileCoords:
    n = first_n + tl.arange(0, BN)
    return TileCoords(row + tl.arange(0, 1), n, first_n, M, N, n < N)


@triton.jit
def weighted_sum(terms: Terms, row: tl.tensor, at: TileCoords) -> tl.tensor:
    """Always in the order of the choices. A pair that is not this rank's holds any bytes."""
    total = tl.zeros((1, at.n.shape[0]), tl.float32)
    weights = terms.weights + row * terms.NUM_WEIGHTS
    for each in tl.static_range(terms.TOP_K):
        pair = row * terms.TOP_K + each
        addresses = terms.results + pair.to(tl.int64) * at.N + at.n[None, :]
        result = tl.load(addresses, at.mask_n[None, :], 0.0, cache_modifier=".cg").to(tl.float32)
        total += tl.where(tl.load(terms.chosen + pair) >= 0, result * tl.load(weights + each), 0.0)
    if terms.shared is not None:
        gate = tl.load(weights + terms.TOP_K) if terms.NUM_WEIGHTS > terms.TOP_K else 1.0
        total += tl.load(terms.shared + offsets(at), tile_mask(at), 0.0).to(tl.float32) * gate
    return total


@triton.jit(do_not_specialize=["M"])
def _combine(
    terms: Terms,
    lists: Lists,
    M: tl.tensor,
    N: tl.tensor,
    PRELOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    at = row_coords(tl.program_id(0), tl.program_id(1) * BN, M, N, BN)
    preloaded = PRELOAD(at, arguments)
    pdl_sync(PDL)
    EPILOGUE(weighted_sum(terms, tl.program_id(0), at), at, arguments, preloaded)
    e = tl.arange(0, triton.next_power_of_2(lists.COUNT))
    tl.store(lists.counts + e, 0, (e < lists.COUNT) & (tl.program_id(0) == 0))
