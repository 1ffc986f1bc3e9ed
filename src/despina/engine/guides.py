"""Holding a sequence to a grammar."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from threading import Lock

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from despina.extras import Lexicon
from despina.generation import FinishReason

_COMPILERS = 4  # So that a slow grammar does not hold up the others.


class GrammarFault(Exception):
    """Its message is for the client."""


class Guide:
    def __init__(self, matcher: LLMatcher, eos_token_ids: list[int]) -> None:
        self._matcher, self._eos_token_ids = matcher, eos_token_ids
        self._end_token_ids: list[int] = []

    def copy(self, end_token_ids: list[int]) -> "Guide":
        """For one sample, which may also end with these wherever the grammar may."""
        guide = Guide(self._matcher.deep_copy(), self._eos_token_ids)
        guide._end_token_ids = end_token_ids
        return guide

    def mask(self) -> NDArray[np.uint8]:
        bits = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint8)
        if self._matcher.is_accepting():
            for token in self._end_token_ids:
                bits[token // 8] |= 1 << token % 8
        return bits

    def advance(self, token: int) -> FinishReason | None:
        matcher = self._matcher
        self.check()
        if token in (*self._end_token_ids, *self._eos_token_ids) and matcher.is_accepting():
            return "end"
        if not matcher.consume_token(token):
            raise GrammarFault(
                "The grammar allows no token that the request's bans, biases and minimum length "
                "allow too. Loosen one of them."
            )
        return "stop" if matcher.is_stopped() else None

    def check(self) -> None:
        if error := self._matcher.get_error():
            raise GrammarFault(f"The grammar cannot be followed: {error.splitlines()[0][:300]}")


class Compiler:
    """Works in threads, which llguidance lets run beside the steps."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(_COMPILERS)
        self._tokenizers: dict[bytes, LLTokenizer] = {}
        self._building = Lock()
        self._guide = lru_cache(maxsize=64)(self._compile)

    def submit(self, grammar: str, lexicon: Lexicon) -> Future[Guide]:
        return self._threads.submit(self._prepare, grammar, lexicon)

    def _prepare(self, grammar: str, lexicon: Lexicon) -> Guide:
        with self._building:
            if lexicon.digest not in self._tokenizers:
                try:
                    self._tokenizers[lexicon.digest] = LLTokenizer(
                        lexicon.tokenizer_json, self._vocab_size, lexicon.eos_token_ids or None
                    )
                except ValueError as error:
                    raise GrammarFault(f"Grammars do not suit this tokenizer: {error}") from None
        return self._guide(grammar, lexicon.digest)

    def _compile(self, grammar: str, lexicon: bytes) -> Guide:
        tokenizer, limits = self._tokenizers[lexicon], LLParserLimits(verbose_errors=False)
        guide = Guide(
            LLMatcher(tokenizer, grammar, log_level=0, limits=limits), tokenizer.eos_tokens
        )
        guide.mask()  # The first is the slowest, and its copies inherit the work.
        guide.check()
        return guide
