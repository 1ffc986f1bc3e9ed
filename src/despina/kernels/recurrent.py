"""Recurrent layers, Gated DeltaNet and Mamba-2: what all backends share, and their definition.

A short causal convolution and SiLU give each token's queries, keys and values (Mamba's C, B and x).
Each head keeps a [key_dim, value_dim] state S, which a token updates and reads:

    dt = softplus(a + dt_bias)
    S *= exp(rate * dt)
    u = sigmoid(b) * (v - k @ S)    by the delta rule, or else dt * v
    S += outer(k, u)
    out = q @ S + skip * v

With the delta rule, q and k have unit length, and each head's output is normed and then gated.
Without it, the output is gated first, and the heads that share a key are normed together.

A stream may go on from any of its drafts. So states are kept by position, and what a rejected
draft left is overwritten.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.interface import (
    Batch,
    Int32Array,
    RecurrentParams,
    RecurrentWeights,
    Spans,
    StateShapes,
)
from despina.kernels.work_items import join_drafts

CHUNK = 64
HEADER_WORDS, ITEM_WORDS = 3, 5
L2_EPS = 1e-6


def state_shapes(params: RecurrentParams, dtype: torch.dtype) -> StateShapes:
    """The convolution's last inputs, in a ring by position, and S.

    The ring has spare rows, so that a token and its drafts overwrite nothing that they read. The
    S before a position is at `position % (max_drafts + 1)`.
    """
    ring = params.conv_size + params.max_drafts, params.channels
    matrices = params.max_drafts + 1, params.num_heads, params.key_dim, params.value_dim
    return (ring, dtype), (matrices, torch.float32)


def plan(spans: Spans, max_drafts: int = 0) -> Int32Array:
    """The numbers of decodes, of decodes and prompts, and of chunks, and then an item for each.

    A decode is one token and its drafts, and has no chunks. An item is a first row, a slot, a first
    position and a length, and how far into those a chunk begins.
    """
    items = np.zeros((len(spans.slots), ITEM_WORDS), np.int32)
    items[:, 0] = spans.counts.cumsum() - spans.counts
    items[:, 1], items[:, 2], items[:, 3] = spans
    single = spans.counts == 1
    decodes, prompts = items[single], items[~single]
    decodes = join_drafts(decodes, max_drafts + 1) if max_drafts else decodes
    counts = -(-prompts[:, 3] // CHUNK)
    chunks = prompts.repeat(counts, axis=0)
    chunks[:, 4] = CHUNK * (np.arange(len(chunks)) - (counts.cumsum() - counts).repeat(counts))
    header = np.array([len(decodes), len(decodes) + len(prompts), len(chunks)], np.int32)
    return np.concatenate([header, decodes.ravel(), prompts.ravel(), chunks.ravel()])


def recur(
    projected: Tensor,
    gates: Tensor,
    params: RecurrentParams,
    weights: RecurrentWeights,
    state: tuple[Tensor, ...],
    batch: Batch,
) -> Tensor:
    """`Backend.recur` in PyTorch, token by token."""
    inputs, z = projected.split([params.channels, params.width], dim=1)
    items = batch.work[HEADER_WORDS:].view(-1, ITEM_WORDS)[: int(batch.work[1])]
    (rings, matrices), out = state, torch.empty_like(z)
    for row, slot, _, count, _ in items.tolist():
        rows, start = slice(row, row + count), int(batch.positions[row])
        convolved = _convolve(inputs[rows], weights, rings[slot], start)
        out[rows] = _scan(convolved, gates[rows], params, weights, matrices[slot], start)

    def normed(x: Tensor) -> Tensor:
        groups = x.unflatten(1, (-1, params.norm_width))
        return F.rms_norm(groups, [params.norm_width], eps=weights.eps).flatten(1) * weights.norm

    return normed(out) * F.silu(z) if params.delta_rule else normed(out * F.silu(z))


def _convolve(inputs: Tensor, weights: RecurrentWeights, ring: Tensor, start: int) -> Tensor:
    size, taps = len(ring), len(weights.conv)
    known = torch.cat([ring.roll(-start, 0), inputs])
    ring.copy_(known[-size:].roll(start + len(inputs), 0))
    windows = known[size + 1 - taps :].unfold(0, taps, 1)
    return F.silu((windows * weights.conv.T).sum(-1) + weights.conv_bias)


def _scan(
    convolved: Tensor,
    gates: Tensor,
    params: RecurrentParams,
    weights: RecurrentWeights,
    matrices: Tensor,
    start: int,
) -> Tensor:
    heads, keyed = params.num_heads, params.channels - params.width
    qk = convolved[:, :keyed].unflatten(1, (2, -1, 1, params.key_dim))
    if params.delta_rule:
        qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
        qk[:, 0] *= params.key_dim**-0.5
    queries, keys = qk.repeat_interleave(heads // params.num_key_heads, dim=2).unbind(1)
    values = convolved[:, keyed:].unflatten(1, (heads, 1, -1))
    dt = F.softplus(gates[:, :heads] + weights.dt_bias)
    decays = (weights.rate * dt).exp()[..., None, None]
    betas = (gates[:, heads:].sigmoid() if params.delta_rule else dt)[..., None, None]
    outputs, tokens = [], zip(queries, keys, values, decays, betas, strict=True)
    for position, (q, k, v, decay, beta) in enumerate(tokens, start):
        S = matrices[position % len(matrices)] * decay
        S += k.mT * (beta * (v - k @ S if params.delta_rule else v))
        matrices[(position + 1) % len(matrices)] = S
        outputs.append(q @ S + weights.skip[:, None, None] * v)
    return torch.stack(outputs).flatten(1)
