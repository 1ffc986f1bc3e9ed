"""Adding draft tokens to a step, and taking in how many were accepted.

Each draft is a row of its own, and samples the token after it. Sampling noise depends only on the
seed and the position, so such a row draws the very token that a later step would have. Drafts are
kept for as long as they are the ones drawn, so they do not change the output.

Until its step is retired, a draft is *unverified*. The next step is planned as if all were
accepted, and the device corrects its positions.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.engine.schedule.drafting import DraftLength, Lookup
from despina.engine.schedule.grammar import Constrained, bitmasks
from despina.engine.schedule.pacing import StepCost
from despina.engine.schedule.slot_state import HostSlotState
from despina.engine.steps import Drafts, Masks, StepResult
from despina.kernels.interface import Int32Array, Spans
from despina.protocol.generation import EngineInfo, EngineStats

# Gives a slot blocks for so many tokens, if they can be spared, and says what its blocks hold.
Reserve = Callable[[int, int], int]


class Samples(NamedTuple):
    """A step's sampling sequences. Each has a sample of its own, and then one for each draft."""

    slots: Int32Array
    serials: NDArray[np.int64]
    num_drafts: Int32Array
    given: dict[int, list[int]]  # By slot, the drafts that came from the host.

    def are_live(self, table: HostSlotState) -> NDArray[np.bool_]:
        """Whether each still has its slot."""
        are_live: NDArray[np.bool_] = table.serial[self.slots] == self.serials
        return are_live

    @property
    def firsts(self) -> NDArray[np.intp]:
        return _firsts(self.num_drafts + 1)


class Speculator:
    """For each step: `for_streams`, `for_prompt` if a prompt ends in it, and then `finish`."""

    def __init__(
        self,
        table: HostSlotState,
        info: EngineInfo,
        cost: StepCost,
        stats: EngineStats,
        reserve: Reserve,
    ) -> None:
        self._table, self._info, self._stats, self._reserve = table, info, stats, reserve
        self._lookup, self._length = None, None
        if info.speculation and info.speculation.method == "ngram":
            self._lookup = Lookup(table, cost, info)
        elif info.speculation:
            self._length = DraftLength(cost, info.speculation)
        self._given: dict[int, list[int]] = {}  # By slot, in the step that is being planned.
        self._last_given = self._given
        self._from_drafter: dict[int, list[int]] = {}  # Those of sequences with a grammar.
        self._spare_samples = 0

    def for_streams(self, streams: Int32Array, num_waiting: int) -> Spans:
        """Their spans, each followed by its drafts'."""
        table, info = self._table, self._info
        starts, self._last_given, self._given = table.assumed(streams), self._given, {}
        num_sequences = min(len(table.running) + num_waiting, info.max_batch_size)
        self._spare_samples = min(info.max_samples, info.max_num_tokens) - num_sequences
        counts = table.drafted[streams]
        if self._lookup:
            self._given = self._lookup.propose(streams, self._last_given)
            counts = np.array([len(self._given.get(x, ())) for x in streams.tolist()], np.int32)
        if not (info.speculation and counts.any()):
            return Spans(streams, starts, np.ones(len(streams), np.int32))
        counts = np.minimum(counts, table.limit[streams] - 2 - starts)
        counts = np.diff(np.minimum(counts.cumsum(), self._spare_samples), prepend=0)
        counts = np.minimum(counts, self._room(streams, starts + 1 + counts) - 1 - starts)
        self._spare_samples -= int(counts.sum())
        sizes = counts + 1
        positions = (starts - _firsts(sizes)).repeat(sizes) + np.arange(sizes.sum())
        columns = streams.repeat(sizes), positions, np.ones_like(positions)
        return Spans(*np.array(columns, np.int32))

    def for_prompt(self, slot: int, length: int, spare_rows: int) -> int:
        """How many of its request's own drafts follow a prompt of that length."""
        if (
            not (draft_ids := self._table.running[slot].request.draft)
            or slot in self._table.constrained
        ):
            return 0
        count = min(len(draft_ids), spare_rows, self._spare_samples)
        end = min(length + count, int(self._table.limit[slot]) - 1)
        count = min(end, self._reserve(slot, end)) - length
        self._given[slot], self._spare_samples = draft_ids, self._spare_samples - count
        return count

    def finish(self, spans: Spans, sampled: Int32Array) -> tuple[Samples, Drafts | None]:
        """Count the step's tokens as computed, and order the next step's drafts."""
        table, slots = self._table, spans.slots[sampled]
        if not (self._length or self._given or (self._lookup and table.unverified[slots].any())):
            table.computed[spans.slots] += spans.counts
            table.update_decoding(slots)
            return Samples(slots, table.serial[slots], 0 * slots, {}), None
        firsts = np.flatnonzero(np.diff(slots, prepend=-1))
        slots, num_drafts = slots[firsts], np.diff(firsts, append=len(slots)).astype(np.int32) - 1
        assumed = np.zeros_like(table.computed)
        assumed[slots] = table.assumed(slots) * (table.unverified[slots] > 0)
        is_own = np.diff(spans.slots, prepend=-1) != 0
        table.computed[spans.slots[is_own]] += spans.counts[is_own]
        table.unverified[slots] += num_drafts
        table.update_decoding(slots)
        given, rows, ids = {}, list[int](), list[int]()
        last_rows = (spans.counts.cumsum() - 1)[sampled[firsts]]
        for at in np.flatnonzero(num_drafts) if self._given else ():
            if own := self._given.get(slot := int(slots[at]), [])[: num_drafts[at]]:
                given[slot] = own
                rows += range(last_rows[at] + 1, last_rows[at] + 1 + len(own))
                ids += own
        self._given = given
        drafts = Drafts(
            assumed, np.array(rows, np.int32), np.array(ids, np.int32), *self._order(slots)
        )
        is_needed = num_drafts.any() or assumed.any() or drafts.num_next
        return Samples(slots, table.serial[slots], num_drafts, given), drafts if is_needed else None

    def is_paused(self, streams: Int32Array) -> bool:
        """Whether the drafter has left a gap in the KV of them all."""
        return bool(self._length and len(streams) and self._table.has_gap[streams].all())

    def masks(self, samples: Samples) -> Masks:
        """Read them only when the earlier steps have been retired."""
        table = self._table
        if not table.constrained:
            return
        columns = samples.slots, samples.serials, samples.firsts, samples.num_drafts
        constrained = []
        for slot, serial, first, count in zip(*(each.tolist() for each in columns), strict=True):
            if serial == table.serial[slot] and (matcher := table.running[slot].matcher):
                draft_ids = samples.given.get(slot) or self._from_drafter.get(slot, [])
                constrained.append(Constrained(matcher, first, draft_ids[:count]))
        yield from bitmasks(constrained)

    def verify(
        self, samples: Samples, drafts: Drafts | None, result: StepResult
    ) -> list[tuple[NDArray[np.bool_] | bool, NDArray[np.intp]]]:
        """The samples to keep, in rounds: each one's first, each one's second, and so on.

        For each of `samples.slots`, a round has whether it takes part, and its sample.
        """
        table = self._table
        if drafts is None:
            return [(True, np.arange(len(samples.slots)))]
        if table.constrained:
            self._from_drafter |= zip(
                drafts.next_slots.tolist(), result.drafts.T.tolist(), strict=True
            )
        firsts, ends = samples.firsts, np.flatnonzero(~result.accepted)
        accepted = (ends[ends.searchsorted(firsts)] - firsts).astype(np.int32)
        is_live = samples.are_live(table)
        slots, drafted, kept = (x[is_live] for x in (samples.slots, samples.num_drafts, accepted))
        table.computed[slots] += kept
        table.unverified[slots] -= drafted
        table.update_decoding(slots)
        self._count(slots, drafted, kept)
        return [(accepted >= index, firsts + index) for index in range(accepted.max() + 1)]

    def _order(self, slots: Int32Array) -> tuple[Int32Array, Int32Array, int]:
        """Which of the slots the drafter drafts for, their assumed positions, and how many."""
        table, info, count = self._table, self._info, 0
        table.drafted[slots] = 0
        spare_rows = info.max_samples - len(table.running)
        if self._length and len(slots):
            load = len(slots), int(table.computed[slots].sum()), spare_rows
            table.has_gap[slots] |= self._length.pauses(*load, can_draft=not self.is_paused(slots))
        wants_drafts = (table.computed[slots] + 2 < table.limit[slots]) & ~table.one_step[slots]
        slots = slots[wants_drafts & ~table.has_gap[slots]]
        if self._length and len(slots):
            count = self._length.choose(len(slots), int(table.computed[slots].sum()), spare_rows)
        if not count:
            return slots[:0], slots[:0], 0
        # The drafter stays within the blocks that the sequence was admitted with room for.
        most = np.minimum(
            -(-table.limit // info.block_size) * info.block_size, info.max_seq_len - 1
        )
        slots = slots[table.assumed(slots) + count <= most[slots]]
        ends = table.assumed(slots) + count
        slots = slots[self._room(slots, ends) >= ends]
        table.drafted[slots] = count
        return slots, table.assumed(slots), count * bool(len(slots))

    def _room(self, slots: Int32Array, wanted: Int32Array) -> Int32Array:
        for at in np.flatnonzero(self._table.room[slots] < wanted):
            self._reserve(int(slots[at]), int(wanted[at]))
        room: Int32Array = self._table.room[slots]
        return room

    def _count(self, slots: Int32Array, drafted: Int32Array, accepted: Int32Array) -> None:
        table = self._table
        self._stats.draft_tokens += int(drafted.sum())
        self._stats.accepted_draft_tokens += int(accepted.sum())
        if policy := self._lookup or self._length:
            is_ours = ~table.one_step[slots]
            policy.record(drafted[is_ours], accepted[is_ours])
        for at in np.flatnonzero(table.watched[slots]):
            if measures := table.running[slots[at]].measures:
                measures.total_draft_tokens += int(drafted[at])
                measures.total_accepted_draft_tokens += int(accepted[at])


def _firsts(sizes: Int32Array) -> NDArray[np.intp]:
    """Where each begins, if they follow one another."""
    firsts: NDArray[np.intp] = sizes.cumsum() - sizes
    return firsts
