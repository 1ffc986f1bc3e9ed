"""One token of each stream, in one launch: the convolution, the gates, the update and the norm."""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync, prefetch
from despina.kernels.cuda.recurrent.state import (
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

_REGISTERS_PER_SM = 2**16
_PREFETCH = True


def decode(
    launch: Launcher,
    inputs: Inputs,
    weights: RecurrentWeights,
    state: State,
    plan: Tensor,
    out: Tensor,
    shape: Shape,
    *,
    with_norm: bool,
) -> None:
    # S is held in registers. With more threads than a key has values, Triton would have each thread
    # convolve all the values that it multiplies by.
    threads = max(shape.BK.value, 32)
    registers = 168 if shape.BV.value <= 64 else 255
    at_once = _REGISTERS_PER_SM // (threads * registers) * launch.card.num_sms
    launch(
        _recurrent_decode,
        (min(len(out) * shape.HEADS.value, at_once),),
        *(inputs, weights, state, plan, out, shape),
        NORM=with_norm,
        PREFETCH=_PREFETCH and launch.card.hopper and shape.K.value * shape.V.value % 64 == 0,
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
    shape: Shape,
    NORM: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A task is one head of one stream."""
    i, j, t = tl.arange(0, shape.BK), tl.arange(0, shape.BV), tl.arange(0, PERIOD)
    is_key, is_value = i < shape.K, j < shape.V
    num_tasks = tl.load(plan) * shape.HEADS
    for task in range(tl.program_id(0), num_tasks, tl.num_programs(0)):
        stream = task // shape.HEADS
        row, slot, position, _, _ = load_item(plan, stream)
        head, count = task - stream * shape.HEADS, position % PERIOD
        if PREFETCH:
            _prefetch_matrix(state, plan, task + tl.num_programs(0), num_tasks, shape)

        # The previous kernel writes none of the state, so it is read before the wait.
        places = head_state(state, slot, head, shape)
        matrix, keys, updates, decays = places
        is_cell = is_key[:, None] & is_value
        S = tl.load(matrix + i[:, None] * shape.V + j, is_cell, 0.0, eviction_policy="evict_first")
        is_pending = t < count
        past_k = tl.load(keys + t[:, None] * shape.K + i, is_pending[:, None] & is_key, 0.0)
        past_u = tl.load(updates + t[:, None] * shape.V + j, is_pending[:, None] & is_value, 0.0)
        past_g = tl.load(decays + t, is_pending, 0.0)
        g = tl.load(decays + count - 1, count > 0, 0.0)
        ring = in_slot(state.ring, slot, state)
        at_q, at_k, at_v = first_channels(head, shape)
        q_terms = _earlier_taps(weights, ring, position, at_q + i, is_key, shape)
        k_terms = _earlier_taps(weights, ring, position, at_k + i, is_key, shape)
        v_terms = _earlier_taps(weights, ring, position, at_v + j, is_value, shape)
        if NORM:
            gain = tl.load(weights.norm + head * shape.V + j, is_value, 0.0)
        pdl_sync(PDL)

        x = inputs.projected + row * inputs.STRIDE
        new_q = tl.load(x + at_q + i, is_key, 0.0)
        new_k = tl.load(x + at_k + i, is_key, 0.0)
        new_v = tl.load(x + at_v + j, is_value, 0.0)
        if NORM:
            z = tl.load(x + shape.CHANNELS + head * shape.V + j, is_value, 0.0).to(tl.float32)
        log_decay, beta = load_gates(inputs, weights, row, head, shape)
        ring += position % shape.TAPS * shape.CHANNELS
        keeps_key = is_key & (head % (shape.HEADS // shape.KEY_HEADS) == 0)
        tl.store(ring + at_q + i, new_q, keeps_key)
        tl.store(ring + at_k + i, new_k, keeps_key)
        tl.store(ring + at_v + j, new_v, is_value)
        q, k, v = _last_tap(q_terms, new_q), _last_tap(k_terms, new_k), _last_tap(v_terms, new_v)

        g += log_decay
        past = past_k.to(tl.float32), past_u.to(tl.float32) * tl.exp(g - past_g)[:, None]
        if shape.DELTA_RULE:
            q, k = unit_length(q) * shape.K**-0.5, unit_length(k)
            u = beta * (v - _read(k, S, g, past))
            o = _read(q, S, g, past) + tl.sum(q * k) * u
        else:
            u = beta * v
            o = _read(q, S, g, past) + tl.sum(q * k) * u + tl.load(weights.skip + head) * v
        if NORM:
            o *= tl.rsqrt(tl.sum(o * o) / shape.V + weights.eps) * gain * silu(z)
        tl.store(out + (row * shape.HEADS + head) * shape.V + j, o, is_value)

        tl.store(keys + count * shape.K + i, k, is_key)
        tl.store(updates + count * shape.V + j, u, is_value)
        tl.store(decays + tl.arange(0, shape.STRIPS) * PERIOD + count, g)
        if count == PERIOD - 1:
            tl.debug_barrier()
            for strip in range(shape.STRIPS):
                new, cells, is_written = true_state(places, strip, count + 1, shape)
                tl.store(cells, new, is_written)
    pdl_sync(PDL)  # Even with no task.


@triton.jit
def _read(x: tl.tensor, S: tl.tensor, g: tl.tensor, past: tl.tuple) -> tl.tensor:
    """x times the true state, decayed to g."""
    keys, updates = past
    return tl.exp(g) * tl.sum(x[:, None] * S, 0) + tl.sum(tl.sum(keys * x, 1)[:, None] * updates, 0)


@triton.jit
def _earlier_taps(
    weights: RecurrentWeights,
    ring: tl.tensor,
    position: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
    shape: Shape,
) -> tl.tuple:
    """The convolution without the token itself, and that token's weights."""
    total = tl.load(weights.conv_bias + channels, mask, 0.0)
    for tap in tl.static_range(shape.TAPS - 1):
        x = tl.load(ring + (position + 1 + tap) % shape.TAPS * shape.CHANNELS + channels, mask, 0.0)
        total += x * tl.load(weights.conv + tap * shape.CHANNELS + channels, mask, 0.0)
    return total, tl.load(weights.conv + (shape.TAPS - 1) * shape.CHANNELS + channels, mask, 0.0)


@triton.jit
def _last_tap(terms: tl.tuple, x: tl.tensor) -> tl.tensor:
    earlier, weight = terms
    return silu(earlier + weight * x)


@triton.jit
def _prefetch_matrix(
    state: State, plan: tl.tensor, task: tl.tensor, num_tasks: tl.tensor, shape: Shape
) -> None:
    """A later task's S comes into L2, so that memory stays busy while this one computes."""
    PIECE: tl.constexpr = shape.K * shape.V // 16
    _, slot, _, _, _ = load_item(plan, tl.minimum(task, num_tasks - 1) // shape.HEADS)
    matrix, _, _, _ = head_state(state, slot, task % shape.HEADS, shape)
    lane = tl.arange(0, tl.extra.cuda.num_threads())
    prefetch(matrix + lane * PIECE, tl.where((lane < 16) & (task < num_tasks), 4 * PIECE, 0))
