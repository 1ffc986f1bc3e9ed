"""How long sequences wait for their tokens, counted a step at a time."""

import bisect
import time
from collections import Counter
from collections.abc import Iterable

BOUNDS_S = [
    round(digit * 10.0**power, 4) for power in range(-3, 2) for digit in (1, 1.5, 2, 3, 5, 7.5)
]


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # Up to each bound, and beyond the last.
        self.total_s = 0.0

    def add(self, seconds: float, times: int) -> None:
        self.counts[bisect.bisect_left(BOUNDS_S, seconds)] += times
        self.total_s += seconds * times


class Latencies:
    def __init__(self) -> None:
        self.first_token, self.between_tokens = Histogram(), Histogram()
        self._waiting: dict[int, tuple[Histogram, float]] = {}  # By sequence: for what, since when.

    def submitted(self, ids: Iterable[int], since: float) -> None:
        self._waiting.update(dict.fromkeys(ids, (self.first_token, since)))

    def arrived(self, ids: Iterable[int]) -> None:
        """Each gained a token. Most last did so together, so they are counted together."""
        now, known = time.monotonic(), self._waiting.keys() & ids
        for (histogram, since), times in Counter(map(self._waiting.__getitem__, known)).items():
            histogram.add(now - since, times)
        self._waiting.update(dict.fromkeys(known, (self.between_tokens, now)))

    def ended(self, ids: Iterable[int]) -> None:
        for each in ids:
            self._waiting.pop(each, None)
