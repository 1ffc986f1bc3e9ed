"""Prompts, in chunks of 64 tokens on the tensor cores.

Let g be the logarithm of the decay from a chunk's start, D[s, t] = exp(g[s] - g[t]) for t <= s, and
S the state before the chunk. With a row for each token in q, k, v and u:

    u = inverse(I + beta * D * (k @ k.T) below the diagonal) @ (beta * (v - exp(g) * k @ S))
    out = exp(g) * q @ S + (D * (q @ k.T)) @ u
    S = exp(g[-1]) * S + k.T @ (exp(g[-1] - g) * u)

Without the delta rule, u = beta * v. The convolution and the square matrices do not depend on S, so
they are made for all chunks at once. Only the scan takes a prompt's chunks in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.recurrent.state import (
    CHUNK,
    PERIOD,
    Inputs,
    Shape,
    State,
    first_channels,
    head_state,
    in_slot,
    load_gates,
    load_item,
    silu,
    true_state,
    unit_length,
)
from despina.kernels.interface import RecurrentWeights

_SPARE_CHUNKS = 4  # Each prompt may end in a short chunk. Beyond these, programs take several.
_MOST_PROMPTS_AT_ONCE = 8
_CONVOLVE_TILE = 32, 8  # Rows, which must cover the taps, and warps.
_SCAN_STAGES = 3


class Chunks(NamedTuple):
    """What the scan reads."""

    convolved: tl.tensor  # [row, channel]
    scores: tl.tensor  # [row, head, token of the chunk], as are the inverses.
    inverses: tl.tensor
    decays: tl.tensor  # [head, row], as are the betas.
    betas: tl.tensor
    MAX_ROWS: tl.constexpr


def prefill(
    launch: Launcher,
    inputs: Inputs,
    weights: RecurrentWeights,
    state: State,
    plan: Tensor,
    out: Tensor,
    shape: Shape,
    max_rows: int,
) -> None:
    rows, heads = len(out), shape.HEADS.value
    convolved = out.new_empty(rows, shape.CHANNELS.value)
    scores = out.new_empty(rows, heads, CHUNK.value)
    inverses = torch.empty_like(scores) if shape.DELTA_RULE else scores
    decays, betas = (launch.buffer(x, torch.float32, heads, max_rows) for x in ("decays", "betas"))
    chunks = Chunks(convolved, scores, inverses, decays, betas, tl.constexpr(max_rows))
    lanes, (block_m, warps) = rows // CHUNK.value + _SPARE_CHUNKS, _CONVOLVE_TILE
    launch(
        _convolve,
        (2 * shape.KEY_HEADS.value + heads, CHUNK.value // block_m, lanes),
        *(inputs, weights, state, plan, convolved, shape),
        BM=block_m,
        num_warps=warps,
        num_stages=1,
    )
    launch(_chunk_matrices, (heads, lanes), inputs, weights, plan, chunks, shape, num_stages=1)
    stage_bytes = 2 * CHUNK.value * (2 * shape.BK.value + 2 * CHUNK.value + shape.STRIP.value)
    launch(
        _scan,
        (heads * shape.STRIPS.value, min(lanes, _MOST_PROMPTS_AT_ONCE)),
        *(weights, state, plan, chunks, out, shape),
        STAGES=max(min((launch.card.shared_bytes - 2**15) // stage_bytes, _SCAN_STAGES), 1),
        num_stages=1,
    )


@triton.jit
def _convolve(
    inputs: Inputs,
    weights: RecurrentWeights,
    state: State,
    plan: tl.tensor,
    convolved: tl.tensor,
    shape: Shape,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A task is BM rows of one head's queries, keys or values."""
    head, num_spans, num_chunks = tl.program_id(0), tl.load(plan + 1), tl.load(plan + 2)
    pdl_sync(PDL)
    for chunk in range(tl.program_id(2), num_chunks, tl.num_programs(2)):
        row, slot, start, length, offset = load_item(plan, num_spans + chunk)
        offset += tl.program_id(1) * BM
        item, t = (row, slot, start, length, offset), offset + tl.arange(0, BM)[:, None]
        out = convolved + (row + t) * shape.CHANNELS
        if head < 2 * shape.KEY_HEADS:
            i = tl.arange(0, shape.BK)[None, :]
            at_key = head * shape.K + i
            key = _convolved(inputs, weights, state, item, t, at_key, i < shape.K, shape)
            if shape.DELTA_RULE:
                key = unit_length(key) * tl.where(head < shape.KEY_HEADS, shape.K**-0.5, 1.0)
            tl.store(out + at_key, key, (t < length) & (i < shape.K))
        else:
            j = tl.arange(0, shape.BV)[None, :]
            first = first_channels(head - 2 * shape.KEY_HEADS, shape)[2]
            value = _convolved(inputs, weights, state, item, t, first + j, j < shape.V, shape)
            tl.store(out + first + j, value, (t < length) & (j < shape.V))


@triton.jit
def _convolved(
    inputs: Inputs,
    weights: RecurrentWeights,
    state: State,
    item: tl.tuple,
    t: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    shape: Shape,
) -> tl.tensor:
    """Only a span's first task reads the ring, so it also leaves the span's last inputs there."""
    row, slot, start, length, offset = item
    x = inputs.projected + row * inputs.STRIDE + channels
    total = tl.load(weights.conv_bias + channels, mask, 0.0) + tl.zeros(t.shape, tl.float32)
    for tap in tl.static_range(shape.TAPS):
        source = t + (tap + 1 - shape.TAPS)
        values = tl.load(x + source * inputs.STRIDE, mask & (source >= 0) & (t < length), 0.0)
        total += values * tl.load(weights.conv + tap * shape.CHANNELS + channels, mask, 0.0)
    if offset == 0:
        ring = in_slot(state.ring, slot, state) + channels
        for tap in tl.static_range(shape.TAPS - 1):
            at = (start + t + 1 + tap) % shape.TAPS * shape.CHANNELS
            values = tl.load(ring + at, mask & (t + (tap + 1 - shape.TAPS) < 0), 0.0)
            total += values * tl.load(weights.conv + tap * shape.CHANNELS + channels, mask, 0.0)
        tl.debug_barrier()
        last = length - 1 - t
        is_kept = mask & (t < shape.TAPS) & (last >= 0)
        values = tl.load(x + last * inputs.STRIDE, is_kept)
        tl.store(ring + (start + last) % shape.TAPS * shape.CHANNELS, values, is_kept)
    return silu(total)


@triton.jit
def _chunk_matrices(
    inputs: Inputs,
    weights: RecurrentWeights,
    plan: tl.tensor,
    chunks: Chunks,
    shape: Shape,
    PDL: tl.constexpr,
) -> None:
    head, num_spans, num_chunks = tl.program_id(0), tl.load(plan + 1), tl.load(plan + 2)
    t = tl.arange(0, CHUNK)
    pdl_sync(PDL)
    for chunk in range(tl.program_id(1), num_chunks, tl.num_programs(1)):
        row, _, _, length, offset = load_item(plan, num_spans + chunk)
        rows, is_token = row + tl.minimum(offset + t, length - 1), offset + t < length
        q, k = _load_keyed(chunks, rows, is_token, head, shape)
        log_decays, beta = load_gates(inputs, weights, rows, head, shape)
        g = tl.cumsum(log_decays, 0)
        tl.store(chunks.decays + head * chunks.MAX_ROWS + rows, g, is_token)
        tl.store(chunks.betas + head * chunks.MAX_ROWS + rows, beta, is_token)
        D = tl.where(t[:, None] >= t[None, :], tl.exp(tl.minimum(g[:, None] - g[None, :], 0)), 0.0)
        squares = (rows[:, None] * shape.HEADS + head) * CHUNK + t[None, :]
        tl.store(chunks.scores + squares, D * tl.dot(q, k.T), is_token[:, None])
        if shape.DELTA_RULE:
            inverse = _inverse(beta[:, None] * D * tl.dot(k, k.T))
            tl.store(chunks.inverses + squares, inverse, is_token[:, None])


@triton.jit
def _inverse(A: tl.tensor) -> tl.tensor:
    """Of I plus what A has below its diagonal, by doubling the inverted blocks on the diagonal.

    Blocks [[P, 0], [C, Q]] have the inverse [[P', 0], [-Q' C P', Q']]. Keys of unit length keep
    every entry within about 1, so fp16 has the range, and three more bits than bf16.
    """
    s, t = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    below = tl.where(s > t, -A, 0.0).to(tl.float16)
    X = tl.where(s == t, 1.0, tl.where((s ^ t) == 1, below, 0.0)).to(tl.float16)
    for level in tl.static_range(1, 6):
        corners = tl.where((s ^ t) >> level == 1, below, 0.0).to(tl.float16)
        X += tl.dot(tl.dot(X, corners).to(tl.float16), X).to(tl.float16)
    return X


@triton.jit
def _load_keyed(
    chunks: Chunks, rows: tl.tensor, is_token: tl.tensor, head: tl.tensor, shape: Shape
) -> tl.tuple:
    """The queries and the keys."""
    i = tl.arange(0, shape.BK)[None, :]
    at_q, at_k, _ = first_channels(head, shape)
    x, mask = (
        chunks.convolved + rows[:, None] * shape.CHANNELS + i,
        is_token[:, None] & (i < shape.K),
    )
    return tl.load(x + at_q, mask, 0.0), tl.load(x + at_k, mask, 0.0)


@triton.jit
def _scan(
    weights: RecurrentWeights,
    state: State,
    plan: tl.tensor,
    chunks: Chunks,
    out: tl.tensor,
    shape: Shape,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A task is a strip of one head's columns, through one prompt.

    S, v, u and the output are transposed here. Each is then the left operand of the next product,
    which may stay in registers.
    """
    head, strip = tl.program_id(0) // shape.STRIPS, tl.program_id(0) % shape.STRIPS
    t = tl.arange(0, CHUNK)
    j = strip * shape.STRIP + tl.arange(0, shape.STRIP)[:, None]
    at_v = first_channels(head, shape)[2]
    dtype: tl.constexpr = out.dtype.element_ty
    num_decodes, num_spans = tl.load(plan), tl.load(plan + 1)
    pdl_sync(PDL)
    for span in range(num_decodes + tl.program_id(1), num_spans, tl.num_programs(1)):
        row, slot, start, length, _ = load_item(plan, span)
        places = head_state(state, slot, head, shape)
        S, cells, is_cell = true_state(places, strip, start % PERIOD, shape)
        for offset in tl.range(0, length, CHUNK, num_stages=STAGES):
            rows, is_token = row + offset + t, offset + t < length
            q, k = _load_keyed(chunks, rows, is_token, head, shape)
            mask = is_token[None, :] & (j < shape.V)
            v = tl.load(chunks.convolved + rows[None, :] * shape.CHANNELS + at_v + j, mask, 0.0)
            g = tl.load(chunks.decays + head * chunks.MAX_ROWS + rows, is_token, 0.0)[None, :]
            beta = tl.load(chunks.betas + head * chunks.MAX_ROWS + rows, is_token, 0.0)[None, :]
            squares = (rows[:, None] * shape.HEADS + head) * CHUNK + t[None, :]
            scores = tl.load(chunks.scores + squares, is_token[:, None], 0.0)
            before, decay = S.to(dtype), tl.exp(g)
            if shape.DELTA_RULE:
                inverse = tl.load(chunks.inverses + squares, is_token[:, None], 0.0)
                u = tl.dot((beta * (v - decay * tl.dot(before, k.T))).to(dtype), inverse.T)
                o = decay * tl.dot(before, q.T)
            else:
                u = beta * v
                o = decay * tl.dot(before, q.T) + tl.load(weights.skip + head) * v
            o = tl.dot(u.to(dtype), scores.T, o)
            tl.store(out + (rows[None, :] * shape.HEADS + head) * shape.V + j, o, mask)
            last = tl.min(g)
            S = tl.dot((u * tl.exp(last - g)).to(dtype), k, S * tl.exp(last))
        tl.store(cells, S, is_cell)
        tl.debug_barrier()
        updates, decays = places[2], places[3]
        pending = tl.arange(0, PERIOD)
        tl.store(updates + pending[None, :] * shape.V + j, 0.0, j < shape.V)
        tl.store(decays + strip * PERIOD + pending, 0.0)
