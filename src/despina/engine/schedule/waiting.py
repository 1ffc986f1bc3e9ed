"""The line of sequences that wait for a slot."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator

from despina.engine.schedule.sequences import Sequence


class WaitingLine:
    """In order of priority, lower first, and then of arrival."""

    def __init__(self) -> None:
        self.num_tokens = self._length = 0
        self._queues: dict[int, OrderedDict[Sequence, None]] = {}  # By priority. None is empty.
        self._priorities: list[int] = []  # Their keys, sorted.

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Sequence]:
        for priority in self._priorities:
            yield from self._queues[priority]

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._queues.get(sequence.request.priority, ())

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        """`first` puts it before the others of its priority."""
        if (priority := sequence.request.priority) not in self._queues:
            self._queues[priority] = OrderedDict()
            bisect.insort(self._priorities, priority)
        self._queues[priority][sequence] = None
        self._queues[priority].move_to_end(sequence, last=not first)
        self._length += 1
        self.num_tokens += len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[priority := sequence.request.priority]
        del queue[sequence]
        if not queue:
            del self._queues[priority]
            del self._priorities[bisect.bisect_left(self._priorities, priority)]
        self._length -= 1
        self.num_tokens -= len(sequence.tokens)
