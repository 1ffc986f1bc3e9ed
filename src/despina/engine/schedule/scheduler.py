"""Chooses each step's tokens, and turns sampled tokens into messages. Plain data, no tensors.

A running sequence has a slot, with tokens known and tokens computed; a step closes the gaps.
Both counts run ahead of the device, so a step can be planned before the last one has been read.

Steps run in the order in which they were planned. So a slot or a block can be given away at
once: whatever an earlier step still writes there comes before anything that the new holder does.
A fetch is not a step, so it must wait for the steps that were planned before it.
"""

import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from despina.engine.cache.keys import BlockKeys
from despina.engine.cache.leases import Fetch
from despina.engine.cache.manager import CacheManager, PrefixHit
from despina.engine.schedule.grammar import GrammarMatcher
from despina.engine.schedule.lora_slots import LoraSlots
from despina.engine.schedule.outputs import OutputProcessor
from despina.engine.schedule.pacing import StepCost
from despina.engine.schedule.prompts import embedded_rows, take_scoring
from despina.engine.schedule.sequences import Request, Sequence, new_sequences
from despina.engine.schedule.slot_state import HostSlotState
from despina.engine.schedule.speculation import Draft, Speculator
from despina.engine.steps import Arrival, Changes, Masks, Scoring, Step, StepResult
from despina.kernels.interface import Int32Array, Spans
from despina.protocol.generation import EngineInfo, EngineStats, GenerateRequest, Ticket
from despina.protocol.messages import StepOutput


@dataclass(slots=True)
class Planned:
    """A step, and what is needed to take in its result."""

    step: Step
    masks: Masks
    slots: Int32Array  # For each sample, as are the serials.
    serials: NDArray[np.int64]
    scored: list[Request]  # For each of the step's scorings.
    drafts: list[Draft]


@dataclass(slots=True)
class _Planning:
    changes: Changes = field(default_factory=Changes)
    scorings: list[Scoring] = field(default_factory=list)
    scored: list[Request] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        info: EngineInfo,
        cost: StepCost,
        *,
        reuse_prefixes: bool = True,
        may_preempt: bool = True,
        speculate: bool = False,
    ) -> None:
        self._info, self._cost = info, cost
        self._reuse_prefixes, self._may_preempt = reuse_prefixes, may_preempt
        self._slots, self._stats = HostSlotState(info), EngineStats()
        self.cache = CacheManager(info.num_blocks, info.block_size)
        self._speculator = Speculator(self._slots, cost, self._stats, looks_up=speculate)
        self._lora_slots = LoraSlots(info.max_lora_rank)
        self._fetches: dict[Fetch, list[Sequence]] = {}  # Each has a claim on a slot.
        self._new_fetches: list[Fetch] = []
        self._sequences: dict[tuple[int, int], Sequence] = {}  # By client and id.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._waiting_tokens = 0
        self._preempted: set[Sequence] = set()
        self._running = self._slots.running
        self._prefilling: Sequence | None = None  # The one whose prompt is partly computed.

    @property
    def needs_outputs(self) -> bool:
        """Whether the steps under way must be retired before another is planned."""
        return bool(self._slots.constrained) or self._speculator.needs_outputs

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def stats(self) -> EngineStats:
        stats = self._stats
        stats.running, stats.waiting = len(self._running), len(self._sequences) - len(self._running)
        stats.paused = len(self._preempted)
        stats.used_blocks = self._info.num_blocks - self.cache.num_free
        if self.idle:
            stats.scheduled = stats.prefilling = 0
        return stats

    def submit(
        self,
        client: int,
        first_id: int,
        request: GenerateRequest,
        matcher: GrammarMatcher | None = None,
    ) -> list[Sequence]:
        salt = b"" if self._reuse_prefixes else secrets.token_bytes(32)
        keys = BlockKeys(self._info.block_size, salt + request.cache_key)
        sequences = new_sequences(client, first_id, request, self._info.max_seq_len, keys, matcher)
        for sequence in sequences:
            self._enqueue(sequence)
        return sequences

    def put_first(self, sequences: list[Sequence]) -> None:
        for sequence in reversed(sequences):
            self._enqueue(sequence)
            self._waiting.move_to_end(sequence, last=False)

    def cancel(self, client: int, ids: list[int] | None = None) -> None:
        """Drop those of the client's sequences that have not ended, or all of them."""
        if ids is None:
            ids = [each for owner, each in self._sequences if owner == client]
        for each in ids:
            if sequence := self._sequences.get((client, each)):
                self._end(sequence)

    def take_fetches(self) -> list[Fetch]:
        fetches, self._new_fetches = self._new_fetches, []
        return fetches

    def finish_fetch(self, fetch: Fetch, seconds: float | None) -> None:
        """None says that it failed. Either way its sequences are next in line."""
        if (waiting := self._fetches.pop(fetch, None)) is None:  # It only gave the lease back.
            return
        if seconds is None:
            self._stats.failed_fetches += bool(waiting)
        else:
            self._stats.fetches += 1
            self._stats.fetched_blocks += len(fetch.keys)
            self._stats.fetch_s += seconds
        self.cache.end_fetch(fetch, arrived=seconds is not None)
        self.put_first(waiting)

    def schedule(self) -> Planned | None:
        """The next step, or None if all wait for an earlier one, or for a hand-off to end."""
        table, stats, planning = self._slots, self._stats, _Planning()
        changes, preemptions = planning.changes, stats.preemptions
        self.cache.begin_step()
        if not self._grow_streams(changes):
            return None
        streams = table.decoding.nonzero()[0].astype(np.int32)
        spans = Spans(streams, table.computed[streams], np.ones(len(streams), np.int32))
        if self._prefilling or (self._waiting and preemptions == stats.preemptions):
            spans = self._with_prompts(spans, planning)
        if not (count := len(spans.slots)):
            return None
        table.computed[spans.slots] += spans.counts
        stats.steps, stats.scheduled, stats.prefilling = (
            stats.steps + 1,
            count,
            count - len(streams),
        )
        unfinished = self._prefilling is not None and spans.slots[-1] == self._prefilling.slot
        sampled = np.arange(count - int(unfinished), dtype=np.int32)
        slots = spans.slots[: len(sampled)]
        table.decoding[slots] = table.computed[slots] + 1 < table.limit[slots]
        masks = table.masks(slots)

        if drafts := self._propose(spans, slots, changes) if self.needs_outputs else []:
            changes.drafts = [(x.slot, int(table.computed[x.slot]), x.tokens) for x in drafts]
            rows = [(slot, at + i, 1) for slot, at, ids in changes.drafts for i in range(len(ids))]
            spans = _extended(spans, rows)
            sampled = np.append(sampled, np.arange(count, len(spans.slots), dtype=np.int32))
            slots = spans.slots[sampled]
        adapted = self._lora_slots.users > 0
        step = Step(changes, spans, sampled, table.reports(slots), planning.scorings, adapted)
        return Planned(step, masks, slots, table.serial[slots], planning.scored, drafts)

    def retire(self, planned: Planned, result: StepResult) -> dict[int, StepOutput]:
        """Take in the oldest step's tokens. Returns the outputs for each client that has any."""
        for request, scores in zip(planned.scored, result.scores, strict=True):
            assert request.prompt_logprobs is not None
            request.prompt_logprobs += scores
        serials, outputs = (
            self._slots.serial,
            OutputProcessor(self._slots, self.cache.leases, self._stats),
        )
        rounds = [np.arange(planned.drafts[0].first if planned.drafts else len(planned.slots))]
        if planned.drafts:
            live = [x for x in planned.drafts if serials[x.slot] == planned.serials[x.base]]
            rounds += map(np.array, self._speculator.verify(live, result.token_ids))
        for samples in rounds:
            kept = samples[serials[planned.slots[samples]] == planned.serials[samples]]
            for sequence in outputs.confirm(planned.slots[kept], kept, result):
                self._end(sequence)
        self._speculator.look_ahead()
        return outputs.by_client

    def _grow_streams(self, changes: Changes) -> bool:
        """Give a block to each stream that needs one. False if a lone one must wait for it."""
        table = self._slots
        full = (table.decoding & (table.computed == table.room)).nonzero()[0].tolist()
        while len(full) > self.cache.num_free:
            if len(self._running) == 1:  # The cache holds any one sequence, once hand-offs end.
                return False
            slot, newest = next(reversed(self._running.items()))
            full = [each for each in full if each != slot]
            self._vacate(newest)
            self.put_first([newest])
            self._preempted.add(newest)
            self._stats.preemptions += 1
        for slot in full:
            self._grow(changes, slot)
        return True

    def _grow(self, changes: Changes, slot: int) -> None:
        self.cache.grow(self._running[slot].allocation, slot, changes)
        self._slots.room[slot] += self._info.block_size

    def _propose(self, spans: Spans, sampling: Int32Array, changes: Changes) -> list[Draft]:
        spare_rows = min(
            self._info.max_batch_size - len(spans.slots),
            self._info.max_num_tokens - int(spans.counts.sum()),
        )
        return self._speculator.propose(sampling, spare_rows, partial(self._reserve, changes))

    def _reserve(self, changes: Changes, slot: int, tokens: int) -> int:
        """Blocks for draft tokens, while every stream could still get one."""
        while self._slots.room[slot] < tokens and self.cache.num_free > len(self._running):
            self._grow(changes, slot)
        return int(self._slots.room[slot])

    def _with_prompts(self, streams: Spans, planning: _Planning) -> Spans:
        """Add prompts to the step in their order of arrival, until its budget is spent."""
        row, vocab_size, added = len(streams.slots), self._info.vocab_size, []
        end_row = min(row + self._prompt_budget(streams), self._info.max_num_tokens)
        while row < end_row and (sequence := self._prefilling or self._admit(planning.changes)):
            assert sequence.slot is not None
            start = int(self._slots.computed[sequence.slot])
            end = min(len(sequence.tokens), start + end_row - row)
            added.append((sequence.slot, start, end - start))
            self.cache.cache_blocks(sequence.allocation, sequence.tokens[:end], since=start)
            self._prefilling = sequence if end < len(sequence.tokens) else None
            if (
                not self._prefilling
            ):  # So that the same prompt, or its next sample, computes one row.
                self.cache.cache_tail(sequence.allocation, sequence.tokens[:-1])
            if scoring := take_scoring(sequence, range(start, end), row, vocab_size):
                planning.scorings.append(scoring)
                planning.scored.append(sequence.request)
            if embeddings := sequence.request.embeddings:
                piece = sequence.tokens[start:end]
                planning.changes.prompt_embeddings.append(
                    embedded_rows(embeddings, piece, row, vocab_size)
                )
            row += end - start
            self._stats.prompt_tokens += end - start
        return _extended(streams, added)

    def _prompt_budget(self, streams: Spans) -> int:
        position, backlog = 0, self._waiting_tokens
        if self._prefilling:
            position = int(self._slots.computed[self._prefilling.slot])
            backlog += len(self._prefilling.tokens) - position
        context = int(streams.starts.sum())
        waiting = min(len(self._waiting), len(self._slots.free))
        return self._cost.prompt_rows(len(streams.slots), context, backlog, position, waiting)

    def _admit(self, changes: Changes) -> Sequence | None:
        """Give the first in line a slot and the blocks for all of its tokens, if it can start."""
        while self._waiting and len(self._slots.free) > len(self._fetches):
            sequence = next(iter(self._waiting))
            request, num_tokens = sequence.request, len(sequence.tokens)
            if not self._lora_slots.has_room(request.adapter):
                return None
            hit = self.cache.find(sequence.allocation, sequence.reusable)
            if not (hit and self.cache.fits(hit, num_tokens, self._headroom(sequence))):
                return None
            if request.ticket and hit.num_tokens < len(sequence.reusable):
                self._begin_fetch(sequence, request.ticket, hit)
                continue
            self._return_ticket(request)
            self._dequeue(sequence)
            self.cache.allocate(sequence.allocation, hit, num_tokens, changes)
            self._occupy(sequence, hit.num_tokens, changes)
            return sequence
        return None

    def _begin_fetch(self, first: Sequence, ticket: Ticket, hit: PrefixHit) -> None:
        """All samples of the prompt step out of the line, until all but its last token is here."""
        samples = list(takewhile(lambda each: each.request is first.request, self._waiting))
        for sample in samples:
            self._dequeue(sample)
        fetch = self.cache.begin_fetch(ticket, first.allocation, hit, first.tokens[:-1])
        first.request.ticket = None
        self._fetches[fetch] = samples
        self._new_fetches.append(fetch)

    def _headroom(self, arriving: Sequence) -> int:
        """The blocks to leave free for growth."""
        if self._may_preempt:
            return min(len(self._running), self._info.num_blocks // 16)
        table, blocks_for = self._slots, self.cache.blocks_for
        theirs = sum(blocks_for(int(table.limit[x] - table.room[x])) for x in self._running)
        return theirs + blocks_for(arriving.request.limit) - blocks_for(len(arriving.tokens))

    def _occupy(self, sequence: Sequence, computed: int, changes: Changes) -> None:
        request, slot = sequence.request, self._slots.occupy(sequence, computed)
        adapter = self._lora_slots.take(request.adapter, changes.adapters)
        state = sequence.seed, sequence.tokens, [*sequence.allocation.blocks], adapter
        changes.arrivals.append(Arrival(slot, request.sampling, request.prompt_len, *state))
        reused = computed // self._info.block_size
        self._stats.reused_blocks += reused
        if (measures := sequence.measures) and not measures.first_scheduled_time_ns:
            measures.first_scheduled_time_ns = time.time_ns()
            measures.kv_cache_reused_blocks = reused

    def _vacate(self, sequence: Sequence) -> None:
        """Free its slot and blocks. A token that is sampled but not yet read is forgotten."""
        assert sequence.slot is not None
        computed = int(self._slots.computed[sequence.slot])
        named = min(len(sequence.tokens), computed)
        self._slots.vacate(sequence.slot)
        self.cache.cache_blocks(sequence.allocation, sequence.tokens[:computed], since=named)
        if sequence.request.is_beam and computed + 1 == len(sequence.tokens):
            self.cache.cache_tail(sequence.allocation, sequence.tokens[:-1])
        self.cache.release(sequence.allocation)
        self._lora_slots.release(sequence.request.adapter)
        if sequence is self._prefilling:
            self._prefilling = None

    def _end(self, sequence: Sequence) -> None:
        """The one way out, whether it finished or was cancelled."""
        del self._sequences[sequence.request.client, sequence.id]
        self._return_ticket(sequence.request)
        if sequence.slot is not None:
            self._vacate(sequence)
        elif sequence in self._waiting:
            self._dequeue(sequence)
        else:
            next(each for each in self._fetches.values() if sequence in each).remove(sequence)

    def _return_ticket(self, request: Request) -> None:
        """Let the other side free its blocks."""
        if request.ticket:
            self._new_fetches.append(Fetch(request.ticket, [], []))
        request.ticket = None

    def _enqueue(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.client, sequence.id] = sequence
        self._waiting[sequence] = None
        self._waiting_tokens += len(sequence.tokens)

    def _dequeue(self, sequence: Sequence) -> None:
        del self._waiting[sequence]
        self._waiting_tokens -= len(sequence.tokens)
        self._preempted.discard(sequence)


def _extended(spans: Spans, more: list[tuple[int, int, int]]) -> Spans:
    return Spans(*np.concatenate([spans, np.array(more, np.int32).T], axis=1)) if more else spans
