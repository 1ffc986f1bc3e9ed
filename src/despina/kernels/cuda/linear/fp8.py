"""Rounding activations to fp8, so that a product with fp8 weights runs at twice the rate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, follow
from despina.kernels.cuda.linear.packed import SLAB
from despina.kernels.cuda.residual import Scale, row_factors
from despina.kernels.quantised import FP8, FP8_MAX

_MOST, _SLAB = tl.constexpr(FP8_MAX), tl.constexpr(SLAB)


def narrow(launch: Launcher, x: Tensor, scale: Scale | None, words: int) -> tuple[Tensor, Scale]:
    """Each row fills fp8's range, and is laid out as a weight's. The new scale includes the old."""
    (rows, depth), padded = x.shape, triton.next_power_of_2(words)
    out = x.new_empty(rows, 2 * words, dtype=FP8)
    squares, warps = x.new_empty(rows, dtype=torch.float64), min(max(padded // 512, 4), 16)
    launch(_narrow, (rows,), x, scale, out, squares, depth, words, PADDED=padded, num_warps=warps)
    return out, Scale(squares, 1.0, 0.0, 1.0)


def multiply(launch: Launcher, x: Tensor, weight: Tensor) -> Tensor:
    """By cuBLAS, and unscaled, so in bf16 for its range."""
    one = launch.one
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


@triton.jit
def _narrow(
    x: tl.tensor,
    scale: "Scale | None",
    out: tl.tensor,
    squares: tl.tensor,
    DEPTH: tl.constexpr,
    WORDS: tl.constexpr,
    PADDED: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    row, word = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    k = word // _SLAB * (2 * _SLAB) + word % _SLAB
    low = tl.load(x + row * DEPTH + k, k < DEPTH, 0.0).to(tl.float32)
    high = tl.load(x + row * DEPTH + k + _SLAB, k + _SLAB < DEPTH, 0.0).to(tl.float32)
    shrink = _MOST / tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), 1e-10)
    # They are joined before they are rounded: ptxas 12.8 miscompiles shifts of rounded pairs.
    values, at = tl.interleave(low, high) * shrink, tl.arange(0, 2 * PADDED)
    tl.store(out + row * (2 * WORDS) + at, values.to(tl.float8e4nv), at < 2 * WORDS)
    if scale is not None:
        shrink /= row_factors(tl.load(scale.squares + row), scale)
    tl.store(squares + row, shrink * shrink)  # A `Scale` divides by the root of this.
