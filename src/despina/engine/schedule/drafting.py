"""Which drafts are worth their rows: by n-gram lookup on the host, or from a drafter."""

import numpy as np
from numpy.typing import NDArray

from despina.engine.schedule.pacing import StepCost
from despina.engine.schedule.slot_state import HostSlotState
from despina.kernels.interface import Int32Array
from despina.protocol.generation import EngineInfo, SpeculationInfo

Floats = NDArray[np.float64]

# Drafts that are not known to pay may take this share of the time.
_ALLOWANCE = 0.01

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 15  # A lookup drafts as many tokens as it has matched.
_CANDIDATES = 256  # The latest places of the last token.
_MOST_STREAMS = 32
_MOST_CREDIT_STEPS = 6
_ROWS_ON_TRUST = 3

_PRIOR_RATE, _PRIOR_TRIALS = 0.7, 4.0
_MEMORY = 200  # In trials: an older one counts for little.


def look_up(tokens: Int32Array, skipped: int = 0) -> list[int]:
    """What came after the longest, and then the latest, earlier occurrence of the last tokens.

    It is longer by `skipped`, the number of its tokens that are in a step already.
    """
    places = np.flatnonzero(tokens[:-1] == tokens[-1])[-_CANDIDATES:][::-1]
    if not len(places):
        return []
    back = np.arange(min(_LONGEST_MATCH, len(tokens)))
    before = places[:, None] - back
    lengths = ((tokens[before] == tokens[-1 - back]) & (before >= 0)).cumprod(1).sum(1)
    place, length = places[best := lengths.argmax()], lengths[best]
    if length < _SHORTEST_MATCH:
        return []
    draft_ids: list[int] = np.resize(
        tokens[place + 1 :][: skipped + length], skipped + length
    ).tolist()
    return draft_ids


class Lookup:
    """Lookups are paid for in credit, which is time. They earn what they save, and an allowance."""

    def __init__(self, table: HostSlotState, cost: StepCost, info: EngineInfo) -> None:
        assert info.speculation
        self._table, self._cost, self._vocab_size = table, cost, info.vocab_size
        self._settings = info.speculation
        self._credit_s = self._token_s = self._row_s = 0.0

    def propose(self, streams: Int32Array, under_way: dict[int, list[int]]) -> dict[int, list[int]]:
        """By slot. They follow the tokens that a step under way would give, if all went well."""
        table, found = self._table, {}
        rows = self._affordable_rows(streams)
        for slot in streams.tolist():
            if not rows:
                break
            skipped = int(table.assumed(slot)) + 1 - int(table.confirmed[slot])
            ahead = look_up(table.known(slot), skipped)
            earlier = under_way.get(slot, []) if table.unverified[slot] else []
            draft_ids = ahead[skipped:][: min(rows, self._settings.max_drafts)]
            is_words = max(draft_ids, default=self._vocab_size) < self._vocab_size
            if is_words and ahead[:skipped][-1 - len(earlier) : -1] == earlier:
                found[slot], rows = draft_ids, rows - len(draft_ids)
        return found

    def record(self, drafted: Int32Array, accepted: Int32Array) -> None:
        self._credit_s += accepted.sum() * self._token_s - drafted.sum() * self._row_s

    def _affordable_rows(self, streams: Int32Array) -> int:
        cost, count = self._cost, len(streams)
        if not self._settings.adaptive:
            return count * self._settings.max_drafts
        if not 0 < count <= min(_MOST_STREAMS, cost.least_s / cost.row_s):
            return 0
        context = int(self._table.confirmed[streams].sum())
        step_s = cost.decode_s(count, context)
        self._token_s, self._row_s = step_s / count, cost.draft_s(count, context)
        self._credit_s = min(self._credit_s + _ALLOWANCE * step_s, _MOST_CREDIT_STEPS * step_s)
        if self._credit_s < 0:
            return 0
        # A step may grow to a few times its length, so that neighbours do not wait long.
        return _ROWS_ON_TRUST + int(min(self._credit_s, 2 * step_s) / self._row_s)


class DraftLength:
    """How many tokens a drafter makes for each stream: what gives the most tokens a second."""

    def __init__(self, cost: StepCost, settings: SpeculationInfo) -> None:
        self._cost, self._settings = cost, settings
        # By draft: how often all before it were accepted, and how often it was too.
        self._trials = np.full(settings.max_drafts, _PRIOR_TRIALS)
        self._successes = self._trials * _PRIOR_RATE
        self._credit_s = self._towards_trial_s = 0.0

    def pauses(self, streams: int, context: int, spare_rows: int, *, can_draft: bool) -> bool:
        """Whether a draft model sits this step out, since even keeping its KV takes long.

        It runs for as long as its drafts pay for that, or the allowance does.
        """
        if not (self._settings.adaptive and self._cost.catch_up_share):
            return False
        plain_s = self._cost.decode_s(streams, context) * (1 - self._cost.catch_up_share)
        self._credit_s = min(self._credit_s + _ALLOWANCE * plain_s, _MOST_CREDIT_STEPS * plain_s)
        most = min(self._settings.max_drafts, spare_rows // streams)
        if not (can_draft and most):
            return True
        tokens, seconds = self._outcomes(streams, context, most)
        saved_s = float((tokens * plain_s - seconds)[1:].max())
        if saved_s < 0 and self._credit_s < 0:
            return True
        self._credit_s += saved_s
        return False

    def choose(self, streams: int, context: int, spare_rows: int) -> int:
        cost, most = self._cost, min(self._settings.max_drafts, spare_rows // streams)
        if not (self._settings.adaptive and most):
            return most
        tokens, seconds = self._outcomes(streams, context, most)
        best = int((tokens / seconds).argmax())
        # Now and then one more is tried, or its rate could never be seen to rise.
        self._towards_trial_s += _ALLOWANCE * seconds[0] * (best < most)
        if best < most and self._towards_trial_s >= seconds[1] - seconds[0]:
            best, self._towards_trial_s = best + 1, 0.0
        return max(best, 1) if cost.catch_up_share else best  # A draft model drafts, or pauses.

    def record(self, drafted: Int32Array, accepted: Int32Array) -> None:
        index = np.arange(len(self._trials))[:, None]
        trials = ((index < drafted) & (index <= accepted)).sum(1)
        kept = np.exp(-trials / _MEMORY)
        self._trials = kept * self._trials + trials
        self._successes = kept * self._successes + (index < accepted).sum(1)

    def _outcomes(self, streams: int, context: int, most: int) -> tuple[Floats, Floats]:
        """By the number of drafts: the tokens that a stream can expect of a step, and its time."""
        step_s = self._cost.decode_s(streams, context)
        draft_s = self._cost.drafter_share * step_s + streams * self._cost.draft_s(streams, context)
        tokens = np.append(1, self._successes / self._trials).cumprod().cumsum()[: most + 1]
        return tokens, step_s + draft_s * np.arange(most + 1)
