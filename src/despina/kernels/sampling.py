"""How sampling settings are laid out on the device, and the noise that all backends draw.

A token is drawn as the largest `logit / temperature + noise` among those that top-k, top-p and
min-p keep. With Gumbel noise that is an exact sample. The noise depends on the seed, the position
and the token alone, so a sequence's neighbours cannot change it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# One slot's settings, stored as a row of int32 words.
SETTINGS = np.dtype(
    [
        ("temperature", np.float32),  # 0 is greedy.
        ("top_k", np.int32),  # 0 is no limit; otherwise below the vocabulary's size.
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("prompt_len", np.int32),
        ("seed", np.uint64),
        ("rules_address", np.int64),  # Of the slot's entry in `SamplingState.rules`.
        ("num_rules", np.int32),
        ("longest_prefix", np.int32),  # Among the rules.
    ]
)
SETTINGS_WORDS = SETTINGS.itemsize // 4

# "Add `bias` to `token`, at positions below `until`, where the prefix comes just before."
# Logit bias, bad words and the minimum length are all such rules.
RULE = np.dtype(
    [
        ("token", np.int32),
        ("bias", np.float32),
        ("until", np.int32),
        ("prefix_len", np.int32),
        ("prefix_start", np.int32),  # In words, from the start of the slot's rules.
    ]
)
RULE_WORDS = RULE.itemsize // 4

# Logits are clamped to this size, and NaN counts as the lowest, so that a draw always ends.
LOGIT_LIMIT = 1e30


@dataclass(frozen=True, slots=True)
class SamplingState:
    settings: Tensor  # int32 [slot, SETTINGS_WORDS]
    rules: list[Tensor | None]  # For each slot, int32: its rules, then their prefixes.


def gumbel_noise(seed: int, position: int, vocab_size: int) -> NDArray[np.float32]:
    """The noise of every token at one position."""
    first = _mix(_mix(np.array([position], np.uint32)) ^ np.uint32(seed & 0xFFFFFFFF))
    second = _mix(first + np.uint32(seed >> 32) + np.uint32(0x9E3779B9))
    bits = _mix(_mix(np.arange(vocab_size, dtype=np.uint32) ^ first) + second)
    # The winners are the smallest of these, which is where floats are finest.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    noise: NDArray[np.float32] = -np.log(-np.log1p(-uniform))
    return noise


def _mix(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return (bits ^ (bits >> 16)).astype(np.uint32)
