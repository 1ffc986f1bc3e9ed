"""GEMV: the GEMM of one row, for a weight so small that the GPU's registers hold all of it.

Such a GEMM is bound by latency. So a program loads its weights while the previous kernel runs, and
after the PDL wait it has only to read x and multiply.

A GEMV that adds to the residual stream triggers the next kernel before its own wait. Gate/up then
loads its weights during attention, which leaves the memory idle. That is safe because a reader of
the stream loads nothing before its wait that any kernel of the step writes.
"""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.epilogues import (
    Epilogue,
    ResidualAdd,
    TileCoords,
    load_columns,
    load_squares,
    scale_rows,
)
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.cuda.residual import RowScale
from despina.kernels.interface import Projection


def matvec(
    launch: Launcher,
    x: Tensor,
    scale: RowScale | None,
    projection: Projection,
    epilogue: Epilogue,
    tile: Tile,
) -> None:
    N, K = projection.weight.shape
    launch(
        _gemv,
        (triton.cdiv(N, tile.block_n),),
        *(x, projection.weight, projection.bias, scale, *epilogue),
        N=N,
        K=K,
        BN=tile.block_n,
        BK=tile.block_k,
        EARLY_TRIGGER=isinstance(epilogue.arguments, ResidualAdd),
        num_warps=tile.warps,
    )


@triton.jit
def _gemv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: "tl.tensor | None",
    scale: "RowScale | None",
    PRELOAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
    arguments: tl.tuple,
    N: tl.constexpr,
    K: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    EARLY_TRIGGER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL and EARLY_TRIGGER:
        tl.extra.cuda.gdc_launch_dependents()
    first_n = tl.program_id(0) * BN
    n, k = first_n + tl.arange(0, BN), tl.arange(0, BK)[None, :]
    at = TileCoords(tl.arange(0, 1), n, first_n, 1, N, n < N)
    rows, weights = weight + tl.minimum(n, N - 1)[:, None] * K, ()
    for start in tl.static_range(0, K, BK):
        loaded = tl.load(rows + start + k, start + k < K, 0.0, eviction_policy="evict_first")
        weights += (loaded,)  # type: ignore[assignment]
    preloaded, biases = PRELOAD(at, arguments), load_columns(bias, at, 0.0)
    pdl_sync(PDL)
    squares, acc = load_squares(scale, at), tl.zeros((BN, BK), tl.float32)
    for start in tl.static_range(0, K, BK):
        # Loaded in the weights' shape, x gets their layout and needs no shared memory.
        xs = tl.load(x + tl.broadcast_to(start + k, (BN, BK)), start + k < K, 0.0)
        acc += weights[start // BK].to(tl.float32) * xs.to(tl.float32)
    result = scale_rows(tl.sum(acc, 1)[None, :], squares, scale) + biases
    EPILOGUE(result, at, arguments, preloaded)
