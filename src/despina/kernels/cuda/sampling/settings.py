"""Reading sampling settings within a kernel."""

import numpy as np
import triton
import triton.language as tl

from despina.kernels.sampling import RULE, SETTINGS, SETTINGS_WORDS


def _word(record: np.dtype[np.void], field: str) -> tl.constexpr:
    assert record.fields
    return tl.constexpr(record.fields[field][1] // 4)


TEMPERATURE = _word(SETTINGS, "temperature")
TOP_K = _word(SETTINGS, "top_k")
TOP_P = _word(SETTINGS, "top_p")
MIN_P = _word(SETTINGS, "min_p")
REPETITION_PENALTY = _word(SETTINGS, "repetition_penalty")
PRESENCE_PENALTY = _word(SETTINGS, "presence_penalty")
FREQUENCY_PENALTY = _word(SETTINGS, "frequency_penalty")
PROMPT_LEN = _word(SETTINGS, "prompt_len")
SEED = _word(SETTINGS, "seed")
RULES_ADDRESS = _word(SETTINGS, "rules_address")
NUM_RULES = _word(SETTINGS, "num_rules")
LONGEST_PREFIX = _word(SETTINGS, "longest_prefix")

RULE_TOKEN = _word(RULE, "token")
RULE_BIAS = _word(RULE, "bias")
RULE_UNTIL = _word(RULE, "until")
RULE_PREFIX_LEN = _word(RULE, "prefix_len")
RULE_PREFIX_START = _word(RULE, "prefix_start")

_WORDS = tl.constexpr(SETTINGS_WORDS)


@triton.jit
def int_setting(settings: tl.tensor, slot: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return tl.load(settings + slot * _WORDS + WORD)


@triton.jit
def float_setting(settings: tl.tensor, slot: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return int_setting(settings, slot, WORD).to(tl.float32, bitcast=True)


@triton.jit
def long_setting(settings: tl.tensor, slot: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    low = int_setting(settings, slot, WORD).to(tl.uint32, bitcast=True)
    return int_setting(settings, slot, WORD + 1).to(tl.int64) << 32 | low.to(tl.int64)
