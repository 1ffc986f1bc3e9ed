"""Gated DeltaNet and Mamba-2, token by token. kernels/recurrent.py has their definition.

A head's state stays in the core's cache through a prompt, and the arithmetic is little beside
the projections'. So there are no chunks, and a token has the same bits however a prompt is cut.
"""

import math
from typing import NamedTuple

from torch import Tensor

from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.recording import scratch
from despina.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    Vector,
    claim,
    exp,
    fma,
    lane_sum,
    load_first,
    splat,
    stack_floats,
    store_first,
)
from despina.kernels.interface import Batch, RecurrentParams, RecurrentWeights
from despina.kernels.recurrent import HEADER_WORDS, ITEM_WORDS, L2_EPS

_LEAST_LOG_DECAY = -60.0  # Below it the state is dropped, which spares the slow denormals.


def recur(
    projected: Tensor,
    gates: Tensor,
    params: RecurrentParams,
    weights: RecurrentWeights,
    state: tuple[Tensor, ...],
    batch: Batch,
) -> Tensor:
    rows = len(projected)
    convolved = scratch("convolved", rows, params.channels)
    out = scratch("recurred", rows, params.width)
    job = (
        *(x for each in (projected, gates, *state) for x in (each.data_ptr(), each.stride(0))),
        *(each.data_ptr() for each in (batch.work, batch.positions, convolved, out, *weights[:-1])),
        *(weights.eps, rows, params.num_key_heads, params.num_heads),
        *(params.key_dim, params.value_dim, params.conv_size, params.delta_rule),
        *(params.channels, params.norm_width, params.max_drafts),
    )
    _convolve.launch(*job, parallel=True)
    _scan.launch(*job, parallel=True)
    _gated_norm.launch(*job, parallel=rows > 2)
    return out


class RecurrentJob(NamedTuple):
    projected: Floats
    stride: int
    gates: Floats
    gates_stride: int
    rings: Floats
    ring_stride: int
    matrices: Floats
    matrix_stride: int
    plan: Ints
    positions: Ints
    convolved: Floats
    out: Floats
    conv: Floats  # From here to `eps`, a `RecurrentWeights`.
    conv_bias: Floats
    rate: Floats
    dt_bias: Floats
    skip: Floats
    norm: Floats
    eps: float
    rows: int
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    taps: int
    delta_rule: int
    channels: int
    norm_width: int
    max_drafts: int


@Kernel
def _convolve(shared: Pointer[RecurrentJob]) -> None:
    """A work item is one head's queries, keys or values, through one span."""
    job = shared[0]
    keyed, ring_size = 2 * job.key_heads, job.taps + job.max_drafts
    while True:
        item = claim(shared)
        index, head = item // (keyed + job.heads), item % (keyed + job.heads)
        if index >= job.plan[1]:
            return
        span = job.plan + (HEADER_WORDS + index * ITEM_WORDS)
        first = min(head, keyed) * job.key_dim + max(head - keyed, 0) * job.value_dim
        width = job.key_dim if head < keyed else job.value_dim
        ring = job.rings + (span[1] * job.ring_stride + first)
        for token in range(span[3]):
            row, position = span[0] + token, job.positions[span[0] + token]
            x = job.projected + (row * job.stride + first)
            out = job.convolved + (row * job.channels + first)
            _copy(x, ring + position % ring_size * job.channels, width, 1.0)
            _copy(job.conv_bias + first, out, width, 1.0)
            for tap in range(job.taps):
                source = ring + (position + job.max_drafts + 1 + tap) % ring_size * job.channels
                weights = job.conv + (tap * job.channels + first)
                for at in range(0, width, LANES):
                    left = width - at
                    term = load_first(source + at, left) * load_first(weights + at, left)
                    total = load_first(out + at, left) + term
                    store_first(out + at, left, _silu(total) if tap == job.taps - 1 else total)
            if job.delta_rule and head < keyed:
                squares = _dot(out, out, width) + L2_EPS
                _copy(out, out, width, 1 / math.sqrt(squares * (width if 2 * head < keyed else 1)))


@Kernel
def _scan(shared: Pointer[RecurrentJob]) -> None:
    """A work item is one head, through one span."""
    job = shared[0]
    key_dim, dim, keys = job.key_dim, job.value_dim, job.key_heads * job.key_dim
    update, size, copies = stack_floats(dim), key_dim * dim, job.max_drafts + 1
    while True:
        item = claim(shared)
        index, head = item // job.heads, item % job.heads
        if index >= job.plan[1]:
            return
        span = job.plan + (HEADER_WORDS + index * ITEM_WORDS)
        matrices = job.matrices + (span[1] * job.matrix_stride + head * size)
        for row in range(span[0], span[0] + span[3]):
            S = matrices + job.positions[row] % copies * job.heads * size
            after = matrices + (job.positions[row] + 1) % copies * job.heads * size
            convolved = job.convolved + row * job.channels
            q = convolved + head // (job.heads // job.key_heads) * key_dim
            k, v = q + keys, convolved + (2 * keys + head * dim)
            gates = job.gates + (row * job.gates_stride + head)
            out = job.out + (row * job.heads + head) * dim
            a = gates[0] + job.dt_bias[head]
            dt = max(a, 0.0) + math.log1p(math.exp(-abs(a)))
            log_decay = job.rate[head] * dt
            decay = math.exp(log_decay) if log_decay > _LEAST_LOG_DECAY else 0.0
            _copy(v, update, dim, 1.0)
            beta = dt
            if job.delta_rule:
                beta = 1 / (1 + math.exp(-gates[job.heads]))
                for i in range(key_dim):
                    _add_scaled(S + i * dim, update, dim, -decay * k[i])
            _copy(v, out, dim, job.skip[head])
            for i in range(key_dim):
                cells, key, query = S + i * dim, splat(beta * k[i]), splat(q[i])
                for at in range(0, dim, LANES):
                    left = dim - at
                    kept = load_first(cells + at, left) * decay
                    new = fma(key, load_first(update + at, left), kept)
                    store_first(after + (i * dim + at), left, new)
                    store_first(out + at, left, fma(query, new, load_first(out + at, left)))


@Kernel
def _gated_norm(shared: Pointer[RecurrentJob]) -> None:
    """In place. A work item is a row."""
    job = shared[0]
    width, size = job.heads * job.value_dim, job.norm_width
    while True:
        row = claim(shared)
        if row >= job.rows:
            return
        for first in range(0, width, size):
            x = job.out + (row * width + first)
            z, squares = job.projected + (row * job.stride + job.channels + first), splat(0.0)
            for at in range(0, size, LANES):
                left = size - at
                plain = load_first(x + at, left)
                gated = plain * _silu(load_first(z + at, left))
                measured = plain if job.delta_rule else gated
                squares = fma(measured, measured, squares)
                store_first(x + at, left, gated * load_first(job.norm + (first + at), left))
            _copy(x, x, size, 1 / math.sqrt(lane_sum(squares) / size + job.eps))


@helper
def _silu(x: Vector) -> Vector:
    return x / (1.0 + exp(0.0 - x))


@helper
def _copy(x: Floats, out: Floats, width: int, factor: float) -> None:
    for at in range(0, width, LANES):
        store_first(out + at, width - at, load_first(x + at, width - at) * factor)


@helper
def _add_scaled(x: Floats, out: Floats, width: int, factor: float) -> None:
    for at in range(0, width, LANES):
        left = width - at
        store_first(
            out + at, left, fma(load_first(x + at, left), factor, load_first(out + at, left))
        )


@helper
def _dot(x: Floats, y: Floats, width: int) -> float:
    total = splat(0.0)
    for at in range(0, width, LANES):
        total = fma(load_first(x + at, width - at), load_first(y + at, width - at), total)
    return lane_sum(total)  # type: ignore[no-any-return]
