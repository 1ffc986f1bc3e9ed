"""Dynamic per-token fp8 quantisation of activations (W8A8), which doubles a GEMM's rate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.linear.packed import SLAB
from despina.kernels.cuda.residual import RowScale, row_factors
from despina.kernels.quantised import FP8, FP8_MAX

_FP8_MAX, _SLAB = tl.constexpr(FP8_MAX), tl.constexpr(SLAB)


def quantise_rows(
    launch: Launcher, x: Tensor, scale: RowScale | None, words: int
) -> tuple[Tensor, RowScale]:
    """Scale rows to fp8's range, in the packed weights' K order. The result includes `scale`."""
    (M, K), padded = x.shape, triton.next_power_of_2(words)
    out = x.new_empty(M, 2 * words, dtype=FP8)
    squares, warps = x.new_empty(M, dtype=torch.float64), min(max(padded // 512, 4), 16)
    launch(_quantise_rows, (M,), x, scale, out, squares, K, words, PADDED=padded, num_warps=warps)
    return out, RowScale(squares, 1.0, 0.0, 1.0)


def matmul(launch: Launcher, x: Tensor, weight: Tensor) -> Tensor:
    """An fp8 GEMM by cuBLAS. The output is not scaled yet, so it needs bf16's range."""
    one = launch.one
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


@triton.jit
def _quantise_rows(
    x: tl.tensor,
    scale: "RowScale | None",
    out: tl.tensor,
    squares: tl.tensor,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row, word = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    k = word // _SLAB * (2 * _SLAB) + word % _SLAB
    low = tl.load(x + row * K + k, k < K, 0.0).to(tl.float32)
    high = tl.load(x + row * K + k + _SLAB, k + _SLAB < K, 0.0).to(tl.float32)
    inv_scale = _FP8_MAX / tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), 1e-10)
    # Interleave before converting: ptxas 12.8 miscompiles shifts of converted pairs.
    values, at = tl.interleave(low, high) * inv_scale, tl.arange(0, 2 * PADDED)
    tl.store(out + row * (2 * WORDS) + at, values.to(tl.float8e4nv), at < 2 * WORDS)
    if scale is not None:
        inv_scale /= row_factors(tl.load(scale.squares + row), scale)
    tl.store(squares + row, inv_scale * inv_scale)  # A `RowScale` divides by the root of this.
