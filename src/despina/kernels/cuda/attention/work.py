"""Planning a step's attention as a list of work items.

GQA is packed: an item has a query row for each of its tokens and each query head that shares a KV
head. A prefill item is a run of a prompt's tokens. A decode item is one split of the KV (split-KV).
"""

import math
from dataclasses import dataclass

import numpy as np
import triton
import triton.language as tl

from despina.kernels.cuda.launch import Card
from despina.kernels.interface import AttentionParams, Int32Array, Spans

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


@dataclass(frozen=True, slots=True)
class Config:
    block_m: int
    stages: int  # The block table's load takes some: 5 keeps two KV tiles in flight.
    warps: int = 4
    prefetch: int = 0  # KV blocks prefetched into L2 while the previous kernel runs.
    per_sm: int = 1  # Programs for each SM, which sets how finely decodes are split.
    block_n: int = BLOCK_SIZE  # Keys in each iteration.
    registers: int | None = None  # The most for each thread, so that more programs fit at once.


def decode_config(card: Card, params: AttentionParams, decodes: int, decode_only: bool) -> Config:
    block_m = max(16, triton.next_power_of_2(params.group))
    # Prefetches come in multiples of 16 bytes, and the least is one key of an fp8 cache.
    prefetch = 2 if card.hopper and params.head_dim % 16 == 0 else 0
    if params.head_dim > 128:
        return Config(block_m, 1, prefetch=prefetch)
    if decodes * params.num_kv_heads <= 32:  # Latency-bound.
        return Config(block_m, 5, warps=2, prefetch=prefetch, per_sm=2)
    if params.head_dim <= 64:
        return Config(block_m, 7, prefetch=prefetch)
    if decode_only and block_m == 16 and decodes * params.num_kv_heads > _MANY_TASKS * card.num_sms:
        # Each task begins with dependent loads. Four small programs hide them better than two.
        return Config(block_m, 5, block_n=32, registers=128)
    return Config(block_m, 5, prefetch=prefetch)


def prefill_config(params: AttentionParams) -> Config:
    return Config(PREFILL_BM.value // 2, 5 if params.head_dim <= 128 else 1)


def plan(card: Card, spans: Spans, params: AttentionParams) -> Int32Array:
    items = np.zeros((len(spans.slots), _ITEM_WORDS.value), np.int32)
    items[:, 0] = spans.counts.cumsum() - spans.counts
    items[:, 1], items[:, 2], items[:, 3], items[:, 5] = *spans, 1
    single = spans.counts == 1
    decodes, prefills = items[single], items[~single]
    if len(decodes):
        blocks = decodes[:, 2] // BLOCK_SIZE + 1
        config = decode_config(card, params, len(decodes), decode_only=not len(prefills))
        programs = config.per_sm * card.num_sms
        blocks_each = -(-int(blocks.sum()) * params.num_kv_heads // programs)
        decodes[:, 5] = splits = np.minimum(-(-blocks // blocks_each), _MAX_KV_SPLITS)
        if splits.max() > 1:
            decodes = decodes.repeat(splits, axis=0)
            decodes[:, 4] = _aranges(splits)
    if len(prefills):
        tokens = PREFILL_BM.value // (params.group)
        runs = -(-prefills[:, 3] // tokens)
        prefills[:, 4] = prefills[:, 2] + prefills[:, 3]
        prefills, skipped = prefills.repeat(runs, axis=0), _aranges(runs) * tokens
        prefills[:, 0] += skipped
        prefills[:, 2] += skipped
        prefills[:, 3] = np.minimum(prefills[:, 3] - skipped, tokens)
        prefills = prefills[np.argsort(-prefills[:, 2], kind="stable")]  # The longest go first.
    header = np.array([len(decodes), len(prefills)], np.int32)
    return np.concatenate([header, decodes.ravel(), prefills.ravel()])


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
