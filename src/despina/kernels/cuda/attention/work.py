"""Dividing a step's attention into pieces.

A piece has a *line* for each query head of one KV head's group, for each of its tokens. A prompt's
pieces are runs of its tokens. A stream's pieces are parts of its context.
"""

from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl

from despina.kernels.cuda.launch import Card
from despina.kernels.interface import Heads, Int32Array, Spans

BLOCK_SIZE = 64
BLOCK = tl.constexpr(BLOCK_SIZE)
PROMPT_LINES = tl.constexpr(128)  # The most in a piece.
HIDDEN = tl.constexpr(-1e30)  # Finite, so that a block that a line cannot see gives no NaN.

# A plan is the numbers of stream and of prompt pieces, and then those pieces.
_HEADER_WORDS = tl.constexpr(2)
_PIECE_WORDS = tl.constexpr(6)
_MAX_PARTS = 64
_MANY_TASKS = 8  # For each processor.


@dataclass(frozen=True, slots=True)
class Shape:
    lines: int
    stages: int  # The block table takes some of them: 5 keeps two turns under way.
    warps: int = 4
    prefetch: int = 0  # Blocks read into the L2 cache while the kernel before still runs.
    programs: int = 1  # For each processor: how finely the streams' contexts are divided.
    keys: int = BLOCK_SIZE  # Taken in each turn of the loop.
    registers: int | None = None  # The most for each thread, so that more programs fit at once.


def stream_shape(card: Card, heads: Heads, streams: int, decode_only: bool) -> Shape:
    lines = max(16, triton.next_power_of_2(heads.num_query // heads.num_kv))
    # Prefetches come in multiples of 16 bytes, and the least is one key of an fp8 cache.
    prefetch = 2 if card.hopper and heads.dim % 16 == 0 else 0
    if heads.dim > 128:
        return Shape(lines, 1, prefetch=prefetch)
    if streams * heads.num_kv <= 32:  # Bound by latency.
        return Shape(lines, 5, warps=2, prefetch=prefetch, programs=2)
    if heads.dim <= 64:
        return Shape(lines, 7, prefetch=prefetch)
    if decode_only and lines == 16 and streams * heads.num_kv > _MANY_TASKS * card.processors:
        # Each task begins with a chain of loads. Four small programs hide that better than two.
        return Shape(lines, 5, keys=32, registers=128)
    return Shape(lines, 5, prefetch=prefetch)


def prompt_shape(heads: Heads) -> Shape:
    return Shape(PROMPT_LINES.value // 2, 5 if heads.dim <= 128 else 1)


def plan(card: Card, spans: Spans, heads: Heads) -> Int32Array:
    pieces = np.zeros((len(spans.slots), _PIECE_WORDS.value), np.int32)
    pieces[:, 0] = spans.counts.cumsum() - spans.counts
    pieces[:, 1], pieces[:, 2], pieces[:, 3], pieces[:, 5] = *spans, 1
    single = spans.counts == 1
    streams, prompts = pieces[single], pieces[~single]
    if len(streams):
        blocks = streams[:, 2] // BLOCK_SIZE + 1
        shape = stream_shape(card, heads, len(streams), decode_only=not len(prompts))
        programs = shape.programs * card.processors
        blocks_each = -(-int(blocks.sum()) * heads.num_kv // programs)
        streams[:, 5] = parts = np.minimum(-(-blocks // blocks_each), _MAX_PARTS)
        if parts.max() > 1:
            streams = streams.repeat(parts, axis=0)
            streams[:, 4] = _ranks(parts)
    if len(prompts):
        tokens = PROMPT_LINES.value // (heads.num_query // heads.num_kv)
        runs = -(-prompts[:, 3] // tokens)
        prompts[:, 4] = prompts[:, 2] + prompts[:, 3]
        prompts, skipped = prompts.repeat(runs, axis=0), _ranks(runs) * tokens
        prompts[:, 0] += skipped
        prompts[:, 2] += skipped
        prompts[:, 3] = np.minimum(prompts[:, 3] - skipped, tokens)
        prompts = prompts[np.argsort(-prompts[:, 2], kind="stable")]  # The longest go first.
    header = np.array([len(streams), len(prompts)], np.int32)
    return np.concatenate([header, streams.ravel(), prompts.ravel()])


def _ranks(counts: Int32Array) -> Int32Array:
    """0 to count - 1, for each count in turn."""
    ends = counts.cumsum(dtype=np.int32)
    ranks: Int32Array = np.arange(ends[-1], dtype=np.int32) - (ends - counts).repeat(counts)
    return ranks


@triton.jit
def stream_pieces(plan: tl.tensor) -> tl.tuple:
    """Where they are, and how many."""
    return plan + _HEADER_WORDS, tl.load(plan)


@triton.jit
def prompt_pieces(plan: tl.tensor) -> tl.tuple:
    return plan + _HEADER_WORDS + tl.load(plan) * _PIECE_WORDS, tl.load(plan + 1)


@triton.jit
def load_piece(pieces: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Its first row, slot, first position and number of tokens, and two more.

    For a stream those are which part it is, and of how many. For a prompt, the first is how many
    tokens of its sequence the cache holds.
    """
    at = pieces + index * _PIECE_WORDS
    return (
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
    )
