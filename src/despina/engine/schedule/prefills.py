"""Which prompt gets a step's next rows. Plain data.

A lower priority number always goes first. Among equals the oldest does, but a much shorter prompt
may overtake it. Overtaking spends a credit that the oldest earns with each of its own tokens, so
the oldest gets half of the rows at least, and never starves.
"""

from collections.abc import Callable, Iterator
from itertools import count

from despina.engine.schedule.sequences import Sequence
from despina.engine.schedule.waiting import Prefill, WaitingLine

_MUCH_SHORTER = 2  # Times, than what is left of the oldest.

# Gives a waiting sequence a slot, if that leaves room for the first in line, which is the second
# argument. The result is the number of tokens to compute, or 0 if it does not start.
Admit = Callable[[Sequence, Sequence], int]


class PrefillQueue:
    def __init__(self, most_credit: int) -> None:
        self.waiting = WaitingLine()
        self.begun: dict[Sequence, Prefill] = {}  # They have slots, and are partly computed.
        self._arrivals = count(1)
        self._credit = self._most_credit = most_credit  # In tokens.
        self._is_overtaking = False

    @property
    def backlog(self) -> int:
        return self.waiting.num_tokens + sum(each.num_tokens for each in self.begun.values())

    def add(self, sequence: Sequence, num_tokens: int, *, first: bool = False) -> None:
        """`first` puts it before the others of its priority."""
        if not (self.waiting or self.begun):
            self._credit = self._most_credit
        arrival = next(self._arrivals)
        self.waiting.add(Prefill(sequence, -arrival if first else arrival, num_tokens))

    def in_turn(self, admit: Admit) -> Iterator[Sequence]:
        """For one step. Each has a slot and comes once, and `advance` must follow it."""
        passed = set[Prefill]()  # They have had their turn, or cannot start.
        while choice := self._choose(passed):
            prefill, oldest = choice
            sequence = prefill.sequence
            passed.add(prefill)
            if sequence not in self.begun:
                if not (num_tokens := admit(sequence, self.waiting.heads[0].sequence)):
                    continue
                self.begun[sequence] = self.waiting.remove(sequence)
                prefill.num_tokens = num_tokens
            self._is_overtaking = prefill is not oldest
            yield sequence

    def advance(self, sequence: Sequence, num_tokens: int, encoding_rows: int = 0) -> None:
        """So many more of its tokens are in the step, and so many rows' worth of its media."""
        earned = (num_tokens + encoding_rows) * (-1 if self._is_overtaking else 1)
        self._credit = min(self._credit + earned, self._most_credit)
        prefill = self.begun[sequence]
        prefill.num_tokens -= num_tokens
        if not prefill.num_tokens:
            del self.begun[sequence]

    def _choose(self, passed: set[Prefill]) -> tuple[Prefill, Prefill] | None:
        """The next to try, and the oldest that could be tried."""
        heads = self.waiting.heads
        if heads and heads[0] in passed:  # Nobody takes the room that the first in line waits for.
            heads = []
        if not (ready := [each for each in (*self.begun.values(), *heads) if each not in passed]):
            return None
        oldest, shortest = min(ready, key=Prefill.by_age), min(ready, key=Prefill.by_size)
        overtakes = self._credit > 0 and _MUCH_SHORTER * shortest.num_tokens <= oldest.num_tokens
        return shortest if overtakes else oldest, oldest
