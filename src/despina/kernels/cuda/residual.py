"""The residual stream, whose RMSNorm is split so that it needs no kernel of its own.

Whoever writes the stream multiplies it by the norm's weight, and adds up each row's squares.
Whoever reads it divides its *product* by the root of their mean, which gives the same.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, follow
from despina.kernels.interface import Batch, Norm, Residual


class Scale(NamedTuple):
    """Row i of `Stream.normed` lacks the factor gain / sqrt(squares[i] / width + eps)."""

    squares: Tensor  # fp64, so that the order of the atomic additions does not show.
    width: float
    eps: float
    gain: float


@dataclass(frozen=True, slots=True)
class Stream(Residual):
    scale: Scale
    spare: Tensor  # Zeros, in which the next writer adds up its squares.


def embed(launch: Launcher, batch: Batch, table: Tensor, norm: Norm, max_rows: int) -> Stream:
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
        PADDED=triton.next_power_of_2(width),
    )
    return Stream(values, normed, Scale(squares, float(width), norm.eps, norm.gain), spare)


def picked_rows(launch: Launcher, x: Tensor, scale: Scale | None, rows: Tensor) -> Tensor:
    """With a scale, they are multiplied by the factors that they lack."""
    width = x.shape[1]
    out = x.new_empty(len(rows), width)
    launch(
        _pick_rows, (len(rows),), x, scale, rows, out, width, PADDED=triton.next_power_of_2(width)
    )
    return out


@triton.jit
def row_factors(squares: tl.tensor, scale: Scale) -> tl.tensor:
    return scale.gain * tl.rsqrt(squares.to(tl.float32) / scale.width + scale.eps)


@triton.jit
def _embed(
    slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    table: tl.tensor,
    weight: tl.tensor,
    given: tl.tensor,
    vocab_size: tl.tensor,
    values: tl.tensor,
    normed: tl.tensor,
    squares: tl.tensor,
    spare: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    gains = tl.load(weight + n, n < WIDTH)
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.load(tokens + slot * tokens_stride + tl.load(positions + row), slot >= 0, 0)
    wanted, is_word = (n < WIDTH) & (slot >= 0), token < vocab_size
    x = tl.load(table + token.to(tl.int64) * WIDTH + n, wanted & is_word, 0.0).to(tl.float32)
    x += tl.load(given + row * WIDTH + n, wanted & (token >= vocab_size), 0.0).to(tl.float32)
    tl.store(values + row * WIDTH + n, x, n < WIDTH)
    tl.store(normed + row * WIDTH + n, x * gains, n < WIDTH)
    tl.store(squares + row, tl.sum(x * x))
    tl.store(spare + row, 0.0)


@triton.jit
def _pick_rows(
    source: tl.tensor,
    scale: "Scale | None",
    rows: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    index, n = tl.program_id(0), tl.arange(0, PADDED)
    row = tl.load(rows + index).to(tl.int64)
    x = tl.load(source + row * WIDTH + n, n < WIDTH).to(tl.float32)
    if scale is not None:
        x *= row_factors(tl.load(scale.squares + row), scale)
    tl.store(out + index * WIDTH + n, x, n < WIDTH)
