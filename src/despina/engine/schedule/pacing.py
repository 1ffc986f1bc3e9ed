"""How many prompt tokens a step may carry: a budget of time, not of tokens."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

_STRETCH = 2.0  # With streams running, a step may take this many times a decode-only step,
_UNNOTICED_S = 0.006  # or this long, or as long as an efficient step, if those are more.
# A queue makes steps grow. Longer ones cost less for each row, and shorten everybody's wait.
_BACKLOG_PER_STREAM = 256  # Growth begins beyond so many waiting tokens for each stream,
_SHORT_QUEUE = 2  # or so many waiting sequences,
_MOST_GROWTH = 3.5  # and ends at this many times,
_MOST_GROWTH_WITH_EXPERTS = 5  # or this many in a mixture, which gains more by it.
_MOST_ROWS = 4096  # A larger step costs no less for each row,
_LEAST_EXPERTS_SHARE = 0.15  # unless reading the experts takes over this share of the rows' time.
_CROWD = 8  # Waiting sequences, and at least one
_STREAMS_PER_WAITING = 16  # for so many streams.
_ROOM_FOR_ATTENTION = 1.06
# Where streams take over this share of an efficient step, it grows, or few prompts would fit in it.
_STREAMS_SHARE, _ROOM_FOR_STREAMS = 1 / 8, 1.5
_ARITHMETIC_SHARE = 0.75
_LEAST_CHUNK = 32  # So that prompts never starve.
_LONG_S = 0.005  # A quarter of it is twice what the host needs for a step.
_BUS_SLOWDOWN = 80  # How much longer a block takes to come over PCIe than to be read.


def further_experts(active_share: float, rows: int) -> float:
    """Of the experts that the first row leaves out, the share that the others go to."""
    return 1 - (1 - active_share) ** max(rows - 1, 0)


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """A step takes about max(least_s, rows * row_s), plus its attention, states and experts."""

    least_s: float  # Reading the weights once.
    row_s: float
    pair_s: float  # A prompt token attends to one position.
    context_s: float  # A stream reads one cached position.
    state_s: float = 0.0  # A stream reads its recurrent states.
    efficient_rows: int = 0  # Fewer rows than this cost markedly more each.
    sizes: Sequence[int] = ()  # Ascending: the row counts to which a step is best cut.
    drafter_share: float = 0.0  # Of a decode step, what one pass of the drafter takes.
    catch_up_share: float = 0.0  # Of a decode step, what goes to keeping a draft model's KV.
    # Beside streams, the most rows of a prompt that wants log-probabilities. Each costs a head.
    scored_rows: int = _LEAST_CHUNK
    experts_s: float = 0.0  # In a mixture, reading all the experts that one row does not.
    active_share: float = 1.0  # Of the experts, those that one row goes to.

    def decode_s(self, streams: int, context: int) -> float:
        experts_s = self.experts_s * further_experts(self.active_share, streams)
        return (
            max(self.least_s, streams * self.row_s) + self._reading_s(streams, context) + experts_s
        )

    def is_long(self, streams: int, context: int, rows: int) -> bool:
        return streams > 0 and max(self.decode_s(streams, context), rows * self.row_s) >= _LONG_S

    def draft_s(self, streams: int, context: int) -> float:
        """What one more row adds to a step of decoding."""
        unread = 1 - further_experts(self.active_share, streams)
        experts_s = self.experts_s * unread * self.active_share
        return self.row_s + context / streams * self.context_s + experts_s

    def loaded_tokens(self, streams: int, context: int) -> float:
        """How many tokens' KV may come from host memory during a step."""
        if not (streams and self.context_s):
            return math.inf
        return _STRETCH * self.decode_s(streams, context) / (_BUS_SLOWDOWN * self.context_s)

    def prompt_rows(
        self, streams: int, context: int, backlog: int, position: int, waiting: int = 1
    ) -> int:
        """The rows to spend on prompts beside `streams`, whose lengths add up to `context`.

        `backlog` tokens of `waiting` prompts wait, and the next of them stands at `position`.
        """
        if not streams:
            return backlog
        most_rows = max(_MOST_ROWS, int(self.experts_s / _LEAST_EXPERTS_SHARE / self.row_s))
        most = max(most_rows - streams, streams)
        if self._admits_at_once(streams, waiting):
            return most
        reading_s = self._reading_s(streams, context) + self.experts_s  # A prompt reads them all.
        queue = max(backlog / (_BACKLOG_PER_STREAM * streams), waiting / _SHORT_QUEUE)
        budget_s = self._budget_s(streams, context, reading_s, queue)
        spare_s = budget_s - reading_s - streams * self.row_s
        rows = streams + int(spare_s / (self.row_s + position * self.pair_s))
        if index := bisect.bisect_right(self.sizes, rows):
            rows = self.sizes[index - 1]
        return min(max(rows - streams, _LEAST_CHUNK), most)

    def _budget_s(self, streams: int, context: int, reading_s: float, queue: float) -> float:
        efficient_s = _ROOM_FOR_ATTENTION * self.efficient_rows * self.row_s
        stretched_s = _STRETCH * self.decode_s(streams, context)
        usual_s = max(stretched_s, _UNNOTICED_S, efficient_s + reading_s)
        growth = min(max(queue, 1), _MOST_GROWTH_WITH_EXPERTS if self.experts_s else _MOST_GROWTH)
        is_crowded = streams > _STREAMS_SHARE * self.efficient_rows
        return max(usual_s * growth, (_ROOM_FOR_STREAMS * efficient_s + reading_s) * is_crowded)

    def _reading_s(self, streams: int, context: int) -> float:
        return context * self.context_s + streams * self.state_s

    def _admits_at_once(self, streams: int, waiting: int) -> bool:
        """In a batch that is bound by arithmetic, prompts no longer ride free on the streams.

        Spreading a crowd over many steps would then only make all of it wait.
        """
        is_crowd = waiting >= max(_CROWD, streams / _STREAMS_PER_WAITING)
        reading_s = self.least_s + self.experts_s
        is_large = (streams + waiting) * self.row_s >= _ARITHMETIC_SHARE * reading_s
        return is_crowd and is_large and self.efficient_rows > 0
