"""A recurrent layer's launches, and the gated norm that ends them."""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.recurrent.decode import decode
from despina.kernels.cuda.recurrent.prefill import prefill
from despina.kernels.cuda.recurrent.state import Inputs, Shape, State, shape_of, silu
from despina.kernels.interface import Batch, RecurrentParams, RecurrentWeights

_NORM_VALUES = 4096  # For each program.


def recur(
    launch: Launcher,
    projected: Tensor,
    gates: Tensor,
    params: RecurrentParams,
    weights: RecurrentWeights,
    tensors: tuple[Tensor, ...],
    batch: Batch,
    max_rows: int,
) -> Tensor:
    rows, shape = len(projected), shape_of(params)
    out = launch.buffer("recurred", projected.dtype, max_rows, params.width)[:rows]
    inputs = Inputs(projected, gates, *(tl.constexpr(x.stride(0)) for x in (projected, gates)))
    slot_bytes = tensors[0].stride(0) * tensors[0].itemsize  # The same for all.
    arguments = inputs, weights, State._make([*tensors, tl.constexpr(slot_bytes)]), batch.work, out
    is_fused = params.delta_rule and batch.decode_only  # A program must have all that is normed.
    decode(launch, *arguments, batch.positions, shape, with_norm=is_fused)
    if not batch.decode_only:
        prefill(launch, *arguments, shape, max_rows)
    if not is_fused:
        padded = triton.next_power_of_2(params.norm_width)
        block_m = max(_NORM_VALUES // padded, 1)
        launch(
            _gated_norm,
            (params.width // params.norm_width, triton.cdiv(rows, block_m)),
            *(inputs, weights, out, rows, shape),
            WIDTH=params.norm_width,
            BM=block_m,
            BN=padded,
            num_warps=8,
        )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _gated_norm(
    inputs: Inputs,
    weights: RecurrentWeights,
    out: tl.tensor,
    num_rows: tl.tensor,
    shape: Shape,
    WIDTH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In place."""
    rows = (tl.program_id(1) * BM + tl.arange(0, BM)[:, None]).to(tl.int64)
    n = tl.arange(0, BN)[None, :]
    columns, mask = tl.program_id(0) * WIDTH + n, (rows < num_rows) & (n < WIDTH)
    gain = tl.load(weights.norm + columns, n < WIDTH, 0.0)
    pdl_sync(PDL)
    at = out + rows * (shape.HEADS * shape.V) + columns
    x = tl.load(at, mask, 0.0).to(tl.float32)
    z = tl.load(inputs.projected + rows * inputs.STRIDE + shape.CHANNELS + columns, mask, 0.0)
    gated = x * silu(z.to(tl.float32))
    measured = x if shape.DELTA_RULE else gated
    squares = tl.sum(measured * measured, 1, keep_dims=True)
    tl.store(at, gated * tl.rsqrt(squares / WIDTH + weights.eps) * gain, mask)
