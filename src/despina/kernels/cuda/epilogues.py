"""GEMM epilogues, which finish an accumulator tile while it is still in registers.

`preload` reads an epilogue's other inputs. The previous kernel writes none of them, so a small tile
can load them before the PDL wait. `apply` gets the fp32 accumulator and those inputs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl

from despina.kernels.cuda.residual import FusedResidual, RowScale, row_factors
from despina.kernels.interface import Activation, Norm


class Epilogue(NamedTuple):
    preload: Any
    apply: Any
    arguments: Any


class TileCoords(NamedTuple):
    """The rows `m` and columns `n` of an [M, N] output that a tile covers. `first_n` is n[0]."""

    m: tl.tensor
    n: tl.tensor
    first_n: tl.tensor
    M: tl.tensor
    N: tl.tensor
    mask_n: tl.tensor  # Which columns the tile may write.


@triton.jit
def tile_mask(at: TileCoords) -> tl.tensor:
    return (at.m < at.M)[:, None] & at.mask_n[None, :]


@triton.jit
def offsets(at: TileCoords) -> tl.tensor:
    return at.m[:, None].to(tl.int64) * at.N + at.n[None, :]


@triton.jit
def load_columns(values: "tl.tensor | None", at: TileCoords, ABSENT: tl.constexpr) -> tl.tensor:
    return ABSENT if values is None else tl.load(values + at.n, at.mask_n, 0.0)[None, :]


@triton.jit
def load_squares(scale: "RowScale | None", at: TileCoords) -> tl.tensor:
    return 0.0 if scale is None else tl.load(scale.squares + at.m, at.m < at.M, 1.0)


@triton.jit
def scale_rows(acc: tl.tensor, squares: tl.tensor, scale: "RowScale | None") -> tl.tensor:
    return acc if scale is None else acc * row_factors(squares, scale)[:, None]


@triton.jit
def _pairs(x: tl.tensor) -> tl.tuple:
    """The even columns, and the odd."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return even, odd


@triton.jit
def _preload_nothing(at: TileCoords, arguments: tl.tuple) -> int:
    return 0


def store(out: Tensor) -> Epilogue:
    return Epilogue(_preload_nothing, _store, out)


@triton.jit
def _store(x: tl.tensor, at: TileCoords, out: tl.tensor, preloaded: int) -> None:
    tl.store(out + offsets(at), x, tile_mask(at))


def softcap(out: Tensor, cap: float) -> Epilogue:
    """Store cap * tanh(x / cap)."""
    return Epilogue(_preload_nothing, _softcap, (out, float(cap)))


@triton.jit
def _softcap(x: tl.tensor, at: TileCoords, arguments: tl.tuple, preloaded: int) -> None:
    out, cap = arguments
    tl.store(out + offsets(at), cap * (2 * tl.sigmoid(x * (2 / cap)) - 1), tile_mask(at))


def gelu(out: Tensor) -> Epilogue:
    return Epilogue(_preload_nothing, _gelu, out)


@triton.jit
def _gelu(x: tl.tensor, at: TileCoords, out: tl.tensor, preloaded: int) -> None:
    tl.store(out + offsets(at), 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)), tile_mask(at))


class Glu(NamedTuple):
    out: Tensor
    SLOPE: tl.constexpr  # These four are from an `Activation`.
    CUBIC: tl.constexpr
    SHIFT: tl.constexpr
    LIMIT: tl.constexpr


def glu(out: Tensor, activation: Activation) -> Epilogue:
    if activation.relu2:
        return Epilogue(_preload_nothing, _relu2, out)
    return Epilogue(_preload_nothing, _glu, Glu(out, *map(tl.constexpr, activation[:4])))


@triton.jit
def _relu2(x: tl.tensor, at: TileCoords, out: tl.tensor, preloaded: int) -> None:
    tl.store(out + offsets(at), x * (x > 0) * x, tile_mask(at))


@triton.jit
def activated(x: tl.tensor, how: Glu) -> tl.tensor:
    """Half as many columns as x has."""
    gate, up = _pairs(x)
    if how.LIMIT > 0:
        gate, up = tl.minimum(gate, how.LIMIT), tl.clamp(up, -how.LIMIT, how.LIMIT)
    if how.SHIFT != 0:
        up += how.SHIFT
    slope = how.SLOPE if how.CUBIC == 0 else how.SLOPE + how.CUBIC * gate * gate
    return gate * tl.sigmoid(gate * slope) * up


@triton.jit
def _glu(x: tl.tensor, at: TileCoords, to: Glu, preloaded: int) -> None:
    y = activated(x, to)
    if hasattr(y.type, "layout"):  # In Gluon, indices need the same layout as the values.
        m = gl.convert_layout(at.m, gl.SliceLayout(1, y.type.layout), assert_trivial=True)
        n = gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
    else:
        m, n = at.m, tl.arange(0, y.shape[1])
    m, n = m[:, None], (tl.multiple_of(at.first_n // 2, 8) + n)[None, :]
    N = at.N // 2
    addresses = to.out + m.to(tl.int64) * N + n
    tl.store(addresses, y, (m < at.M) & (n < N))


class ResidualAdd(NamedTuple):
    residual: Tensor
    normed: Tensor
    norm_weight: Tensor
    squares: Tensor  # Zeros.
    old_squares: Tensor  # To be zeroed for the next addition.
    EXACT: tl.constexpr  # The sum of the squares does not depend on the tile.


def residual_add(stream: FusedResidual, norm: Norm, *, exact: bool) -> Epilogue:
    """The result is `stream.after(norm)`."""
    squares = stream.spare, stream.scale.squares
    arguments = ResidualAdd(
        stream.values, stream.normed, norm.weight, *squares, tl.constexpr(exact)
    )
    return Epilogue(_preload_residual, _residual_add, arguments)


@triton.jit
def _preload_residual(at: TileCoords, to: ResidualAdd) -> tl.tuple:
    weights = tl.load(to.norm_weight + at.n, at.mask_n, 0.0)
    return tl.load(to.residual + offsets(at), tile_mask(at), 0.0), weights


@triton.jit
def _residual_add(x: tl.tensor, at: TileCoords, to: ResidualAdd, preloaded: tl.tuple) -> None:
    before, weights = preloaded
    x = tl.where(at.mask_n[None, :], x + before.to(tl.float32), 0.0)
    tl.store(to.residual + offsets(at), x, tile_mask(at))
    tl.store(to.normed + offsets(at), x * weights[None, :], tile_mask(at))
    if to.EXACT:  # Rounded to multiples of 2**-24, they add up exactly in fp64.
        squares = tl.sum((x * x).to(tl.float64) + 2.0**28 - 2.0**28, 1)
    else:
        squares = tl.sum(x * x, 1).to(tl.float64)
    tl.atomic_add(to.squares + at.m, squares, at.m < at.M, sem="relaxed")
    tl.store(to.old_squares + at.m, 0.0, (at.m < at.M) & (at.first_n == 0))


class HeadNorms(NamedTuple):
    query: Tensor
    key: Tensor
    eps: float
    query_gain: float
    key_gain: float


class RopeCache(NamedTuple):
    queries: Tensor
    cache: tl.tensor
    rope: Tensor
    slots: Tensor
    positions: Tensor
    block_tables: Tensor
    table_stride: int
    rope_positions: Tensor | None
    norms: HeadNorms | None  # With QK norm, a tile must be one whole head.
    NUM_QUERY: tl.constexpr
    NUM_KV: tl.constexpr
    DIM: tl.constexpr
    GATED: tl.constexpr
    VALUE_NORM: tl.constexpr
    ROTATED: tl.constexpr  # How many of a head's first values are.
    BLOCK_SIZE: tl.constexpr
    BLOCK_STRIDE: tl.constexpr


def rope_and_cache(arguments: RopeCache) -> Epilogue:
    """Apply RoPE to the queries and keys, and write the keys and values to the KV cache."""
    return Epilogue(_preload_rope, _rope_and_cache, arguments)


@triton.jit
def _preload_rope(at: TileCoords, to: RopeCache) -> tl.tuple:
    slots = tl.load(to.slots + at.m, at.m < at.M, -1)
    positions = tl.load(to.positions + at.m, at.m < at.M, 0)
    entries = to.block_tables + slots * to.table_stride + positions // to.BLOCK_SIZE
    blocks = tl.load(entries, slots >= 0, -1)
    within = (at.n % to.DIM)[None, :]
    entry = positions
    if to.rope_positions is not None:
        entry = tl.load(to.rope_positions + at.m, at.m < at.M, 0)
    turns = to.rope + entry[:, None] * to.ROTATED + within
    cos_sin = tl.load(turns) if to.ROTATED == to.DIM else tl.load(turns, within < to.ROTATED, 0.0)
    return blocks, positions % to.BLOCK_SIZE, cos_sin


@triton.jit
def _rope_and_cache(x: tl.tensor, at: TileCoords, to: RopeCache, preloaded: tl.tuple) -> None:
    blocks, block_offsets, cos_sin = preloaded
    FIRST_KEY: tl.constexpr = to.NUM_QUERY * to.DIM * (2 if to.GATED else 1)
    FIRST_VALUE: tl.constexpr = FIRST_KEY + to.NUM_KV * to.DIM
    unrotated, is_turned = x, at.n < FIRST_VALUE  # Only queries and keys are.
    if to.GATED:
        is_turned &= (at.n >= FIRST_KEY) | (at.n // to.DIM % 2 == 0)
    if to.norms is not None:
        is_query, within = at.first_n < FIRST_KEY, at.n % to.DIM
        weights = tl.where(
            is_query,
            tl.load(to.norms.query + within).to(tl.float32) * to.norms.query_gain,
            tl.load(to.norms.key + within).to(tl.float32) * to.norms.key_gain,
        )
        squares = tl.sum(tl.where(at.mask_n[None, :], x * x, 0.0), 1)
        normed = x * tl.rsqrt(squares / to.DIM + to.norms.eps)[:, None]
        unrotated = normed * weights[None, :]
        if to.VALUE_NORM:
            x = tl.where((at.n < FIRST_VALUE)[None, :], x, normed)
    real, imaginary = _pairs(unrotated)
    cos, sin = _pairs(cos_sin)
    rotated = tl.interleave(real * cos - imaginary * sin, real * sin + imaginary * cos)
    if to.ROTATED < to.DIM:
        rotated = tl.where((at.n % to.DIM < to.ROTATED)[None, :], rotated, unrotated)
    x = tl.where(is_turned[None, :], rotated, x)

    queries = to.queries + at.m[:, None].to(tl.int64) * FIRST_KEY + at.n[None, :]
    tl.store(queries, x, tile_mask(at) & (at.n < FIRST_KEY)[None, :])
    page: tl.constexpr = to.BLOCK_SIZE * to.DIM
    by_row = blocks.to(tl.int64) * to.BLOCK_STRIDE + block_offsets * to.DIM
    by_column = (at.n // to.DIM - FIRST_KEY // to.DIM) * page + at.n % to.DIM
    is_cached = (blocks >= 0)[:, None] & (at.mask_n & (at.n >= FIRST_KEY))[None, :]
    cached = x.to(to.cache.dtype.element_ty)  # To fp8, this saturates.
    tl.store(to.cache + by_row[:, None] + by_column[None, :], cached, is_cached)
