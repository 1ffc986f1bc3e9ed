"""Each stream's token and drafts in one launch: convolution, gates, update and norm."""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.recurrent.state import (
    PERIOD,
    Inputs,
    Shape,
    State,
    first_channels,
    head_state,
    in_panels,
    in_slot,
    load_gates,
    load_item,
    silu,
    true_state,
    unit_length,
)
from despina.kernels.interface import RecurrentWeights

_REGISTERS_PER_SM = 2**16


def decode(
    launch: Launcher,
    inputs: Inputs,
    weights: RecurrentWeights,
    state: State,
    plan: Tensor,
    out: Tensor,
    positions: Tensor,
    shape: Shape,
    *,
    with_norm: bool,
) -> None:
    # With more threads than a key has values, Triton would have each thread convolve all the values
    # that it multiplies by.
    threads, num_tasks = max(shape.BK.value, 32), len(out) * shape.HEADS.value
    registers = 168 if shape.BV.value <= 64 else 255  # They hold all of S.
    at_once = _REGISTERS_PER_SM // (threads * registers) * launch.card.num_sms
    launch(
        _recurrent_decode,
        (min(num_tasks, at_once),),
        *(inputs, weights, state, plan, out, positions, shape),
        NORM=with_norm,
        num_warps=threads // 32,
        num_stages=1,
        maxnreg=registers,
    )


@triton.jit
def _recurrent_decode(
    inputs: Inputs,
    weights: RecurrentWeights,
    state: State,
    plan: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    shape: Shape,
    NORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A task is one head of one stream."""
    num_tasks = tl.load(plan) * shape.HEADS
    for task in tl.range(tl.program_id(0), num_tasks, tl.num_programs(0), disable_licm=True):
        stream = task // shape.HEADS
        row, slot, position, tokens, _ = load_item(plan, stream)
        if shape.DRAFTS > 0:
            position = tl.load(positions + row)
        head, ring = task - stream * shape.HEADS, in_slot(state.ring, slot, state)

        # The previous kernel writes none of the state, so it is read before the wait.
        places = head_state(state, slot, head, shape)
        S = _load_panels(places[0], shape.BK, shape, shape.BK)
        count = position - tl.load(places[4]) + 1  # Pending, with this token.
        own = inputs, weights, ring, places, head, out
        _take_token(own, S, row, position, count - 1, 0, shape, NORM, PDL)
        if count >= PERIOD - shape.DRAFTS:  # The next step's token might find no room.
            tl.debug_barrier()
            for strip in range(shape.STRIPS):
                new, cells, is_written = true_state(places, strip, count, shape)
                tl.store(cells, new, is_written)
            tl.store(places[4] + tl.arange(0, shape.STRIPS), position + 1)
            if shape.DRAFTS > 0:
                tl.debug_barrier()
                S, count = _load_panels(places[0], shape.BK, shape, shape.BK), count * 0
        if shape.DRAFTS > 0:
            for draft in tl.range(1, tokens, disable_licm=True):
                tl.debug_barrier()
                at = row + draft, position + draft, count + draft - 1
                _take_token(own, S, at[0], at[1], at[2], draft, shape, NORM, False)
    pdl_sync(PDL)  # Even with no task.


@triton.jit
def _take_token(
    own: tl.tuple,
    S: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    count: tl.tensor,  # Of the tokens that are pending before it.
    earlier_rows: tl.tensor,  # Of its stream, in this step.
    shape: Shape,
    NORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    inputs, weights, ring, places, head, out = own
    _, keys, updates, decays, _ = places
    i, j, t = tl.arange(0, shape.BK), tl.arange(0, shape.BV), tl.arange(0, PERIOD)
    is_key, is_value, is_pending = i < shape.K, j < shape.V, t < count
    past_k = tl.load(keys + t[:, None] * shape.BK + i, is_pending[:, None], 0.0)
    past_u = _load_panels(updates, count, shape, PERIOD)
    past_g = tl.load(decays + t, is_pending, 0.0)
    g = tl.load(decays + count - 1, count > 0, 0.0)
    x = inputs.projected + row * inputs.STRIDE
    at_q, at_k, at_v = first_channels(head, shape)
    earlier = ring, position, x, earlier_rows
    q_terms = _earlier_taps(inputs, weights, earlier, at_q + i, is_key, shape)
    k_terms = _earlier_taps(inputs, weights, earlier, at_k + i, is_key, shape)
    v_terms = _earlier_taps(inputs, weights, earlier, at_v + j, is_value, shape)
    if NORM:
        gain = tl.load(weights.norm + head * shape.V + j, is_value, 0.0)
    pdl_sync(PDL)

    new_q = tl.load(x + at_q + i, is_key, 0.0)
    new_k = tl.load(x + at_k + i, is_key, 0.0)
    new_v = tl.load(x + at_v + j, is_value, 0.0)
    if NORM:
        z = tl.load(x + shape.CHANNELS + head * shape.V + j, is_value, 0.0).to(tl.float32)
    log_decay, beta = load_gates(inputs, weights, row, head, shape)
    ring += position % shape.RING * shape.CHANNELS
    keeps_key = is_key & (head % (shape.HEADS // shape.KEY_HEADS) == 0)
    tl.store(ring + at_q + i, new_q, keeps_key)
    tl.store(ring + at_k + i, new_k, keeps_key)
    tl.store(ring + at_v + j, new_v, is_value)
    q, k, v = _last_tap(q_terms, new_q), _last_tap(k_terms, new_k), _last_tap(v_terms, new_v)

    g += log_decay
    if shape.DELTA_RULE:
        q, k = unit_length(q) * shape.K**-0.5, unit_length(k)
    past = past_k, past_u, tl.exp(g - past_g)
    o = _times_state(q, S, g, past)
    if shape.DELTA_RULE:
        u = beta * (v - _times_state(k, S, g, past))
    else:
        u, o = beta * v, o + tl.load(weights.skip + head) * v
    o += tl.sum(q * k) * u
    if NORM:
        o *= tl.rsqrt(tl.sum(o * o) / shape.V + weights.eps) * gain * silu(z)
    tl.store(out + (row * shape.HEADS + head) * shape.V + j, o, is_value)

    tl.store(keys + count * shape.BK + i, k)
    tl.store(in_panels(updates, count, j, shape), u, is_value)
    tl.store(decays + count, g)


@triton.jit
def _load_panels(matrix: tl.tensor, rows: tl.tensor, shape: Shape, TILE: tl.constexpr) -> tl.tensor:
    """TILE rows, as [panel, column, row]. Only the panels that hold the first `rows` are read."""
    HEIGHT: tl.constexpr = 128 // matrix.dtype.element_ty.primitive_bitwidth
    panel, n = tl.arange(0, TILE // HEIGHT)[:, None], tl.arange(0, shape.BV * HEIGHT)[None, :]
    mask = (panel * HEIGHT < rows) & (n < shape.V * HEIGHT)
    flat = tl.load(
        matrix + panel * (shape.V * HEIGHT) + n, mask, 0.0, eviction_policy="evict_first"
    )
    return tl.reshape(flat, (TILE // HEIGHT, shape.BV, HEIGHT))


@triton.jit
def _times_state(x: tl.tensor, S: tl.tensor, g: tl.tensor, past: tl.tuple) -> tl.tensor:
    """x @ the true state, decayed to g."""
    keys, updates, decays = past
    return tl.exp(g) * _times_panels(x, S) + _times_panels(tl.sum(keys * x, 1) * decays, updates)


@triton.jit
def _times_panels(x: tl.tensor, panels: tl.tensor) -> tl.tensor:
    factors = tl.reshape(x, (panels.shape[0], panels.shape[2]))[:, None, :]
    return tl.sum(tl.sum(factors * panels, 2), 0)


@triton.jit
def _earlier_taps(
    inputs: Inputs,
    weights: RecurrentWeights,
    earlier: tl.tuple,
    channels: tl.tensor,
    mask: tl.tensor,
    shape: Shape,
) -> tl.tuple:
    """The convolution without the token itself, and that token's weights.

    This step's rows are not read from the ring, where another head's program may write them.
    """
    ring, position, own_row, earlier_rows = earlier
    total = tl.load(weights.conv_bias + channels, mask, 0.0)
    for tap in tl.static_range(shape.TAPS - 1):
        back = shape.TAPS - 1 - tap
        source = ring + (position + (shape.RING - back)) % shape.RING * shape.CHANNELS
        if back <= earlier_rows:
            source = own_row - back * inputs.STRIDE
        x = tl.load(source + channels, mask, 0.0)
        total += x * tl.load(weights.conv + tap * shape.CHANNELS + channels, mask, 0.0)
    return total, tl.load(weights.conv + (shape.TAPS - 1) * shape.CHANNELS + channels, mask, 0.0)


@triton.jit
def _last_tap(terms: tl.tuple, x: tl.tensor) -> tl.tensor:
    earlier, weight = terms
    return silu(earlier + weight * x)
