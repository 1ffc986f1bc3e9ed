"""A recurrent layer's state on the GPU, and what its kernels share.

In a large batch, reading and writing S takes longer than reading the weights. So decoding writes S
only when `PERIOD` tokens are *pending*. The slot keeps each one's key k, its update u, and the
logarithm g of the decay from when S was written up to that token. After the last of them, n, the
true state is

    exp(g[n]) * S + sum(exp(g[n] - g[t]) * outer(k[t], u[t]) for t <= n)

A prompt always writes S. A draft never gets into it: it stays pending, and a step that begins at an
earlier position overwrites it.

S and the updates are stored in *panels*: [panel, column, row], with as many rows as fill 16 bytes.
A thread then loads and sums a whole column. Sums across warps would take longer than the loads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels import recurrent
from despina.kernels.interface import RecurrentParams, RecurrentWeights, StateShapes

PERIOD = tl.constexpr(16)
CHUNK = tl.constexpr(recurrent.CHUNK)
_HEADER_WORDS = tl.constexpr(recurrent.HEADER_WORDS)
_ITEM_WORDS = tl.constexpr(recurrent.ITEM_WORDS)
_L2_EPS = tl.constexpr(recurrent.L2_EPS)
_STRIP = 64  # The columns of S that one program takes through a prompt: the rows of a WGMMA.


class Shape(NamedTuple):
    KEY_HEADS: tl.constexpr
    HEADS: tl.constexpr
    K: tl.constexpr
    V: tl.constexpr
    TAPS: tl.constexpr
    DELTA_RULE: tl.constexpr
    CHANNELS: tl.constexpr
    BK: tl.constexpr  # K and V, padded.
    BV: tl.constexpr
    STRIP: tl.constexpr
    STRIPS: tl.constexpr
    DRAFTS: tl.constexpr
    RING: tl.constexpr  # Its rows.


class Inputs(NamedTuple):
    projected: Tensor
    gates: Tensor
    STRIDE: tl.constexpr
    GATES_STRIDE: tl.constexpr


class State(NamedTuple):
    """By slot, or else pointers to one slot's ring and to one head's share of the rest."""

    ring: tl.tensor
    matrix: tl.tensor
    keys: tl.tensor
    updates: tl.tensor
    decays: tl.tensor
    first_pending: tl.tensor  # A position. Each strip has a copy, which it reads and then writes.
    SLOT_BYTES: tl.constexpr


def shape_of(params: RecurrentParams) -> Shape:
    dims = params.key_dim, params.value_dim
    block_k, block_v = (max(triton.next_power_of_2(each), 16) for each in dims)
    strip = min(block_v, _STRIP)
    sizes = params.num_key_heads, params.num_heads, *dims, params.conv_size, params.delta_rule
    blocks = block_k, block_v, strip, block_v // strip
    drafts = params.max_drafts, params.conv_size + params.max_drafts
    return Shape(*map(tl.constexpr, (*sizes, params.channels, *blocks, *drafts)))


def state_shapes(params: RecurrentParams, dtype: torch.dtype) -> StateShapes:
    heads, period, shape = params.num_heads, PERIOD.value, shape_of(params)
    ring, _ = recurrent.state_shapes(params, dtype)
    return (
        ring,
        ((heads, shape.BK.value * params.value_dim), torch.float32),
        ((heads, period, shape.BK.value), dtype),
        ((heads, period * params.value_dim), dtype),
        ((heads, period), torch.float32),
        ((heads, shape.STRIPS.value), torch.int32),
    )


@triton.jit
def in_slot(tensor: tl.tensor, slot: tl.tensor, state: State) -> tl.tensor:
    ITEMSIZE: tl.constexpr = tensor.dtype.element_ty.primitive_bitwidth // 8
    return tensor + slot.to(tl.int64) * (state.SLOT_BYTES // ITEMSIZE)


@triton.jit
def in_panels(matrix: tl.tensor, row: tl.tensor, column: tl.tensor, shape: Shape) -> tl.tensor:
    HEIGHT: tl.constexpr = 128 // matrix.dtype.element_ty.primitive_bitwidth
    return matrix + ((row // HEIGHT * shape.V + column) * HEIGHT + row % HEIGHT)


@triton.jit
def head_state(state: State, slot: tl.tensor, head: tl.tensor, shape: Shape) -> tl.tuple:
    """Where its S is, its pending keys, updates and decays, and their first position."""
    return (
        in_slot(state.matrix, slot, state) + head * (shape.BK * shape.V),
        in_slot(state.keys, slot, state) + head * (PERIOD * shape.BK),
        in_slot(state.updates, slot, state) + head * (PERIOD * shape.V),
        in_slot(state.decays, slot, state) + head * PERIOD,
        in_slot(state.first_pending, slot, state) + head * shape.STRIPS,
    )


@triton.jit
def true_state(places: tl.tuple, strip: tl.tensor, count: tl.tensor, shape: Shape) -> tl.tuple:
    """A strip of S with its `count` pending tokens, transposed; its addresses; their mask."""
    matrix, keys, updates, decays, _ = places
    i, t = tl.arange(0, shape.BK)[None, :], tl.arange(0, PERIOD)
    j = strip * shape.STRIP + tl.arange(0, shape.STRIP)[:, None]
    k = tl.load(keys + t[:, None] * shape.BK + i, (t < count)[:, None], 0.0)
    u = tl.load(in_panels(updates, t[None, :], j, shape), j < shape.V, 0.0)
    g = tl.load(decays + t, t < count, 0.0)
    last = tl.min(g)  # Decays only add up.
    cells, is_cell = in_panels(matrix, i, j, shape), j < shape.V
    S = tl.load(cells, is_cell, 0.0) * tl.exp(last)
    decayed = tl.where((t < count)[None, :], u * tl.exp(last - g)[None, :], 0.0)
    return tl.dot(decayed.to(k.dtype), k, S), cells, is_cell


@triton.jit
def load_item(plan: tl.tensor, index: tl.tensor) -> tl.tuple:
    at = plan + _HEADER_WORDS + index * _ITEM_WORDS
    row = tl.load(at).to(tl.int64)
    return row, tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)


@triton.jit
def first_channels(head: tl.tensor, shape: Shape) -> tl.tuple:
    """Of the head's query, key and value."""
    query = head // (shape.HEADS // shape.KEY_HEADS) * shape.K
    KEYS: tl.constexpr = shape.KEY_HEADS * shape.K
    return query, KEYS + query, 2 * KEYS + head * shape.V


@triton.jit
def load_gates(
    inputs: Inputs, weights: RecurrentWeights, rows: tl.tensor, head: tl.tensor, shape: Shape
) -> tl.tuple:
    """The logarithm of the decay, and beta, the factor of the update."""
    at = inputs.gates + rows * inputs.GATES_STRIDE + head
    a = tl.load(at).to(tl.float32) + tl.load(weights.dt_bias + head)
    dt = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    beta = tl.sigmoid(tl.load(at + shape.HEADS).to(tl.float32)) if shape.DELTA_RULE else dt
    return tl.load(weights.rate + head) * dt, beta


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def unit_length(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + _L2_EPS)
