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

from despina.engine.cache.blocks import BlockPool
from despina.engine.schedule.grammar import GrammarMatcher
from despina.engine.schedule.leases import Fetch, Leases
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
    fresh_tails: set[bytes] = field(default_factory=set)  # Blocks that this step has yet to fill.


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
        self._pool, self._table, self._stats = (
            BlockPool(info.num_blocks),
            HostSlotState(info),
            EngineStats(),
        )
        self.leases = Leases(self._pool)
        self._speculator = Speculator(self._table, cost, self._stats, looks_up=speculate)
        self._lora_slots = LoraSlots(info.max_lora_rank)
        self._fetches: set[Fetch] = set()  # Each has a claim on a slot.
        self._new_fetches: list[Fetch] = []
        self._sequences: dict[tuple[int, int], Sequence] = {}  # By client and id.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._waiting_tokens = 0
        self._paused: set[Sequence] = set()
        self._running = self._table.running
        self._reading: Sequence | None = None  # The one whose prompt is partly computed.

    @property
    def needs_outputs(self) -> bool:
        """Whether the steps under way must be retired before another is planned."""
        return bool(self._table.constrained) or self._speculator.needs_outputs

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def stats(self) -> EngineStats:
        stats = self._stats
        stats.running, stats.waiting = len(self._running), len(self._sequences) - len(self._running)
        stats.paused = len(self._paused)
        stats.used_blocks = self._pool.num_blocks - self._pool.num_free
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
        sequences = new_sequences(client, first_id, request, self._info.max_seq_len, salt, matcher)
        for sequence in sequences:
            self._enqueue(sequence)
        return sequences

    def put_first(self, sequences: list[Sequence]) -> None:
        for sequence in reversed(sequences):
            self._enqueue(sequence)
            self._waiting.move_to_end(sequence, last=False)

    def forget(self, keys: list[bytes]) -> None:
        for key in keys:
            self._pool.forget(key)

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
        if fetch not in self._fetches:  # It only gave the lease back.
            return
        self._fetches.remove(fetch)
        if seconds is None:
            self._stats.failed_fetches += bool(fetch.waiting)
        else:
            for block, key in zip(fetch.blocks[fetch.num_found :], fetch.keys, strict=True):
                self._pool.name(block, key)
            self._stats.fetches += 1
            self._stats.fetched_blocks += len(fetch.keys)
            self._stats.fetch_s += seconds
        self._pool.release(fetch.blocks)
        self.put_first(fetch.waiting)

    def schedule(self) -> Planned | None:
        """The next step, or None if all wait for an earlier one, or for a hand-off to end."""
        table, stats, planning = self._table, self._stats, _Planning()
        changes, preemptions = planning.changes, stats.preemptions
        if not self._grow_streams(changes):
            return None
        streams = table.decoding.nonzero()[0].astype(np.int32)
        spans = Spans(streams, table.computed[streams], np.ones(len(streams), np.int32))
        if self._reading or (self._waiting and preemptions == stats.preemptions):
            spans = self._with_prompts(spans, planning)
        if not (count := len(spans.slots)):
            return None
        table.computed[spans.slots] += spans.counts
        stats.steps, stats.scheduled, stats.prefilling = (
            stats.steps + 1,
            count,
            count - len(streams),
        )
        unfinished = self._reading is not None and spans.slots[-1] == self._reading.slot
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
        """Take in the oldest step's tokens. Returns the news for each client that has any."""
        for request, scores in zip(planned.scored, result.scores, strict=True):
            assert request.prompt_logprobs is not None
            request.prompt_logprobs += scores
        serials, outputs = (
            self._table.serial,
            OutputProcessor(self._table, self.leases, self._stats),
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
        table = self._table
        full = (table.decoding & (table.computed == table.room)).nonzero()[0].tolist()
        while len(full) > self._pool.num_free:
            if len(self._running) == 1:  # The cache holds any one sequence, once hand-offs end.
                return False
            slot, newest = next(reversed(self._running.items()))
            full = [each for each in full if each != slot]
            self._vacate(newest)
            self.put_first([newest])
            self._paused.add(newest)
            self._stats.preemptions += 1
        for slot in full:
            self._grow(changes, slot)
        return True

    def _grow(self, changes: Changes, slot: int) -> None:
        blocks = self._running[slot].blocks
        blocks.append(self._pool.take())
        changes.new_blocks.append((slot, len(blocks) - 1, blocks[-1]))
        self._table.room[slot] += self._info.block_size

    def _propose(self, spans: Spans, sampling: Int32Array, changes: Changes) -> list[Draft]:
        spare_rows = min(
            self._info.max_batch_size - len(spans.slots),
            self._info.max_num_tokens - int(spans.counts.sum()),
        )
        return self._speculator.propose(sampling, spare_rows, partial(self._reserve, changes))

    def _reserve(self, changes: Changes, slot: int, tokens: int) -> int:
        """Blocks for draft tokens, while every stream could still get one."""
        while self._table.room[slot] < tokens and self._pool.num_free > len(self._running):
            self._grow(changes, slot)
        return int(self._table.room[slot])

    def _with_prompts(self, streams: Spans, planning: _Planning) -> Spans:
        """Add prompts to the step in their order of arrival, until its budget is spent."""
        row, vocab_size, added = len(streams.slots), self._info.vocab_size, []
        end_row = min(row + self._prompt_budget(streams), self._info.max_num_tokens)
        while row < end_row and (sequence := self._reading or self._admit(planning)):
            assert sequence.slot is not None
            start = int(self._table.computed[sequence.slot])
            end = min(len(sequence.tokens), start + end_row - row)
            added.append((sequence.slot, start, end - start))
            self._name_blocks(sequence, sequence.tokens[:end], since=start)
            self._reading = sequence if end < len(sequence.tokens) else None
            if not self._reading and (tail_key := self._name_tail(sequence)):
                planning.fresh_tails.add(tail_key)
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
        if self._reading:
            position = int(self._table.computed[self._reading.slot])
            backlog += len(self._reading.tokens) - position
        context = int(streams.starts.sum())
        waiting = min(len(self._waiting), len(self._table.free))
        return self._cost.prompt_rows(len(streams.slots), context, backlog, position, waiting)

    def _admit(self, planning: _Planning) -> Sequence | None:
        """Give the first in line a slot and the blocks for all of its tokens, if it can start."""
        pool, block_size = self._pool, self._info.block_size
        while self._waiting and len(self._table.free) > len(self._fetches):
            sequence = next(iter(self._waiting))
            request, tokens = sequence.request, sequence.tokens
            if not self._lora_slots.has_room(request.adapter):
                return None
            reusable = tokens[: request.unscored.start if request.unscored else -1]
            found = pool.find_leading(sequence.block_keys(reusable, block_size))
            computed, tail = len(found) * block_size, None
            if len(tokens) - computed <= block_size and not request.unscored:
                # The same prompt came before, as it does for every sample but the first.
                if (tail_key := sequence.tail_key(block_size)) in planning.fresh_tails:
                    return None  # It can be copied after this step.
                tail = pool.find(tail_key) if tail_key else None
            missing = -(-len(tokens) // block_size) - len(found)
            if missing + pool.count_unheld(found) + self._headroom(sequence) > pool.num_free:
                return None
            pool.share(found)
            if request.ticket and tail is None and computed < len(reusable):
                self._begin_fetch(sequence, request.ticket, found)
                continue

            self._return_ticket(request)
            self._dequeue(sequence)
            sequence.blocks = found + [pool.take() for _ in range(missing)]
            if tail is not None:
                planning.changes.copies.append((tail, sequence.blocks[-1]))
                computed = len(tokens) - 1
            self._seat(sequence, computed, planning.changes)
            return sequence
        return None

    def _begin_fetch(self, first: Sequence, ticket: Ticket, found: list[int]) -> None:
        """All samples of the prompt step out of the line, until all but its last token is here."""
        request, block_size = first.request, self._info.block_size
        keys = first.block_keys(first.tokens[:-1], block_size)[len(found) :]
        keys += filter(None, [first.tail_key(block_size)])
        samples = list(takewhile(lambda each: each.request is request, self._waiting))
        for sample in samples:
            self._dequeue(sample)
        fetch = Fetch(ticket, found + [self._pool.take() for _ in keys], keys, samples)
        request.ticket = None
        self._fetches.add(fetch)
        self._new_fetches.append(fetch)

    def _headroom(self, arriving: Sequence) -> int:
        """The blocks to leave free for growth."""
        if self._may_preempt:
            return min(len(self._running), self._pool.num_blocks // 16)
        size, slots = self._info.block_size, list(self._running)
        theirs = -((self._table.room[slots] - self._table.limit[slots]) // size)
        return (
            int(theirs.sum()) - (-arriving.request.limit // size) + (-len(arriving.tokens) // size)
        )

    def _seat(self, sequence: Sequence, computed: int, changes: Changes) -> None:
        request, slot = sequence.request, self._table.occupy(sequence, computed)
        adapter = self._lora_slots.take(request.adapter, changes.adapters)
        state = sequence.seed, sequence.tokens, [*sequence.blocks], adapter
        changes.arrivals.append(Arrival(slot, request.sampling, request.prompt_len, *state))
        reused = computed // self._info.block_size
        self._stats.reused_blocks += reused
        if (measures := sequence.measures) and not measures.first_scheduled_time_ns:
            measures.first_scheduled_time_ns = time.time_ns()
            measures.kv_cache_reused_blocks = reused

    def _vacate(self, sequence: Sequence) -> None:
        """Free its slot and blocks. A token that is sampled but not yet read is forgotten."""
        assert sequence.slot is not None
        computed = int(self._table.computed[sequence.slot])
        named = min(len(sequence.tokens), computed)
        self._table.vacate(sequence.slot)
        self._name_blocks(sequence, sequence.tokens[:computed], since=named)
        if sequence.request.is_beam and computed + 1 == len(sequence.tokens):
            self._name_tail(sequence)
        self._pool.release(sequence.blocks)
        self._lora_slots.release(sequence.request.adapter)
        sequence.blocks = []
        if sequence is self._reading:
            self._reading = None

    def _end(self, sequence: Sequence) -> None:
        """The one way out, whether it finished or was cancelled."""
        del self._sequences[sequence.request.client, sequence.id]
        self._return_ticket(sequence.request)
        if sequence.slot is not None:
            self._vacate(sequence)
        elif sequence in self._waiting:
            self._dequeue(sequence)
        else:
            next(each for each in self._fetches if sequence in each.waiting).waiting.remove(
                sequence
            )

    def _return_ticket(self, request: Request) -> None:
        """Let the other side free its blocks."""
        if request.ticket:
            self._new_fetches.append(Fetch(request.ticket, [], [], []))
        request.ticket = None

    def _name_blocks(self, sequence: Sequence, computed: Int32Array, since: int) -> None:
        """Offer for reuse the blocks that `computed` fills after its first `since` tokens."""
        block_size = self._info.block_size
        keys = sequence.block_keys(computed, block_size)
        for index in range(since // block_size, len(keys)):
            self._pool.name(sequence.blocks[index], keys[index])

    def _name_tail(self, sequence: Sequence) -> bytes | None:
        """Offer the part-filled block before its last token. Gives the key, if that is new."""
        key, size = sequence.tail_key(self._info.block_size), self._info.block_size
        is_new = key and self._pool.name(sequence.blocks[(len(sequence.tokens) - 2) // size], key)
        return key if is_new else None

    def _enqueue(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.client, sequence.id] = sequence
        self._waiting[sequence] = None
        self._waiting_tokens += len(sequence.tokens)

    def _dequeue(self, sequence: Sequence) -> None:
        del self._waiting[sequence]
        self._waiting_tokens -= len(sequence.tokens)
        self._paused.discard(sequence)


def _extended(spans: Spans, more: list[tuple[int, int, int]]) -> Spans:
    return Spans(*np.concatenate([spans, np.array(more, np.int32).T], axis=1)) if more else spans
