"""The kernels around latent attention: writing its cache, and each head's own projections."""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.attention.work import BLOCK, padded
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.residual import NormWeights, load_norm, rms_norm
from despina.kernels.interface import AttentionParams, Batch, Norm, Projection


def compress(
    launch: Launcher,
    projected: Tensor,
    norms: tuple[Norm | None, Norm],
    params: AttentionParams,
    rope: Tensor,
    cache: Tensor,
    batch: Batch,
) -> Tensor:
    rows, width = len(projected), projected.shape[1] - params.head_dim
    queries, tables = projected.new_empty(rows, width), batch.block_tables
    launch(
        _compress,
        (rows, 2),
        *(projected, queries, cache, rope, *map(NormWeights.of, norms)),
        *(batch.slots, batch.positions, tables, tables.stride(0)),
        QUERY=width,
        ROTATED=params.head_dim - params.latent_dim,
        LATENT=params.latent_dim,
        BLOCK_STRIDE=cache.stride(0),
    )
    return queries


def project_heads(
    launch: Launcher,
    x: Tensor,
    heads: int,
    each: Projection,
    rope: Tensor | None,
    batch: Batch,
    max_rows: int,
) -> Tensor:
    M, N, K = len(x), each.out_features // heads, each.in_features
    rotated = x.shape[1] // heads - K
    if rope is None:  # A mixer's result may be read by another graph than the one that made it.
        out = launch.buffer("expanded", x.dtype, max_rows, heads * N)[:M]
    else:
        out = x.new_empty(M, heads * (rotated + N))
    # With few rows the aim is one iteration, and with many, few reads of x and of the weights.
    block_m, block_n, block_k = (
        (16, 32, 512) if M <= 32 else (64, 64, 64) if M <= 256 else (128, 128, 64)
    )
    launch(
        _project_heads,
        (triton.cdiv(N, block_n) + (rope is not None), heads, triton.cdiv(M, block_m)),
        *(x, each.weight, out, rope, batch.positions, M),
        N=N,
        K=K,
        HEADS=heads,
        ROTATED=rotated,
        BM=block_m,
        BN=block_n,
        BK=min(block_k, padded(K)),
        num_warps=8 if block_m == 128 else 4,
        num_stages=3,
    )
    return out


@triton.jit
def _rotate(
    sources: tl.tensor, targets: tl.tensor, turns: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """RoPE. Each argument is [rows, 1]: where the rows, and their cosines and sines, begin."""
    d = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    mask &= d < WIDTH
    x, turn = tl.load(sources + d, mask, 0.0).to(tl.float32), tl.load(turns + d, mask, 0.0)
    real, imaginary = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    cos, sin = tl.split(tl.reshape(turn, (x.shape[0], x.shape[1] // 2, 2)))
    turned = tl.interleave(real * cos - imaginary * sin, real * sin + imaginary * cos)
    tl.store(targets + d, turned.to(targets.dtype.element_ty), mask)


@triton.jit
def _compress(
    projected: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    rope: tl.tensor,
    query_norm: "NormWeights | None",
    latent_norm: NormWeights,
    slots: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    QUERY: tl.constexpr,
    ROTATED: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program does a row's query, and another its key."""
    row = tl.program_id(0).to(tl.int64)
    source = projected + row * (QUERY + ROTATED + LATENT)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    block = tl.load(block_tables + slot * table_stride + position // BLOCK, slot >= 0, 0)
    latent_weights = load_norm(latent_norm, LATENT)
    if query_norm is not None:
        query_weights = load_norm(query_norm, QUERY)
    pdl_sync(PDL)
    if tl.program_id(1) == 0:
        n = tl.arange(0, triton.next_power_of_2(QUERY))
        query = tl.load(source + n, n < QUERY, 0.0).to(tl.float32)
        if query_norm is not None:
            query = rms_norm(query, query_weights, QUERY)
        tl.store(queries + row * QUERY + n, query, n < QUERY)
    elif slot >= 0:
        key = cache + block.to(tl.int64) * BLOCK_STRIDE + position % BLOCK * (ROTATED + LATENT)
        d, one = tl.arange(0, triton.next_power_of_2(LATENT)), tl.zeros((1, 1), tl.int32)
        latent = tl.load(source + (QUERY + ROTATED) + d, d < LATENT, 0.0).to(tl.float32)
        _rotate(source + QUERY + one, key + one, rope + position * ROTATED + one, one == 0, ROTATED)
        latent = rms_norm(latent, latent_weights, LATENT).to(cache.dtype.element_ty)
        tl.store(key + ROTATED + d, latent, d < LATENT)


@triton.jit(do_not_specialize=["M"])
def _project_heads(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rope: "tl.tensor | None",
    positions: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    HEADS: tl.constexpr,
    ROTATED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `rope`, each head has one more program, which rotates."""
    first_n, head = tl.program_id(0) * BN, tl.program_id(1)
    m, n, k = tl.program_id(2) * BM + tl.arange(0, BM), first_n + tl.arange(0, BN), tl.arange(0, BK)
    heads, is_real = m[:, None].to(tl.int64) * HEADS + head, (m < M)[:, None]
    sources, targets = x + heads * (ROTATED + K), out + heads * (ROTATED + N)
    if first_n < N:
        own, is_output = weight + head * (N * K) + n[:, None] * K, (n < N)[:, None]
        if K <= BK:  # All of its weights can wait in the SM while the previous kernel runs.
            whole = tl.load(own + k[None, :], is_output & (k < K)[None, :], 0.0)
        pdl_sync(PDL)
        acc = tl.zeros((BM, BN), tl.float32)
        for start in range(0, K, BK):
            columns = start + k[None, :]
            xs = tl.load(sources + ROTATED + columns, is_real & (columns < K), 0.0)
            w = whole if K <= BK else tl.load(own + columns, is_output & (columns < K), 0.0)
            acc = tl.dot(xs, w.T, acc)
        tl.store(targets + ROTATED + n[None, :], acc, is_real & (n < N)[None, :])
    elif rope is not None:
        turns = rope + tl.load(positions + m, m < M, 0)[:, None] * ROTATED
        pdl_sync(PDL)
        _rotate(sources, targets, turns, is_real, ROTATED)
