"""Incremental detokenisation.

Each token stands for fixed bytes when it follows other text. So a continuation is those bytes,
joined and read as UTF-8: no earlier text is decoded again, and how the tokens were grouped on
arrival cannot change the result.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(0x100)) - set(_PRINTABLE))
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class _Memo(dict[int, bytes]):
    """Filled on demand, so that start-up does not pay for the whole vocabulary."""

    def __init__(self, compute: Callable[[int], bytes]) -> None:
        self._compute = compute

    def __missing__(self, token_id: int) -> bytes:
        data = self[token_id] = self._compute(token_id)
        return data


class Vocabulary:
    """What each token adds to a text. An id that the tokenizer lacks adds nothing."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._decoder = backend.decoder
        steps = _steps(json.loads(self._decoder.__getstate__())) if self._decoder else set()
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        self._added = backend.get_added_tokens_decoder()
        self.special_ids: dict[str, int] = {
            token.content: token_id for token_id, token in self._added.items() if token.special
        }
        self.added_ids = {token.content: token_id for token_id, token in self._added.items()}
        self.all_bytes = _Memo(self._bytes_of)
        self.plain_bytes = _Memo(self._bytes_of)  # Special tokens add nothing.
        self.plain_bytes.update(dict.fromkeys(self.special_ids.values(), b""))
        self._keeping: dict[frozenset[str], _Memo] = {frozenset(): self.plain_bytes}

    def bytes_keeping(self, kept: frozenset[str]) -> Mapping[int, bytes]:
        """As `plain_bytes`, but for those special tokens, which divide a chat reply."""
        if kept not in self._keeping:
            table = self._keeping[kept] = _Memo(self._bytes_of)
            table.update({each: b"" for text, each in self.special_ids.items() if text not in kept})
        return self._keeping[kept]

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Finds special tokens in a text."""
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def label(self, token_id: int) -> str:
        """A token as shown beside its log-probability. Parts of characters are spelled out."""
        data = self.all_bytes[token_id]
        try:
            return data.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _bytes_of(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if self._byte_level:
            try:
                spelt = bytes(map(_BYTE_OF_CHAR.__getitem__, piece))
            except KeyError:
                return piece.encode()
            return piece.encode() if token_id in self._added else spelt
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        # Decoders strip a space from the start of a text, so put something there.
        text: str = self._decoder.decode(["a", piece]) if self._decoder else f"a {piece}"
        return text[1:].encode()


class Detokenizer:
    """The text that follows `prompt`, in whole characters.

    The bytes of a character that is never completed are never returned.
    """

    __slots__ = ("_bytes_of", "_unfinished")

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        *,
        skip_special_tokens: bool,
        kept: frozenset[str] = frozenset(),
    ) -> None:
        table = vocabulary.bytes_keeping(kept) if skip_special_tokens else vocabulary.all_bytes
        self._bytes_of = table.__getitem__
        self._unfinished = b""
        self.add(prompt[-3:])  # A prompt of ids may end up to three bytes into a character.

    def shows(self, token_id: int) -> bool:
        return bool(self._bytes_of(token_id))

    def add(self, token_ids: Iterable[int]) -> str:
        data = self._unfinished + b"".join(map(self._bytes_of, token_ids))
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text


def _steps(decoder: dict[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_steps, decoder.get("decoders", ())))
