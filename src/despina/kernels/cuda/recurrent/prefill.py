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
_CONVOLVE_ROWS = 32  # At least the taps.
_SCAN_STAGES = 3


class Chunks(NamedTuple):
    """What the scan reads."""

    convolved: tl.tensor  # [row, channel]
    scores: tl.tensor  # [row, head, token of the chunk]: D * (q @ k.T)
    inverses: tl.tensor  # As the scores are, with beta in their columns.
    betas: tl.tensor  # [head, row], as are the next two.
    since_start: tl.tensor  # exp(g)
    until_end: tl.tensor  # exp(g[-1] - g)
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
    betas, since, until = launch.buffer("chunk gates", torch.float32, 3, heads, max_rows)
    chunks = Chunks(convolved, scores, inverses, betas, since, until, tl.constexpr(max_rows))
    lanes = rows // CHUNK.value + _SPARE_CHUNKS
    launch(
        _convolve,
        (2 * shape.KEY_HEADS.value + heads, CHUNK.value // _CONVOLVE_ROWS, lanes),
        *(inputs, weights, state, plan, convolved, shape),
        BM=_CONVOLVE_ROWS,
        num_warps=8,
        num_stages=1,
        maxnreg=80,
    )
    registers = 128 if launch.card.has_wgmma else None  # Four programs then fit on an SM.
    launch(
        _chunk_matrices,
        (heads, lanes),
        inputs,
        weights,
        plan,
        chunks,
        shape,
        num_stages=1,
        maxnreg=registers,
    )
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
    for chunk in tl.range(tl.program_id(2), num_chunks, tl.num_programs(2), disable_licm=True):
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
            at = (start + t + (shape.DRAFTS + 1 + tap)) % shape.RING * shape.CHANNELS
            values = tl.load(ring + at, mask & (t + (tap + 1 - shape.TAPS) < 0), 0.0)
            total += values * tl.load(weights.conv + tap * shape.CHANNELS + channels, mask, 0.0)
        tl.debug_barrier()
        last = length - 1 - t
        is_kept = mask & (t < shape.TAPS) & (last >= 0)
        values = tl.load(x + last * inputs.STRIDE, is_kept)
        tl.store(ring + (start + last) % shape.RING * shape.CHANNELS, values, is_kept)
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
    for chunk in tl.range(tl.program_id(1), num_chunks, tl.num_programs(1), disable_licm=True):
        row, _, _, length, offset = load_item(plan, num_spans + chunk)
        row, count = row + offset, tl.minimum(length - offset, CHUNK)
        is_token = t < count
        q, k = _load_keyed(chunks, row, is_token, head, shape)
        log_decays, beta = load_gates(inputs, weights, row + tl.minimum(t, count - 1), head, shape)
        log_decays = tl.where(is_token, log_decays, 0.0)
        g, gates = tl.cumsum(log_decays, 0), head * chunks.MAX_ROWS + row + t
        tl.store(chunks.since_start + gates, tl.exp(g), is_token)
        tl.store(chunks.until_end + gates, tl.exp(tl.min(g) - g), is_token)
        D = tl.where(t[:, None] >= t[None, :], tl.exp(tl.minimum(g[:, None] - g[None, :], 0)), 0.0)
        tl.store(_square(chunks.scores, row, head, shape), D * tl.dot(q, k.T), is_token[:, None])
        if shape.DELTA_RULE:
            inverse = _inverse(beta[:, None] * D * tl.dot(k, k.T)) * beta[None, :]
            tl.store(_square(chunks.inverses, row, head, shape), inverse, is_token[:, None])
        else:
            tl.store(chunks.betas + gates, beta, is_token)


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
def _square(matrices: tl.tensor, row: tl.tensor, head: tl.tensor, shape: Shape) -> tl.tensor:
    """The addresses of one head's matrix, for the chunk that begins at that row."""
    t = tl.arange(0, CHUNK)
    return matrices + (row * shape.HEADS + head) * CHUNK + (t[:, None] * (shape.HEADS * CHUNK) + t)


@triton.jit
def _load_keyed(
    chunks: Chunks, row: tl.tensor, is_token: tl.tensor, head: tl.tensor, shape: Shape
) -> tl.tuple:
    """The queries and the keys."""
    i, t = tl.arange(0, shape.BK)[None, :], tl.arange(0, CHUNK)[:, None]
    at_q, at_k, _ = first_channels(head, shape)
    x, within = chunks.convolved + row * shape.CHANNELS, t * shape.CHANNELS + i
    mask = is_token[:, None] & (i < shape.K)
    return tl.load(x + at_q + within, mask, 0.0), tl.load(x + at_k + within, mask, 0.0)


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
    for span in tl.range(
        num_decodes + tl.program_id(1), num_spans, tl.num_programs(1), disable_licm=True
    ):
        row, slot, start, length, _ = load_item(plan, span)
        places = head_state(state, slot, head, shape)
        first_pending = places[4] + strip
        S, cells, is_cell = true_state(places, strip, start - tl.load(first_pending), shape)
        for offset in tl.range(0, length, CHUNK, num_stages=STAGES):
            first, count = row + offset, tl.minimum(length - offset, CHUNK)
            is_token, gates = t < count, head * chunks.MAX_ROWS + first
            mask = is_token[None, :] & (j < shape.V)
            q, k = _load_keyed(chunks, first, is_token, head, shape)
            values = chunks.convolved + (first * shape.CHANNELS + at_v)
            v = tl.load(values + (t[:, None] * shape.CHANNELS + j.T), mask.T, 0.0).T
            scores = tl.load(_square(chunks.scores, first, head, shape), is_token[:, None], 0.0)
            since_start = tl.load(chunks.since_start + gates + t, is_token, 0.0)[None, :]
            until_end = tl.load(chunks.until_end + gates + t, is_token, 0.0)[None, :]
            decay = tl.load(chunks.since_start + gates + count - 1)
            before = S.to(dtype)
            if shape.DELTA_RULE:
                at = _square(chunks.inverses, first, head, shape)
                inverse = tl.load(at, is_token[:, None], 0.0).T
                u = tl.dot(v, inverse)
                u = tl.dot((tl.dot(before, k.T) * -since_start).to(dtype), inverse, u)
                o = since_start * tl.dot(before, q.T)
            else:
                u = tl.load(chunks.betas + gates + t, is_token, 0.0)[None, :] * v
                o = since_start * tl.dot(before, q.T) + tl.load(weights.skip + head) * v
            o = tl.dot(u.to(dtype), scores.T, o)
            outputs = out + (first * shape.HEADS + head) * shape.V
            tl.store(outputs + (t[None, :] * (shape.HEADS * shape.V) + j), o, mask)
            S = tl.dot((u * until_end).to(dtype), k, S * decay)
        tl.store(cells, S, is_cell)
        tl.debug_barrier()
        tl.store(first_pending, start + length)
