"""Gemma 4's per-layer input: its lookup, its norm and its gate, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.residual import NormWeights, load_norm, rms_norm
from despina.kernels.interface import Batch, PerLayerTable


def per_layer_input(
    launch: Launcher, gates: Tensor, projected: Tensor, layer: PerLayerTable, batch: Batch
) -> Tensor:
    out, (rows, width) = torch.empty_like(gates), gates.shape
    launch(
        _per_layer_input,
        (rows,),
        *(gates, projected, projected.stride(0), NormWeights.of(layer.norm), out),
        *(layer.table, layer.table.stride(0), len(layer.table)),
        *(batch.slots, batch.positions, batch.tokens, batch.tokens.stride(0)),
        SLOPE=layer.activation.slope,
        CUBIC=layer.activation.cubic,
        WIDTH=width,
    )
    return out


@triton.jit
def _per_layer_input(
    gates: tl.tensor,
    projected: tl.tensor,
    projected_stride: tl.tensor,
    norm: NormWeights,
    out: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    vocab_size: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, n = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.load(tokens + slot * tokens_stride + tl.load(positions + row), slot >= 0, 0)
    entry = table + tl.where(token < vocab_size, token, 0).to(tl.int64) * table_stride
    own = tl.load(projected + row * projected_stride + n, n < WIDTH, 0.0).to(tl.float32)
    own = rms_norm(own, load_norm(norm, WIDTH), WIDTH) + tl.load(entry + n, n < WIDTH, 0.0).to(
        tl.float32
    )
    pdl_sync(PDL)  # The previous kernel writes only the gates.
    gate = tl.load(gates + row * WIDTH + n, n < WIDTH, 0.0).to(tl.float32)
    gate *= tl.sigmoid(gate * (SLOPE + CUBIC * gate * gate))
    tl.store(out + row * WIDTH + n, gate * own, n < WIDTH)
