"""Penalties and rules, applied to the logits in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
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

_BLOCK = tl.constexpr(1024)
_IN_PROMPT = tl.constexpr(1 << 30)  # Set in a token's count, beside its uses in the output.
_RULE_WORDS = tl.constexpr(RULE_WORDS)


def apply_penalties(
    launch: Launcher,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    tokens: Tensor,
    settings: Tensor,
) -> None:
    rows, vocab_size = logits.shape
    counts = launch.buffer("token counts", torch.int32, launch.max_samples, vocab_size)
    arguments = logits, slots, positions, tokens, tokens.stride(0), settings, counts, vocab_size
    launch(_apply_penalties, (rows,), *arguments, num_warps=8)


@triton.jit
def _apply_penalties(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    vocab_size: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if slot >= 0:
        history, row_logits = tokens + slot.to(tl.int64) * tokens_stride, logits + row * vocab_size
        _penalise(
            row_logits, history, position, counts + row * vocab_size, vocab_size, settings, slot
        )
        _apply_rules(row_logits, history, position, settings, slot)


@triton.jit
def _penalise(
    logits: tl.tensor,
    history: tl.tensor,
    position: tl.tensor,
    counts: tl.tensor,  # Zero before and after.
    vocab_size: tl.tensor,  # Higher ids in a prompt stand for prompt embeddings.
    settings: tl.tensor,
    slot: tl.tensor,
) -> None:
    repetition = float_setting(settings, slot, REPETITION_PENALTY)
    presence = float_setting(settings, slot, PRESENCE_PENALTY)
    frequency = float_setting(settings, slot, FREQUENCY_PENALTY)
    prompt_len = int_setting(settings, slot, PROMPT_LEN)
    if (repetition != 1) | (presence != 0) | (frequency != 0):
        first = tl.where(repetition != 1, 0, prompt_len)
        for start in range(first, position, _BLOCK):
            at = start + tl.arange(0, _BLOCK)
            token = tl.load(history + at, at < position, vocab_size)
            in_vocab = token < vocab_size
            tl.atomic_add(counts + token, 1, (at >= prompt_len) & in_vocab, sem="relaxed")
            tl.atomic_or(counts + token, _IN_PROMPT, (at < prompt_len) & in_vocab, "relaxed")
        tl.debug_barrier()
        for start in range(first, position, _BLOCK):
            at = start + tl.arange(0, _BLOCK)
            token = tl.load(history + at, at < position, vocab_size)
            # Only the occurrence that gets the token's count applies the penalty.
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
    for start in range(0, num_rules, _BLOCK):
        index = start + tl.arange(0, _BLOCK)
        rule, mask = words + index * _RULE_WORDS, index < num_rules
        length = tl.load(rule + RULE_PREFIX_LEN, mask, 0)
        prefix_end = words + tl.load(rule + RULE_PREFIX_START, mask, 0) + length
        applies = (position < tl.load(rule + RULE_UNTIL, mask, 0)) & (length <= position)
        for back in range(1, tl.minimum(int_setting(settings, slot, LONGEST_PREFIX), position) + 1):
            wanted = tl.load(prefix_end - back, applies & (back <= length), 0)
            applies &= (back > length) | (wanted == tl.load(history + position - back))
        bias = tl.load(rule + RULE_BIAS, mask, 0).to(tl.float32, bitcast=True)
        tl.atomic_add(logits + tl.load(rule + RULE_TOKEN, mask, 0), bias, applies, "relaxed")
