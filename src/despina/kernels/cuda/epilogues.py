"""What is done with a tile of a product while it is still in registers.

An epilogue has two halves. `fetch` reads what it will need, none of which the kernel just before
writes, so a small tile can call it first of all. `finish` gets the product, in fp32, and those.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from despina.kernels.cuda.residual import Scale, row_factors


class Epilogue(NamedTuple):
    fetch: Any
    finish: Any
    arguments: Any


class Place(NamedTuple):
    """A tile covers rows `m` of `rows`, and columns `n`, from `first`, of `columns`."""

    m: tl.tensor
    n: tl.tensor
    first: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    has_column: tl.tensor  # Which of `n` are the tile's to write.


@triton.jit
def inside(at: Place) -> tl.tensor:
    return (at.m < at.rows)[:, None] & at.has_column[None, :]


@triton.jit
def offsets(at: Place) -> tl.tensor:
    return at.m[:, None].to(tl.int64) * at.columns + at.n[None, :]


@triton.jit
def by_column(values: "tl.tensor | None", at: Place, ABSENT: tl.constexpr) -> tl.tensor:
    return ABSENT if values is None else tl.load(values + at.n, at.has_column, 0.0)[None, :]


@triton.jit
def load_squares(scale: "Scale | None", at: Place) -> tl.tensor:
    return 0.0 if scale is None else tl.load(scale.squares + at.m, at.m < at.rows, 1.0)


@triton.jit
def scaled(product: tl.tensor, squares: tl.tensor, scale: "Scale | None") -> tl.tensor:
    return product if scale is None else product * row_factors(squares, scale)[:, None]


@triton.jit
def _pairs(x: tl.tensor) -> tl.tuple:
    """The even columns, and the odd."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return even, odd


@triton.jit
def _fetch_nothing(at: Place, arguments: tl.tuple) -> int:
    return 0


def stored(out: Tensor) -> Epilogue:
    return Epilogue(_fetch_nothing, _store, out)


@triton.jit
def _store(x: tl.tensor, at: Place, out: tl.tensor, fetched: int) -> None:
    tl.store(out + offsets(at), x, inside(at))


def gated(out: Tensor) -> Epilogue:
    return Epilogue(_fetch_nothing, _gate, out)


@triton.jit
def _gate(x: tl.tensor, at: Place, out: tl.tensor, fetched: int) -> None:
    gate, up = _pairs(x)
    if hasattr(gate.type, "layout"):  # In Gluon, indices must be laid out as the values are.
        m = gl.convert_layout(at.m, gl.SliceLayout(1, gate.type.layout), assert_trivial=True)
        n = gl.arange(0, gate.shape[1], gl.SliceLayout(0, gate.type.layout))
    else:
        m, n = at.m, tl.arange(0, gate.shape[1])
    m, n = m[:, None], (tl.multiple_of(at.first // 2, 8) + n)[None, :]
    columns = at.columns // 2
    addresses = out + m.to(tl.int64) * columns + n
    tl.store(addresses, gate * tl.sigmoid(gate) * up, (m < at.rows) & (n < columns))


class Addition(NamedTuple):
    residual: Tensor
    normed: Tensor
    norm_weight: Tensor
    squares: Tensor  # Zeros.
    old_squares: Tensor  # To be zeroed for the next addition.


def added(addition: Addition) -> Epilogue:
    return Epilogue(_fetch_stream, _add, addition)


@triton.jit
def _fetch_stream(at: Place, to: Addition) -> tl.tuple:
    gains = tl.load(to.norm_weight + at.n, at.has_column, 0.0)
    return tl.load(to.residual + offsets(at), inside(at), 0.0), gains


@triton.jit
def _add(x: tl.tensor, at: Place, to: Addition, fetched: tl.tuple) -> None:
    before, gains = fetched
    x = tl.where(at.has_column[None, :], x + before.to(tl.float32), 0.0)
    tl.store(to.residual + offsets(at), x, inside(at))
    tl.store(to.normed + offsets(at), x * gains[None, :], inside(at))
    squares = tl.sum(x * x, 1).to(tl.float64)
    tl.atomic_add(to.squares + at.m, squares, at.m < at.rows, sem="relaxed")
    tl.store(to.old_squares + at.m, 0.0, (at.m < at.rows) & (at.first == 0))


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float
    query_gain: float
    key_gain: float


class Placement(NamedTuple):
    queries: Tensor
    cache: tl.tensor
    rope: Tensor
    slots: Tensor
    positions: Tensor
    block_tables: Tensor
    table_stride: int
    norms: HeadNorms | None  # With these, a tile must be one whole head.
    NUM_QUERY: tl.constexpr
    NUM_KV: tl.constexpr
    DIM: tl.constexpr
    BLOCK_SIZE: tl.constexpr


def placed(placement: Placement) -> Epilogue:
    """Turn the queries and keys, and write the keys and values to the cache."""
    return Epilogue(_fetch_places, _place, placement)


@triton.jit
def _fetch_places(at: Place, to: Placement) -> tl.tuple:
    slots = tl.load(to.slots + at.m, at.m < at.rows, -1)
    positions = tl.load(to.positions + at.m, at.m < at.rows, 0)
    entries = to.block_tables + slots * to.table_stride + positions // to.BLOCK_SIZE
    blocks = tl.load(entries, slots >= 0, -1)
    turns = tl.load(to.rope + positions[:, None] * to.DIM + (at.n % to.DIM)[None, :])
    return blocks, positions % to.BLOCK_SIZE, turns


@triton.jit
def _place(x: tl.tensor, at: Place, to: Placement, fetched: tl.tuple) -> None:
    blocks, lines, turns = fetched
    FIRST_KEY: tl.constexpr = to.NUM_QUERY * to.DIM
    FIRST_VALUE: tl.constexpr = FIRST_KEY + to.NUM_KV * to.DIM
    turning = x
    if to.norms is not None:
        is_query, within = at.first < FIRST_KEY, at.n % to.DIM
        gains = tl.where(
            is_query,
            tl.load(to.norms.query + within).to(tl.float32) * to.norms.query_gain,
            tl.load(to.norms.key + within).to(tl.float32) * to.norms.key_gain,
        )
        squares = tl.sum(tl.where(at.has_column[None, :], x * x, 0.0), 1)
        turning = x * tl.rsqrt(squares / to.DIM + to.norms.eps)[:, None] * gains[None, :]
    real, imaginary = _pairs(turning)
    cos, sin = _pairs(turns)
    turned = tl.interleave(real * cos - imaginary * sin, real * sin + imaginary * cos)
    x = tl.where((at.n < FIRST_VALUE)[None, :], turned, x)

    queries = to.queries + at.m[:, None].to(tl.int64) * FIRST_KEY + at.n[None, :]
    tl.store(queries, x, inside(at) & (at.n < FIRST_KEY)[None, :])
    page: tl.constexpr = to.BLOCK_SIZE * to.DIM
    by_row = blocks.to(tl.int64) * (2 * to.NUM_KV * page) + lines * to.DIM
    by_column = (at.n // to.DIM - to.NUM_QUERY) * page + at.n % to.DIM
    is_cached = (blocks >= 0)[:, None] & (at.has_column & (at.n >= FIRST_KEY))[None, :]
    cached = x.to(to.cache.dtype.element_ty)  # To fp8, this saturates.
    tl.store(to.cache + by_row[:, None] + by_column[None, :], cached, is_cached)
