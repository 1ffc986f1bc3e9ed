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

CHUNK = 64
HEADER_WORDS, ITEM_WORDS = 3, 5
L2_EPS = 1e-6


def state_shapes(params: RecurrentParams, dtype: torch.dtype) -> StateShapes:
    """The convolution's last inputs, in a ring by position, and S.

    The ring has a spare row, so that a token overwrites nothing that it reads.
    """
    matrices = params.num_heads, params.key_dim, params.value_dim
    return ((params.conv_size, params.channels), dtype), (matrices, torch.float32)


def plan(spans: Spans, _: None = None) -> Int32Array:
    """The numbers of one-token spans, of all spans and of chunks, and then an item for each.

    One-token spans come first, and have no chunks. An item is its span's first row, slot, first
    position and length, and how far into the span it begins.
    """
    items = np.zeros((len(spans.slots), ITEM_WORDS), np.int32)
    items[:, 0] = spans.counts.cumsum() - spans.counts
    items[:, 1], items[:, 2], items[:, 3] = spans
    single = spans.counts == 1
    decodes, prompts = items[single], items[~single]
    counts = -(-prompts[:, 3] // CHUNK)
    chunks = prompts.repeat(counts, axis=0)
    chunks[:, 4] = CHUNK * (np.arange(len(chunks)) - (counts.cumsum() - counts).repeat(counts))
    header = np.array([len(decodes), len(items), len(chunks)], np.int32)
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
    for row, slot, start, count, _ in items.tolist():
        rows = slice(row, row + count)
        convolved = _convolve(inputs[rows], weights, rings[slot], start)
        out[rows] = _scan(convolved, gates[rows], params, weights, matrices[slot])

    def normed(x: Tensor) -> Tensor:
        groups = x.unflatten(1, (-1, params.norm_width))
        return F.rms_norm(groups, [params.norm_width], eps=weights.eps).flatten(1) * weights.norm

    return normed(out) * F.silu(z) if params.delta_rule else normed(out * F.silu(z))


def _convolve(inputs: Tensor, weights: RecurrentWeights, ring: Tensor, start: int) -> Tensor:
    size = len(ring)
    known = torch.cat([ring.roll(-start, 0), inputs])
    ring.copy_(known[-size:].roll(start + len(inputs), 0))
    return F.silu((known[1:].unfold(0, size, 1) * weights.conv.T).sum(-1) + weights.conv_bias)


def _scan(
    convolved: Tensor, gates: Tensor, params: RecurrentParams, weights: RecurrentWeights, S: Tensor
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
    outputs = []
    for q, k, v, decay, beta in zip(queries, keys, values, decays, betas, strict=True):
        S *= decay
        S += k.mT * (beta * (v - k @ S if params.delta_rule else v))
        outputs.append(q @ S + weights.skip[:, None, None] * v)
    return torch.stack(outputs).flatten(1)
