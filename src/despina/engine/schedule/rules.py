"""A request's biases, bans and endings, prepared once for all of its samples."""

from collections import defaultdict
from itertools import chain

import numpy as np

from despina.engine.steps import Rules
from despina.kernels.interface import Int32Array
from despina.kernels.sampling import LOGIT_LIMIT, RULE, RULE_WORDS
from despina.protocol.generation import FinishReason, Sampling

_FOREVER = 2**31 - 1


class Endings:
    def __init__(self, sampling: Sampling) -> None:
        self._end_token_ids = set(sampling.end_token_ids)
        self._stops = defaultdict[int, set[bytes]](set)  # By their number of tokens.
        for word in sampling.stop_sequences:
            self._stops[len(word)].add(np.array(word, np.int32).tobytes())
        last = self._end_token_ids.union(word[-1] for word in sampling.stop_sequences)
        self.last_tokens = np.fromiter(last, np.intp)  # Each token that may end a sample, once.

    def reason(self, output: Int32Array) -> FinishReason | None:
        if int(output[-1]) in self._end_token_ids:
            return "end"
        stopped = any(output[-size:].tobytes() in words for size, words in self._stops.items())
        return "stop" if stopped else None


def bans_last(rules: Rules, tokens: Int32Array) -> bool:
    """A sampler chooses a banned token only where it has no other, as a grammar can make it."""
    table, before = rules.words[: rules.num_rules * RULE_WORDS].view(RULE), tokens[:-1]
    own = table[(table["token"] == tokens[-1]) & (table["until"] > len(before))]
    return any(
        np.array_equal(rules.words[start : start + length], before[len(before) - length :])
        for start, length in own[own["bias"] <= -LOGIT_LIMIT][["prefix_start", "prefix_len"]]
    )


def rules_of(sampling: Sampling, prompt_len: int) -> Rules | None:
    biases, banned = sampling.logit_bias, sampling.bad_sequences
    early = sampling.end_token_ids if sampling.min_tokens else []
    if not (count := len(biases) + len(banned) + len(early)):
        return None
    rules, first_early = np.zeros(count, RULE), count - len(early)
    rules["token"] = np.fromiter(chain(biases, (word[-1] for word in banned), early), np.int32)
    rules["bias"], rules["until"] = -np.inf, _FOREVER
    amounts = np.fromiter(biases.values(), float)
    rules["bias"][: len(biases)] = amounts.clip(-LOGIT_LIMIT, LOGIT_LIMIT)
    rules["until"][first_early:] = min(prompt_len + sampling.min_tokens, _FOREVER)
    lengths = rules["prefix_len"]
    lengths[len(biases) : first_early] = [len(word) - 1 for word in banned]
    rules["prefix_start"] = count * RULE_WORDS + lengths.cumsum() - lengths
    prefixes = np.fromiter(chain.from_iterable(word[:-1] for word in banned), np.int32)
    return Rules(np.concatenate([rules.view(np.int32), prefixes]), count, int(lengths.max()))
