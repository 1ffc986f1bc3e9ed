"""The keys by which the prefix cache finds a sequence's blocks."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from despina.kernels.interface import Int32Array


@dataclass(slots=True)
class BlockKeys:
    """A key names a block's tokens together with all that came before them.

    Each method takes a prefix of the one sequence that these keys are for.
    """

    block_size: int
    salt: bytes  # Only sequences with the same salt find each other's blocks.
    media: Mapping[int, bytes] = field(default_factory=dict)  # Digests, by their first position.
    _known: list[bytes] = field(default_factory=list)

    def full(self, prefix: Int32Array) -> list[bytes]:
        """One for each block that the prefix fills."""
        keys, size = self._known, self.block_size
        for index in range(len(keys), count := len(prefix) // size):
            keys.append(
                self._chained(keys[-1] if keys else self.salt, prefix[: (index + 1) * size])
            )
        return keys[:count]

    def last(self, prefix: Int32Array) -> bytes:
        """For the block in which the prefix ends, full or not."""
        key, rest = [self.salt, *self.full(prefix)][-1], len(prefix) % self.block_size
        return self._chained(key, prefix) if rest else key

    def copy(self) -> Self:
        return type(self)(self.block_size, self.salt, self.media, [*self._known])

    def _chained(self, previous: bytes, prefix: Int32Array) -> bytes:
        first = (len(prefix) - 1) // self.block_size * self.block_size
        if self.media:
            previous += b"".join(self.media.get(at, b"") for at in range(first, len(prefix)))
        return hashlib.sha256(previous + prefix[first:].tobytes()).digest()
