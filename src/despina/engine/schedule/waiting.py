"""The line of sequences that wait for a slot."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from despina.engine.schedule.sequences import Sequence


@dataclass(eq=False, slots=True)
class Prefill:
    """A sequence with tokens to compute before it can decode."""

    sequence: Sequence
    arrival: int  # No two have the same.
    num_tokens: int  # Those that are left. Until it has a slot, this is an estimate.

    def by_age(self) -> tuple[int, ...]:
        return self.sequence.request.priority, self.arrival

    def by_size(self) -> tuple[int, ...]:
        return self.sequence.request.priority, self.num_tokens, self.arrival


class WaitingLine:
    """In order of priority, lower first, and then of arrival."""

    def __init__(self) -> None:
        self.num_tokens = 0  # Whether they are cached or not.
        self._prefills: dict[Sequence, Prefill] = {}
        self._by_age: list[Prefill] = []
        self._by_size: list[Prefill] = []

    def __len__(self) -> int:
        return len(self._prefills)

    def __iter__(self) -> Iterator[Sequence]:
        return (each.sequence for each in self._by_age)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._prefills

    @property
    def heads(self) -> list[Prefill]:
        """The oldest and the shortest of the first priority, if any wait."""
        return self._by_age[:1] + self._by_size[:1]

    def add(self, prefill: Prefill) -> None:
        self._prefills[prefill.sequence] = prefill
        bisect.insort(self._by_age, prefill, key=Prefill.by_age)
        bisect.insort(self._by_size, prefill, key=Prefill.by_size)
        self.num_tokens += len(prefill.sequence.tokens)

    def remove(self, sequence: Sequence) -> Prefill:
        prefill = self._prefills.pop(sequence)
        for line, key in (self._by_age, Prefill.by_age), (self._by_size, Prefill.by_size):
            del line[bisect.bisect_left(line, key(prefill), key=key)]
        self.num_tokens -= len(sequence.tokens)
        return prefill
