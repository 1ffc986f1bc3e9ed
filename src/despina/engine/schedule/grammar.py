"""Holding a sequence to a grammar."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from threading import Lock

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from despina.protocol.attachments import GRAMMAR_LIMITS, TokenizerSpec
from despina.protocol.generation import FinishReason

NO_TOKEN = (
    "The grammar allows no token that the request's bans, biases and minimum length allow too. "
    "Loosen one of them."
)

_COMPILERS = 4  # So that a slow grammar does not hold up the others.


class GrammarError(Exception):
    """Its message is for the client."""


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher, eos_token_ids: list[int]) -> None:
        self._matcher, self._eos_token_ids = matcher, eos_token_ids
        self._end_token_ids = np.zeros(0, np.int32)

    def copy(self, end_token_ids: NDArray[np.int32]) -> "GrammarMatcher":
        """For one sample, which may also end with these wherever the grammar may."""
        matcher = GrammarMatcher(self._matcher.deep_copy(), self._eos_token_ids)
        matcher._end_token_ids = end_token_ids
        return matcher

    def mask(self) -> NDArray[np.uint8]:
        bits = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint8)
        if self._matcher.is_accepting():
            ends = self._end_token_ids
            np.bitwise_or.at(bits, ends // 8, (1 << ends % 8).astype(np.uint8))
        return bits

    def masks(self, draft_ids: list[int]) -> Iterator[NDArray[np.uint8]]:
        """For the next token, and for the one after each draft, as far as they can be accepted."""
        yield (bits := self.mask())
        ahead = self.copy(self._end_token_ids) if draft_ids else self
        for token in draft_ids:
            if not (bits[token // 8] >> token % 8 & 1 and ahead._matcher.consume_token(token)):
                return
            yield (bits := ahead.mask())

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
        matcher = GrammarMatcher(
            LLMatcher(tokenizer, grammar, log_level=0, limits=limits), tokenizer.eos_tokens
        )
        matcher.mask()  # The first is the slowest, and its copies inherit the work.
        matcher.check()
        return matcher
