"""How long sequences wait for their tokens, counted a step at a time, and how they end."""

import bisect
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

Ending = Literal["stop", "length", "abort"]  # As vLLM has them.

_TOKEN_BOUNDS_S = [
    round(digit * 10.0**power, 4) for power in range(-3, 2) for digit in (1, 1.5, 2, 3, 5, 7.5)
]
_SEQUENCE_BOUNDS_S = [0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0]
_SEQUENCE_BOUNDS_S += [60.0, 120.0, 240.0, 480.0, 960.0, 1920.0, 7680.0]  # All are vLLM's.
_LENGTH_BOUNDS = [digit * 10.0**power for power in range(6) for digit in (1, 2, 5)]


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.total = bounds, 0.0
        self.counts = [0] * (len(bounds) + 1)  # Up to each bound, and beyond the last.

    def add(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times


class Latencies:
    def __init__(self) -> None:
        self.first_token = Histogram(_TOKEN_BOUNDS_S)
        self.between_tokens = Histogram(_TOKEN_BOUNDS_S)
        self.last_token = Histogram(_SEQUENCE_BOUNDS_S)
        self.prompt_tokens = Histogram(_LENGTH_BOUNDS)
        self.output_tokens = Histogram(_LENGTH_BOUNDS)
        self.endings: dict[str, int] = {"stop": 0, "length": 0, "abort": 0}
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

    def count(self, since: float, prompt_len: int, output_len: int, ending: Ending) -> None:
        """A sequence whose reader has had its last token, or has left."""
        self.endings[ending] += 1
        if ending != "abort":
            self.last_token.add(time.monotonic() - since)
            self.prompt_tokens.add(prompt_len)
            self.output_tokens.add(output_len)

    def ended(self, ids: Iterable[int]) -> None:
        for each in ids:
            self._in_last_step.discard(each)
            self._others.pop(each, None)
