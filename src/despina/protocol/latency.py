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
        # Each sequence is in one of the two. Most are in the first, and are counted together.
        self._in_last_step: set[int] = set()
        self._others: dict[int, tuple[Histogram, float]] = {}  # What each awaits, and since when.
        self._last_step_at = 0.0

    def submitted(self, ids: Iterable[int], since: float) -> None:
        self._others.update(dict.fromkeys(ids, (self.first_token, since)))

    def arrived(self, ids: Iterable[int]) -> None:
        """Each gained a token."""
        now, gained, steady = time.monotonic(), set(ids), self._in_last_step
        left_out = steady - gained
        steady -= left_out
        self._others.update(dict.fromkeys(left_out, (self.between_tokens, self._last_step_at)))
        self.between_tokens.add(now - self._last_step_at, len(steady))
        joined = self._others.keys() & (gained - steady)
        for (histogram, since), times in Counter(map(self._others.pop, joined)).items():
            histogram.add(now - since, times)
        steady |= joined
        self._last_step_at = now

    def ended(self, ids: Iterable[int]) -> None:
        for each in ids:
            self._in_last_step.discard(each)
            self._others.pop(each, None)
