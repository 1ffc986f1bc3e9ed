"""Planning a step's attention as a list of work items.

GQA is packed: an item has a query row for each of its tokens and each query head that shares a KV
head. A prefill item is a run of a prompt's tokens. A decode item is one split of the KV (split-KV),
for a stream's token and as many of its drafts as fit in the tile.

Deterministic attention takes the KV in *segments* that begin at fixed positions, and combines them
from first to last. That gives the same bits whether one program has them all, or each is a split.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Card, Policy
from despina.kernels.interface import AttentionParams, Int32Array, Spans
from despina.kernels.work_items import join_drafts

BLOCK_SIZE = 64
BLOCK = tl.constexpr(BLOCK_SIZE)
PREFILL_BM = tl.constexpr(128)  # The most query rows in an item.
LOG2_E = tl.constexpr(math.log2(math.e))
MASK_VALUE = tl.constexpr(-1e30)  # Finite, so that a fully masked block gives no NaN.

# A plan is the numbers of decode and of prefill items, and then those items.
_HEADER_WORDS = tl.constexpr(2)
_ITEM_WORDS = tl.constexpr(6)
_MAX_KV_SPLITS = 64
_MANY_TASKS = 8  # For each SM.
MOST_PER_SM = 2  # Of any `Config.per_sm`.
_MOST_DECODE_TOKENS = 4
_SEGMENT_BLOCKS = 4
MOST_SEGMENTS = 2048  # That are splits in a step, counted once for each of an item's tokens.


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    NUM_KV: tl.constexpr
    GROUP: tl.constexpr
    DIM: tl.constexpr  # Of a value.
    PADDED_DIM: tl.constexpr
    ROTATED: tl.constexpr  # What a key has before its latent. 0 if it has none.
    QUERY_DIM: tl.constexpr  # With its gate.
    GATED: tl.constexpr
    BLOCK_STRIDE: tl.constexpr
    WINDOW: tl.constexpr  # 0 if there is none.
    SCALE: tl.constexpr  # For a softmax in base 2.
    SOFTCAP: tl.constexpr  # On the scores before they are scaled.
    TOKENS: tl.constexpr  # The most in a decode item.
    SEGMENT: tl.constexpr  # Its blocks, or 0.

    @classmethod
    def of(cls, params: AttentionParams, cache: Tensor, policy: Policy) -> Self:
        dim, scale = params.value_dim, params.softmax_scale
        heads = params.num_kv_heads, params.group, dim, padded(dim), params.head_dim - dim
        queries = params.query_width // params.num_heads, params.gated
        scores = params.window or 0, LOG2_E.value * scale, params.cap / scale
        items = decode_tokens(params, policy), _SEGMENT_BLOCKS * policy.deterministic
        return cls(*map(tl.constexpr, (*heads, *queries, cache.stride(0), *scores, *items)))


def decode_tokens(params: AttentionParams, policy: Policy) -> int:
    """Drafts fill the query rows that would be padding."""
    fit = padded(params.group) // params.group if params.value_dim <= 256 else 1
    return min(fit, policy.max_drafts + 1, _MOST_DECODE_TOKENS)


def padded(size: int) -> int:
    """To a size that `tl.dot` takes."""
    return int(max(16, triton.next_power_of_2(size)))


@dataclass(frozen=True, slots=True)
class Config:
    block_m: int
    stages: int  # The block table's load takes some: 5 keeps two KV tiles in flight.
    warps: int = 4
    prefetch: int = 0  # KV blocks prefetched into L2 while the previous kernel runs.
    per_sm: int = 1  # Programs for each SM, which sets how finely decodes are split.
    block_n: int = BLOCK_SIZE  # Keys in each iteration.
    registers: int | None = None  # The most for each thread, so that more programs fit at once.
    one_wave: bool = False  # An SM holds only `per_sm` programs, so one more task doubles the time.

    def tasks_each(self, params: AttentionParams) -> int:
        """For a decode item."""
        return -(-params.group // self.block_m) * params.num_kv_heads


def decode_config(
    card: Card, policy: Policy, params: AttentionParams, decodes: int, decode_only: bool
) -> Config:
    config = _fastest_decode(card, params, decodes, decode_only)
    if policy.deterministic and config.block_n != (block_n := prefill_config(params).block_n):
        return replace(config, block_n=block_n, registers=None)
    return config


def _fastest_decode(card: Card, params: AttentionParams, decodes: int, decode_only: bool) -> Config:
    block_m = padded(params.group)
    if params.value_dim > 256:
        return Config(16, 3, warps=8, block_n=32, one_wave=True)
    # Prefetches come in multiples of 16 bytes, and the least is one key of an fp8 cache.
    prefetch = 2 if card.hopper and params.head_dim % 16 == 0 and not params.latent_dim else 0
    if params.value_dim > 128:
        return Config(min(block_m, 32), 5, prefetch=prefetch, per_sm=2, block_n=32)
    if params.head_dim <= 64 and params.window:  # Short tasks, so many must run at once.
        return Config(block_m, 5, prefetch=prefetch, registers=128 if block_m == 16 else None)
    if decodes * params.num_kv_heads <= 32:  # Latency-bound.
        return Config(block_m, 5, warps=2, prefetch=prefetch, per_sm=2)
    if params.head_dim <= 64:
        return Config(block_m, 7, prefetch=prefetch)
    if decode_only and block_m == 16 and decodes * params.num_kv_heads > _MANY_TASKS * card.num_sms:
        # Each task begins with dependent loads. Four small programs hide them better than two.
        return Config(block_m, 5, block_n=32, registers=128)
    return Config(block_m, 5, prefetch=prefetch)


def prefill_config(params: AttentionParams) -> Config:
    if params.value_dim > 256:
        return Config(16, 3, warps=8, block_n=32)
    return Config(64, 5) if params.value_dim <= 128 else Config(64, 3, block_n=32)


def plan(card: Card, policy: Policy, spans: Spans, params: AttentionParams) -> Int32Array:
    items = np.zeros((len(spans.slots), _ITEM_WORDS.value), np.int32)
    items[:, 0] = spans.counts.cumsum() - spans.counts
    items[:, 1], items[:, 2], items[:, 3], items[:, 5] = *spans, 1
    single = spans.counts == 1
    decodes, prefills = items[single], items[~single]
    if len(decodes):
        if (tokens := decode_tokens(params, policy)) > 1:
            decodes = join_drafts(decodes, tokens)
        lowest = np.maximum(decodes[:, 2] - 2 * policy.max_drafts, 0)  # See `Spans`.
        if policy.deterministic:
            splits = _segments(lowest, decodes[:, 2] + decodes[:, 3], params)
            splits = splits if splits.sum() * tokens <= MOST_SEGMENTS else np.ones_like(splits)
        else:
            config = _fastest_decode(card, params, len(decodes), decode_only=not len(prefills))
            splits = _splits(card, config, lowest, params)
        decodes[:, 5] = splits
        if splits.max() > 1:
            decodes = decodes.repeat(splits, axis=0)
            decodes[:, 4] = _aranges(splits)
    if len(prefills):
        tokens = PREFILL_BM.value // params.group
        runs = -(-prefills[:, 3] // tokens)
        prefills[:, 4] = prefills[:, 2] + prefills[:, 3]
        prefills, skipped = prefills.repeat(runs, axis=0), _aranges(runs) * tokens
        prefills[:, 0] += skipped
        prefills[:, 2] += skipped
        prefills[:, 3] = np.minimum(prefills[:, 3] - skipped, tokens)
        prefills = prefills[np.argsort(-prefills[:, 2], kind="stable")]  # The longest go first.
    header = np.array([len(decodes), len(prefills)], np.int32)
    return np.concatenate([header, decodes.ravel(), prefills.ravel()])


def _splits(
    card: Card, config: Config, positions: Int32Array, params: AttentionParams
) -> Int32Array:
    """How many each decode is cut into, so that there are about as many tasks as programs."""
    blocks = positions // BLOCK_SIZE + 1
    if params.window:
        blocks -= np.maximum(positions + 1 - params.window, 0) // BLOCK_SIZE
    items = config.per_sm * card.num_sms / params.num_kv_heads
    blocks_each = math.ceil(blocks.sum() / items)
    while True:
        splits: Int32Array = np.minimum(-(-blocks // blocks_each), _MAX_KV_SPLITS)
        if not (config.one_wave and len(blocks) <= items < splits.sum()):
            return splits
        blocks_each += 1 + blocks_each // 8


def _segments(positions: Int32Array, ends: Int32Array, params: AttentionParams) -> Int32Array:
    size = _SEGMENT_BLOCKS * BLOCK_SIZE
    skipped = np.maximum(positions + 1 - params.window, 0) // size if params.window else 0
    counts: Int32Array = -(-ends // size) - skipped
    return counts


def _aranges(counts: Int32Array) -> Int32Array:
    """0 to count - 1, for each count in turn."""
    ends = counts.cumsum(dtype=np.int32)
    indices: Int32Array = np.arange(ends[-1], dtype=np.int32) - (ends - counts).repeat(counts)
    return indices


@triton.jit
def decode_items(plan: tl.tensor) -> tl.tuple:
    """Where they are, and how many."""
    return plan + _HEADER_WORDS, tl.load(plan)


@triton.jit
def prefill_items(plan: tl.tensor) -> tl.tuple:
    return plan + _HEADER_WORDS + tl.load(plan) * _ITEM_WORDS, tl.load(plan + 1)


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    """An item's first row, slot, first position and number of tokens, and two more words.

    For a decode, those are its split and the number of splits. For a prefill, the first is the
    number of its sequence's tokens in the KV cache.
    """
    at = items + index * _ITEM_WORDS
    return (
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
    )
