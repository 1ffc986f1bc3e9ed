"""Drafting a sequence's next tokens, and verifying the drafts within one step.

Each draft token is a row of its own, and samples the token after it. Sampling noise depends only
on the seed and the position, so such a row draws the very token that a later step would have. The
drafts are kept for as long as they are the ones drawn, so they do not change the output.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from despina.engine.schedule.pacing import StepCost
from despina.engine.schedule.slot_state import HostSlotState
from despina.kernels.interface import Int32Array
from despina.protocol.generation import EngineStats

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 15  # A lookup drafts as many tokens as it has matched.
_CANDIDATES = 256  # The latest places of the last token.
_MOST_STREAMS = 32
# Lookups are paid for in credit, which is time. They earn what they save, and this share of all.
_ALLOWANCE = 0.01
_MOST_CREDIT_STEPS = 6
_ROWS_ON_TRUST = 3


class Draft(NamedTuple):
    slot: int
    base: int  # The sample of the sequence's own row.
    first: int  # That of the first draft token's row. The others follow.
    tokens: list[int]


def look_up(tokens: Int32Array) -> list[int]:
    """What came after the longest, and then the latest, earlier occurrence of the last tokens."""
    places = np.flatnonzero(tokens[:-1] == tokens[-1])[-_CANDIDATES:][::-1]
    if not len(places):
        return []
    back = np.arange(min(_LONGEST_MATCH, len(tokens)))
    before = places[:, None] - back
    lengths = ((tokens[before] == tokens[-1 - back]) & (before >= 0)).cumprod(1).sum(1)
    place, length = places[best := lengths.argmax()], lengths[best]
    if length < _SHORTEST_MATCH:
        return []
    draft_ids: list[int] = np.resize(tokens[place + 1 : place + 1 + length], length).tolist()
    return draft_ids


class Speculator:
    def __init__(
        self, table: HostSlotState, cost: StepCost, stats: EngineStats, *, looks_up: bool
    ) -> None:
        self._table, self._cost, self._stats, self._looks_up = table, cost, stats, looks_up
        self._leads: dict[int, tuple[int, list[int]]] = {}  # By slot: its serial, and drafts.
        self._unverified = False
        self._credit_s = self._token_s = self._row_s = 0.0

    @property
    def needs_outputs(self) -> bool:
        return self._unverified or bool(self._leads)

    def propose(
        self, sampling: Int32Array, spare_rows: int, reserve: Callable[[int, int], int]
    ) -> list[Draft]:
        """`reserve(slot, tokens)` gives the slot blocks for that many, and says what they hold."""
        table, drafts, first = self._table, [], len(sampling)
        for base, slot in enumerate(sampling.tolist()):
            sequence, position = table.running[slot], int(table.computed[slot])
            draft_ids = sequence.request.draft
            if draft_ids is None:
                serial, draft_ids = self._leads.get(slot, (-1, []))
                if serial != table.serial[slot] or position != table.confirmed[slot]:
                    continue
            count = 0 if sequence.matcher else min(len(draft_ids), spare_rows)
            end = min(position + count, int(table.limit[slot]) - 1)
            count = min(end, reserve(slot, end)) - position
            drafts.append(Draft(slot, base, first, draft_ids[:count]))
            first, spare_rows = first + count, spare_rows - count
        self._leads, self._unverified = {}, self._unverified or bool(drafts)
        return drafts

    def verify(self, drafts: list[Draft], token_ids: Int32Array) -> list[list[int]]:
        """The samples to keep: for each first draft that was right, each second, and so on."""
        table, self._unverified = self._table, False
        rounds: list[list[int]] = []
        for slot, base, first, draft_ids in drafts:
            drawn, right = [token_ids[base], *token_ids[first : first + len(draft_ids)]], 0
            while right < len(draft_ids) and drawn[right] == draft_ids[right]:
                if right == len(rounds):
                    rounds.append([])
                rounds[right].append(first + right)
                right += 1
            sequence = table.running[slot]
            table.computed[slot] += right
            if sequence.request.draft is None:
                self._credit_s += right * self._token_s - len(draft_ids) * self._row_s
            else:
                table.limit[slot] = table.computed[slot] + 1
            table.decoding[slot] = table.computed[slot] + 1 < table.limit[slot]
            self._stats.draft_tokens += len(draft_ids)
            self._stats.accepted_draft_tokens += right
            if sequence.measures:
                sequence.measures.total_draft_tokens += len(draft_ids)
                sequence.measures.total_accepted_draft_tokens += right
        return rounds

    def look_ahead(self) -> None:
        """After each step's tokens have been taken in."""
        table, cost = self._table, self._cost
        has_paid, self._leads = bool(self._leads), {}  # For the pause, in which this step ended.
        streams = len(table.running)
        if not (self._looks_up and 0 < streams <= min(_MOST_STREAMS, cost.least_s / cost.row_s)):
            return
        context = int(table.confirmed[table.decoding].sum())
        step_s = cost.decode_s(streams, context)
        self._token_s = step_s / streams
        self._row_s = cost.draft_s(streams, context)
        most_s = _MOST_CREDIT_STEPS * (step_s + cost.pause_s)
        self._credit_s = min(self._credit_s + _ALLOWANCE * step_s, most_s)
        if self._credit_s < 0 and not has_paid:
            return
        # A step may grow to a few times its length, so that neighbours do not wait long.
        rows = _ROWS_ON_TRUST + int(min(max(self._credit_s, 0), 2 * step_s) / self._row_s)
        for slot in table.decoding.nonzero()[0].tolist():
            if (
                rows
                and slot not in table.constrained
                and (draft_ids := look_up(table.known(slot))[:rows])
            ):
                self._leads[slot] = int(table.serial[slot]), draft_ids
                rows -= len(draft_ids)
        self._credit_s -= cost.pause_s * (bool(self._leads) and not has_paid)
