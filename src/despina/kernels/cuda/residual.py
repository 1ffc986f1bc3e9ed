"""The residual stream, with RMSNorm fused into the GEMMs on either side of it.

The writer multiplies the residual by the norm's weight, and sums each row's squares. The reader
divides its GEMM's output by the root mean square, which equals normalising the input.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.interface import Batch, Branches, Norm, Residual


class RowScale(NamedTuple):
    """A factor still to be applied to row i: gain / sqrt(squares[i] / width + eps)."""

    squares: Tensor  # fp64, so that the order of the atomic additions does not show.
    width: float
    eps: float
    gain: float


class NormWeights(NamedTuple):
    """A `Norm`, as a kernel's argument."""

    weight: Tensor
    eps: float
    gain: float

    @classmethod
    def of(cls, norm: Norm | None) -> "NormWeights | None":
        return None if norm is None else cls(norm.weight, norm.eps, norm.gain)


@dataclass(frozen=True, slots=True)
class FusedResidual(Residual):
    scale: RowScale
    spare: Tensor  # Zeros, in which the next writer adds up its squares.
    slots: Tensor  # A negative one marks a row of padding.

    def after(self, norm: Norm) -> "FusedResidual":
        """Once a writer has filled `spare`, and zeroed the squares that were in use."""
        scale = RowScale(self.spare, self.scale.width, norm.eps, norm.gain)
        return FusedResidual(self.values, self.normed, scale, self.scale.squares, self.slots)


def embed(
    launch: Launcher, batch: Batch, table: Tensor, norm: Norm, scale: float, max_rows: int
) -> FusedResidual:
    rows, width = len(batch.slots), table.shape[1]
    values = launch.buffer("values", table.dtype, max_rows, width)[:rows]
    normed = launch.buffer("normed", table.dtype, max_rows, width)[:rows]
    squares = launch.buffer("squares", torch.float64, max_rows)
    spare = launch.buffer("spare squares", torch.float64, max_rows)
    launch(
        _embed,
        (rows,),
        *(batch.slots, batch.positions, batch.tokens, batch.tokens.stride(0), table, norm.weight),
        *(values if batch.prompt_embeddings is None else batch.prompt_embeddings, len(table)),
        *(values, normed, squares, spare, width),
        SCALE=scale,
        PADDED=triton.next_power_of_2(width),
    )
    return FusedResidual(
        values, normed, RowScale(squares, float(width), norm.eps, norm.gain), spare, batch.slots
    )


def add_normed(
    launch: Launcher,
    x: Tensor | Branches,
    post_norm: Norm,
    stream: FusedResidual,
    norm: Norm,
    scale: float,
) -> None:
    """Add the norm of x to the residual. That takes whole rows, so it is no epilogue."""
    rows, width = stream.values.shape
    (first, first_norm), (second, second_norm) = (
        x if isinstance(x, tuple) else ((x, None), (None, None))
    )
    launch(
        _add_normed,
        (rows,),
        *(first, second, *map(NormWeights.of, (first_norm, second_norm, post_norm)), float(scale)),
        *(stream.values, stream.normed, norm.weight, stream.spare, stream.scale.squares, width),
        PADDED=triton.next_power_of_2(width),
        num_warps=8,
    )


def gather_rows(
    launch: Launcher,
    x: Tensor,
    scale: RowScale | None,
    rows: Tensor | None,
    weight: Tensor | None = None,
) -> Tensor:
    """x[rows], or all of x, multiplied by the scale's factors and by the weight, if given."""
    width = x.shape[1]
    out = x.new_empty(len(x if rows is None else rows), width)
    launch(
        _gather_rows,
        (len(out),),
        x,
        scale,
        rows,
        weight,
        out,
        width,
        PADDED=triton.next_power_of_2(width),
    )
    return out


@triton.jit
def row_factors(squares: tl.tensor, scale: RowScale) -> tl.tensor:
    return scale.gain * tl.rsqrt(squares.to(tl.float32) / scale.width + scale.eps)


@triton.jit
def load_norm(norm: NormWeights, WIDTH: tl.constexpr) -> tl.tuple:
    """For `rms_norm`. This need not wait for the previous kernel."""
    n = tl.arange(0, triton.next_power_of_2(WIDTH))
    return tl.load(norm.weight + n, n < WIDTH, 0.0) * norm.gain, norm.eps


@triton.jit
def rms_norm(x: tl.tensor, loaded: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """Of one row, which is padded with zeros."""
    weights, eps = loaded
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weights


@triton.jit
def _embed(
    slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    prompt_embeddings: tl.tensor,
    vocab_size: tl.tensor,
    values: tl.tensor,
    normed: tl.tensor,
    squares: tl.tensor,
    spare: tl.tensor,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    norm_weight = tl.load(weight + n, n < WIDTH)
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.load(tokens + slot * tokens_stride + tl.load(positions + row), slot >= 0, 0)
    mask, in_vocab = (n < WIDTH) & (slot >= 0), token < vocab_size
    x = tl.load(table + token.to(tl.int64) * WIDTH + n, mask & in_vocab, 0.0).to(tl.float32) * SCALE
    x += tl.load(prompt_embeddings + row * WIDTH + n, mask & ~in_vocab, 0.0).to(tl.float32)
    tl.store(values + row * WIDTH + n, x, n < WIDTH)
    tl.store(normed + row * WIDTH + n, x * norm_weight, n < WIDTH)
    tl.store(squares + row, tl.sum(x * x))
    tl.store(spare + row, 0.0)


@triton.jit
def _add_normed(
    x: tl.tensor,
    other: "tl.tensor | None",  # If there are two branches, each with its norm.
    own_norm: "NormWeights | None",
    other_norm: "NormWeights | None",
    post_norm: NormWeights,
    scale: tl.tensor,
    values: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    squares: tl.tensor,
    old_squares: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    at, mask = row * WIDTH + n, n < WIDTH
    post_weights, weights = load_norm(post_norm, WIDTH), tl.load(weight + n, mask, 0.0)
    if other is not None:
        own_weights, other_weights = load_norm(own_norm, WIDTH), load_norm(other_norm, WIDTH)
    pdl_sync(PDL)
    update = tl.load(x + at, mask, 0.0).to(tl.float32)
    before = tl.load(values + at, mask, 0.0).to(tl.float32)
    if other is not None:
        second = tl.load(other + at, mask, 0.0).to(tl.float32)
        update = rms_norm(update, own_weights, WIDTH) + rms_norm(second, other_weights, WIDTH)
    total = (before + rms_norm(update, post_weights, WIDTH)) * scale
    tl.store(values + at, total, mask)
    tl.store(normed + at, total * weights, mask)
    tl.store(squares + row, tl.sum(total * total))
    tl.store(old_squares + row, 0.0)


@triton.jit
def _gather_rows(
    source: tl.tensor,
    scale: "RowScale | None",
    rows: "tl.tensor | None",
    weight: "tl.tensor | None",
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    index, n = tl.program_id(0), tl.arange(0, PADDED)
    row = (index if rows is None else tl.load(rows + index)).to(tl.int64)
    x = tl.load(source + row * WIDTH + n, n < WIDTH).to(tl.float32)
    if scale is not None:
        x *= row_factors(tl.load(scale.squares + row), scale)
    if weight is not None:
        x *= tl.load(weight + n, n < WIDTH)
    tl.store(out + index * WIDTH + n, x, n < WIDTH)
