"""LayerNorm, with the bias and the residual add that come before it."""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.interface import LayerNorm


def add_layer_norm(
    launch: Launcher, x: Tensor, bias: Tensor | None, residual: Tensor, norm: LayerNorm, out: Tensor
) -> Tensor:
    rows, width = residual.shape
    launch(
        _add_layer_norm,
        (rows,),
        *(x, bias, residual, norm.weight, norm.bias, norm.eps, out, width),
        PADDED=triton.next_power_of_2(width),
        KEEPS_SUM=out is not residual,
    )
    return out


@triton.jit
def _add_layer_norm(
    x: tl.tensor,
    bias: "tl.tensor | None",
    residual: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    KEEPS_SUM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    n = tl.arange(0, PADDED)
    at, mask = tl.program_id(0).to(tl.int64) * WIDTH + n, n < WIDTH
    weights, shifts = tl.load(norm_weight + n, mask, 0.0), tl.load(norm_bias + n, mask, 0.0)
    pdl_sync(PDL)
    total = tl.load(x + at, mask, 0.0).to(tl.float32) + tl.load(residual + at, mask, 0.0)
    if bias is not None:
        total += tl.load(bias + n, mask, 0.0)
    if KEEPS_SUM:
        tl.store(residual + at, total, mask)
    centred = tl.where(mask, total - tl.sum(total) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + at, normed * weights + shifts, mask)
