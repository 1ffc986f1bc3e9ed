"""Penalties and rules, applied to the logits in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, follow
from despina.kernels.cuda.sampling.settings import (
    FREQUENCY_PENALTY,
    LONGEST_PREFIX,
    NUM_RULES,
    PRESENCE_PENALTY,
    PROMPT_LEN,
    REPETITION_PENALTY,
    RULE_BIAS,
    RULE_PREFIX_LEN,
    RULE_PREFIX_START,
    RULE_TOKEN,
    RULE_UNTIL,
    RULES_ADDRESS,
    float_setting,
    int_setting,
    long_setting,
)
from despina.kernels.sampling import RULE_WORDS

_AT_ONCE = tl.constexpr(1024)
_IN_PROMPT = tl.constexpr(1 << 30)  # Set in a token's count, beside its uses in the output.
_RULE_WORDS = tl.constexpr(RULE_WORDS)


def edit(
    launch: Launcher,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    tokens: Tensor,
    settings: Tensor,
) -> None:
    rows, vocab_size = logits.shape
    counts = launch.buffer("token counts", torch.int32, len(settings), vocab_size)
    arguments = logits, slots, positions, tokens, tokens.stride(0), settings, counts, vocab_size
    launch(_edit, (rows,), *arguments, num_warps=8)


@triton.jit
def _edit(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    vocab_size: tl.tensor,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if slot >= 0:
        history, ours = tokens + slot.to(tl.int64) * tokens_stride, logits + row * vocab_size
        _penalise(ours, history, position, counts + row * vocab_size, vocab_size, settings, slot)
        _apply_rules(ours, history, position, settings, slot)


@triton.jit
def _penalise(
    logits: tl.tensor,
    history: tl.tensor,
    position: tl.tensor,
    counts: tl.tensor,  # Zero before and after.
    vocab_size: tl.tensor,  # A prompt's higher ids stand for given embeddings.
    settings: tl.tensor,
    slot: tl.tensor,
) -> None:
    repetition = float_setting(settings, slot, REPETITION_PENALTY)
    presence = float_setting(settings, slot, PRESENCE_PENALTY)
    frequency = float_setting(settings, slot, FREQUENCY_PENALTY)
    prompt_len = int_setting(settings, slot, PROMPT_LEN)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        first = tl.where(repetition != 1, 0, prompt_len)
        for start in range(first, position, _AT_ONCE):
            at = start + tl.arange(0, _AT_ONCE)
            token = tl.load(history + at, at < position, vocab_size)
            is_word = token < vocab_size
            tl.atomic_add(counts + token, 1, (at >= prompt_len) & is_word, sem="relaxed")
            tl.atomic_or(counts + token, _IN_PROMPT, (at < prompt_len) & is_word, "relaxed")
        tl.debug_barrier()
        for start in range(first, position, _AT_ONCE):
            at = start + tl.arange(0, _AT_ONCE)
            token = tl.load(history + at, at < position, vocab_size)
            # Of a token's occurrences, only the one that takes its count goes on.
            count = tl.atomic_xchg(counts + token, 0, token < vocab_size, sem="relaxed")
            taken, uses = (token < vocab_size) & (count != 0), count & (_IN_PROMPT - 1)
            x = tl.load(logits + token, taken, 0.0)
            x = tl.where(x > 0, x / repetition, x * repetition)
            tl.store(
                logits + token, tl.where(uses > 0, x - (presence + frequency * uses), x), taken
            )
        tl.debug_barrier()


@triton.jit
def _apply_rules(
    logits: tl.tensor, history: tl.tensor, position: tl.tensor, settings: tl.tensor, slot: tl.tensor
) -> None:
    words = long_setting(settings, slot, RULES_ADDRESS).to(tl.pointer_type(tl.int32))
    num_rules = int_setting(settings, slot, NUM_RULES)
    for start in range(0, num_rules, _AT_ONCE):
        index = start + tl.arange(0, _AT_ONCE)
        rule, held = words + index * _RULE_WORDS, index < num_rules
        length = tl.load(rule + RULE_PREFIX_LEN, held, 0)
        prefix_end = words + tl.load(rule + RULE_PREFIX_START, held, 0) + length
        applies = (position < tl.load(rule + RULE_UNTIL, held, 0)) & (length <= position)
        for back in range(1, tl.minimum(int_setting(settings, slot, LONGEST_PREFIX), position) + 1):
            wanted = tl.load(prefix_end - back, applies & (back <= length), 0)
            applies &= (back > length) | (wanted == tl.load(history + position - back))
        bias = tl.load(rule + RULE_BIAS, held, 0).to(tl.float32, bitcast=True)
        tl.atomic_add(logits + tl.load(rule + RULE_TOKEN, held, 0), bias, applies, "relaxed")
