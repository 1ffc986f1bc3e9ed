"""Holding a sequence to a grammar."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, lru_cache
from threading import Lock
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par, get_bitmask_shape

from despina.engine.steps import Bitmask, Masks
from despina.kernels.interface import Int32Array
from despina.protocol.attachments import GRAMMAR_LIMITS, TokenizerSpec
from despina.protocol.generation import FinishReason

NO_TOKEN = (
    "The grammar allows no token that the request's bans, biases and minimum length allow too. "
    "Loosen one of them."
)

_COMPILERS = 4  # So that a slow grammar does not hold up the others.
_MASK_THREADS = 4


class GrammarError(Exception):
    """Its message is for the client."""


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._matcher, self._vocab_size, self._eos_token_ids = matcher, vocab_size, eos_token_ids
        self._end_token_ids = np.zeros(0, np.int32)

    def copy(self, end_token_ids: Int32Array) -> "GrammarMatcher":
        """For one sample, which may also end with these wherever the grammar may."""
        matcher = GrammarMatcher(self._matcher.deep_copy(), self._vocab_size, self._eos_token_ids)
        matcher._end_token_ids = end_token_ids
        return matcher

    def advance(self, token: int) -> FinishReason | None:
        matcher = self._matcher
        self.check()
        if matcher.is_accepting() and (
            token in self._eos_token_ids or token in self._end_token_ids
        ):
            return "end"
        if not matcher.consume_token(token):
            if "max is" in matcher.get_error():
                raise GrammarError(
                    "The grammar has too many choices at one point. The limit is about 2,000 "
                    "optional properties in an object, or 8,000 alternatives in a rule."
                )
            raise GrammarError(NO_TOKEN)
        return "stop" if matcher.is_stopped() else None

    def check(self) -> None:
        if error := self._matcher.get_error():
            raise GrammarError(f"The grammar cannot be followed: {error.splitlines()[0][:300]}")


class Constrained(NamedTuple):
    matcher: GrammarMatcher
    sample: int  # In the step. Those after its drafts follow it.
    draft_ids: list[int]


def bitmasks(sequences: list[Constrained]) -> Masks:
    """For each one's next token, then for the tokens after the first drafts, and so on.

    A sequence drops out at a draft that its grammar bans, since no later one can be accepted.
    """
    are_copies = False
    while sequences:
        words = _compute_bitmask([each.matcher for each in sequences])
        yield Bitmask(np.array([each.sample for each in sequences], np.int32), words)
        further = []
        for at, (matcher, sample, draft_ids) in enumerate(sequences):
            if draft_ids and words[at, draft_ids[0] // 32] >> draft_ids[0] % 32 & 1:
                ahead = matcher if are_copies else matcher.copy(matcher._end_token_ids)
                if ahead._matcher.consume_token(draft_ids[0]):
                    further.append(Constrained(ahead, sample + 1, draft_ids[1:]))
        sequences, are_copies = further, True


def _compute_bitmask(matchers: list[GrammarMatcher]) -> Int32Array:
    words = np.empty(get_bitmask_shape(len(matchers), matchers[0]._vocab_size), np.int32)
    places = [(each._matcher, at) for at, each in enumerate(matchers)]
    fill_next_token_bitmask_par(_executor(), places, words)
    for at, each in enumerate(matchers):
        if each._matcher.is_accepting():
            ends = each._end_token_ids
            np.bitwise_or.at(words[at], ends // 32, 1 << ends % 32)
    return words


@cache
def _executor() -> LLExecutor:
    return LLExecutor(min(len(os.sched_getaffinity(0)), _MASK_THREADS))


class Compiler:
    """Works in threads, which llguidance lets run beside the steps."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_COMPILERS)
        self._tokenizers: dict[bytes, LLTokenizer] = {}
        self._building = Lock()
        self._matcher_for = lru_cache(maxsize=64)(self._compile)

    def submit(self, grammar: str, tokenizer_spec: TokenizerSpec) -> Future[GrammarMatcher]:
        return self._threads.submit(self._prepare, grammar, tokenizer_spec)

    def _prepare(self, grammar: str, tokenizer_spec: TokenizerSpec) -> GrammarMatcher:
        with self._building:
            if tokenizer_spec.digest not in self._tokenizers:
                try:
                    self._tokenizers[tokenizer_spec.digest] = LLTokenizer(
                        tokenizer_spec.tokenizer_json,
                        self._vocab_size,
                        tokenizer_spec.eos_token_ids or None,
                    )
                except ValueError as error:
                    raise GrammarError(f"Grammars do not suit this tokenizer: {error}") from None
        return self._matcher_for(grammar, tokenizer_spec.digest)

    def _compile(self, grammar: str, tokenizer_spec: bytes) -> GrammarMatcher:
        tokenizer, limits = self._tokenizers[tokenizer_spec], LLParserLimits(**GRAMMAR_LIMITS)
        compiled = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        compiled.compute_bitmask()  # The first is the slowest, and its copies inherit the work.
        matcher = GrammarMatcher(compiled, tokenizer.vocab_size, tokenizer.eos_tokens)
        matcher.check()
        return matcher
