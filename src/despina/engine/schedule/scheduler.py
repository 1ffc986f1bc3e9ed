"""Chooses each step's tokens, and turns sampled tokens into messages. Plain data, no tensors.

A running sequence has a slot, with tokens known and tokens computed; a step closes the gaps.
Both counts run ahead of the device, so a step can be planned before the last one has been read.

Steps run in the order in which they were planned. So a slot or a block can be given away at
once: whatever an earlier step still writes there comes before anything that the new holder does.
A fetch is not a step, so it must wait for the steps that were planned before it.

In a pipeline, a sampled token returns to the first stage by way of the host. So the streams take
turns, and each step under way has its share of them.
"""

import secrets
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from despina.engine.cache.groups import CacheGroups
from despina.engine.cache.keys import BlockKeys
from despina.engine.cache.leases import Fetch
from despina.engine.cache.manager import CacheManager
from despina.engine.schedule.admission import Admission
from despina.engine.schedule.grammar import GrammarMatcher
from despina.engine.schedule.media import EncoderCache
from despina.engine.schedule.outputs import OutputProcessor
from despina.engine.schedule.pacing import StepCost
from despina.engine.schedule.prefills import PrefillQueue
from despina.engine.schedule.prompts import embedded_rows, take_scoring
from despina.engine.schedule.sequences import Request, Sequence, new_sequences
from despina.engine.schedule.slot_state import HostSlotState
from despina.engine.schedule.speculation import Samples, Speculator
from despina.engine.steps import Masks, Scoring, Step, StepResult
from despina.kernels.interface import Spans
from despina.protocol.generation import EngineInfo, EngineStats, GenerateRequest
from despina.protocol.messages import StepOutput


@dataclass(slots=True)
class Planned:
    """A step, and what is needed to take in its result."""

    step: Step
    masks: Masks
    samples: Samples
    scored: list[Request]  # For each of the step's scorings.
    is_long: bool  # The next can be planned during its last quarter.


@dataclass(slots=True)
class _Prompts:
    """What the prompts in a step add to it."""

    count: int = 0
    sampled: list[int] = field(default_factory=list)  # The spans that end prompts, or are drafts.
    scorings: list[Scoring] = field(default_factory=list)
    scored: list[Request] = field(default_factory=list)


class Scheduler:
    def __init__(
        self,
        info: EngineInfo,
        cost: StepCost,
        groups: CacheGroups,
        *,
        reuse_prefixes: bool = True,
        may_preempt: bool = True,
    ) -> None:
        self._info, self._cost = info, cost
        self._reuse_prefixes = reuse_prefixes
        self._slots, self._stats = HostSlotState(info), EngineStats()
        self.cache = CacheManager(
            info.num_blocks,
            groups,
            saves_states=reuse_prefixes,
            num_host_blocks=info.num_host_blocks,
        )
        self._num_groups = len(groups.windows)
        self._speculator = Speculator(self._slots, info, cost, self._stats, self._reserve)
        self._encoder = EncoderCache(info.encoder) if info.encoder else None
        self._sequences: dict[tuple[int, int], Sequence] = {}  # By client and id.
        self._prefills = PrefillQueue(most_credit=info.max_num_tokens)
        self._waiting = self._prefills.waiting
        self._running = self._slots.running
        self._admission = Admission(
            info, self._slots, self.cache, self._waiting, self._stats, may_preempt=may_preempt
        )

    @property
    def masks_need_outputs(self) -> bool:
        """Whether the earlier steps must be retired before a step's masks are read."""
        return bool(self._slots.constrained) and self._info.num_stages == 1

    @property
    def has_room(self) -> bool:
        """Whether a slot is free, and nobody waits for it."""
        return bool(self._slots.free) and not self._waiting

    @property
    def idle(self) -> bool:
        return not self._sequences

    @property
    def stats(self) -> EngineStats:
        stats = self._stats
        stats.running, stats.waiting = len(self._running), len(self._sequences) - len(self._running)
        stats.paused = len(self._admission.preempted)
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
        digests = {each.start: each.media.digest for each in request.media}
        keys = BlockKeys(self._info.block_size, salt + request.cache_key, digests)
        sequences = new_sequences(client, first_id, request, self._info.max_seq_len, keys, matcher)
        hit = self.cache.find(sequences[0].allocation, sequences[0].reusable)
        for sequence in sequences:
            self._enqueue(sequence, hit.num_tokens if hit else 0)
        return sequences

    def put_first(self, sequences: list[Sequence]) -> None:
        """Among those of their priority."""
        for sequence in reversed(sequences):
            self._enqueue(sequence, first=True)

    def cancel(self, client: int, ids: list[int] | None = None) -> None:
        """Drop those of the client's sequences that have not ended, or all of them."""
        if ids is None:
            ids = [each for owner, each in self._sequences if owner == client]
        for each in ids:
            if sequence := self._sequences.get((client, each)):
                self._end(sequence)

    def preempt_all(self) -> None:
        for sequence in [*reversed(self._running.values())]:
            self._preempt(sequence)

    def take_fetches(self) -> list[Fetch]:
        return self._admission.take_fetches()

    def finish_fetch(self, fetch: Fetch, seconds: float | None) -> None:
        """None says that it failed. Either way its sequences are next in line."""
        self.put_first(self._admission.finish_fetch(fetch, seconds))

    def schedule(self) -> Planned | None:
        """The next step, or None if all wait for an earlier one, or for a hand-off to end."""
        table, stats, prompts = self._slots, self._stats, _Prompts()
        preemptions = stats.preemptions
        self.cache.begin_step()
        for fetch in self.cache.host.take_loaded() if self.cache.host else ():
            self.finish_fetch(fetch, 0.0)
        is_pipeline = self._info.num_stages > 1
        due = self._micro_batch() if is_pipeline else table.decoding
        has_room = self._grow_streams(due)
        streams = (due & table.decoding & has_room).nonzero()[0].astype(np.int32)
        spans = self._speculator.for_streams(streams, len(self._waiting))
        stream_rows, context = len(spans.slots), int(table.computed[streams].sum())
        may_admit = self._waiting and preemptions == stats.preemptions
        if has_room and (self._prefills.begun or may_admit):
            spans = self._with_prompts(spans, context, prompts)
        changes = self.cache.changes
        changes.encodes = self._encoder.take_orders() if self._encoder else []
        if self.cache.host:
            tokens = self._cost.loaded_tokens(len(streams), context)
            self.cache.host.plan_loads(changes, tokens * self._num_groups / self._info.block_size)
        if not (len(spans.slots) or changes.are_work):
            return None
        stats.steps += len(spans.slots) > 0
        stats.scheduled, stats.prefilling = len(streams) + prompts.count, prompts.count
        if is_pipeline:
            positions = table.computed[streams]
            changes.sampled = streams, positions, table.tokens[streams, positions]
        sampled = np.arange(stream_rows + len(prompts.sampled), dtype=np.int32)
        sampled[stream_rows:] = prompts.sampled
        samples, drafts = self._speculator.finish(spans, sampled)
        self.cache.take_changes()
        reports, adapted = table.reports(spans.slots[sampled]), self._admission.lora_slots.users > 0
        step = Step(changes, spans, sampled, reports, prompts.scorings, adapted, drafts)
        # A prompt's blocks may be shared with later requests, for which drafts do pay.
        step.skips_drafter = not prompts.count and self._speculator.is_paused(streams)
        is_long = self._cost.is_long(len(streams), context, int(spans.counts.sum()))
        return Planned(step, self._speculator.masks(samples), samples, prompts.scored, is_long)

    def retire(self, planned: Planned, result: StepResult) -> dict[int, StepOutput]:
        """Take in the oldest step's tokens. Returns the outputs for each client that has any."""
        for request, scores in zip(planned.scored, result.scores, strict=True):
            assert request.prompt_logprobs is not None
            request.prompt_logprobs += scores
        table, samples = self._slots, planned.samples
        outputs = OutputProcessor(table, self.cache, self._stats)
        rounds = self._speculator.verify(samples, planned.step.drafts, result)
        if (is_last := table.one_step[samples.slots]).any():
            last = samples.slots[is_last & samples.are_live(table)]
            table.limit[last] = table.computed[last] + 1
        for takes_part, indices in rounds:
            is_kept = takes_part & samples.are_live(table)
            for sequence in outputs.confirm(samples.slots[is_kept], indices[is_kept], result):
                self._end(sequence)
        for request, num_tokens in self._admission.prefix_hits:
            outputs.by_client[request.client].cached_tokens[request.first_id] = num_tokens
        self._admission.prefix_hits.clear()
        return outputs.by_client

    def _micro_batch(self) -> NDArray[np.bool_]:
        """By slot: a stage's share of the streams, among those whose last token has come back."""
        table = self._slots
        due: NDArray[np.bool_] = table.decoding & (table.computed < table.confirmed)
        due &= due.cumsum() <= -(-table.decoding.sum() // self._info.num_stages)
        return due

    def _grow_streams(self, due: NDArray[np.bool_]) -> bool:
        """Give blocks to each stream that needs them. False if a lone one must wait for them."""
        table = self._slots
        full = (due & (table.computed + table.unverified == table.room)).nonzero()[0].tolist()
        while len(full) * self._num_groups > self.cache.num_free:
            if len(self._running) == 1:  # The cache holds any one sequence, once hand-offs end.
                return False
            # The newest of those with the lowest priority.
            slot, victim = max(reversed(self._running.items()), key=lambda x: x[1].request.priority)
            full = [each for each in full if each != slot]
            self._preempt(victim)
        for slot in full:
            self._grow(slot, int(table.computed[slot]))
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.put_first([sequence])
        self._admission.preempted.add(sequence)
        self._stats.preemptions += 1

    def _grow(self, slot: int, position: int) -> None:
        self.cache.grow(self._running[slot].allocation, position)
        self._slots.room[slot] += self._info.block_size

    def _reserve(self, slot: int, tokens: int) -> int:
        """Blocks for draft tokens, while every stream could still get its own."""
        kept = (len(self._running) + 1) * self._num_groups
        while self._slots.room[slot] < tokens and self.cache.num_free >= kept:
            self._grow(slot, int(self._slots.computed[slot]) - 1)
        return int(self._slots.room[slot])

    def _with_prompts(self, streams: Spans, context: int, prompts: _Prompts) -> Spans:
        """Add prompts to the step in their turn, until its budget is spent."""
        row, vocab_size = len(streams.slots), self._info.vocab_size
        end_row = min(row + self._prompt_budget(streams, context), self._info.max_num_tokens)
        turns, added = self._prefills.in_turn(self._admission.admit), list[tuple[int, int, int]]()
        while row < end_row and (sequence := next(turns, None)):
            assert sequence.slot is not None
            tokens, start = sequence.tokens, int(self._slots.computed[sequence.slot])
            if sequence.request.unscored and len(streams.slots):
                end_row = min(end_row, row + self._cost.scored_rows)
            end = min(len(tokens), start + end_row - row)
            if end < len(tokens) and self._info.is_bidirectional:
                break
            if self._encoder and sequence.request.media:
                rows = end_row - row, self._info.max_num_tokens - row
                end, spent = self._encoder.chunk(sequence.request, range(start, end), *rows)
                end_row -= spent
                if end == start:
                    self._prefills.advance(sequence, 0, spent)
                    continue
            end = self.cache.prefill(sequence.allocation, tokens, start, end)
            self._prefills.advance(sequence, end - start)
            added.append((sequence.slot, start, end - start))
            prompts.count += 1
            if scoring := take_scoring(sequence, range(start, end), row, vocab_size):
                prompts.scorings.append(scoring)
                prompts.scored.append(sequence.request)
            if embeddings := sequence.request.embeddings:
                embedded = embedded_rows(embeddings, tokens[start:end], row, vocab_size)
                self.cache.changes.prompt_embeddings.append(embedded)
            row += end - start
            self._stats.prompt_tokens += end - start
            if end == len(tokens):
                first = len(streams.slots) + len(added) - 1
                drafts = self._speculator.for_prompt(
                    sequence.slot, end, self._info.max_num_tokens - row
                )
                added += [(sequence.slot, end + index, 1) for index in range(drafts)]
                prompts.sampled += range(first, first + 1 + drafts)
                row += drafts
        return _extended(streams, added)

    def _prompt_budget(self, streams: Spans, context: int) -> int:
        computed = (int(self._slots.computed[each.slot]) for each in self._prefills.begun)
        position = max(computed, default=0)
        backlog, waiting = self._prefills.backlog, min(len(self._waiting), len(self._slots.free))
        if self._encoder and not len(streams.slots):  # Encoding takes more than its tokens' rows.
            backlog = self._info.max_num_tokens
        beside = len(streams.slots) or int(self._slots.decoding.any())  # Or in a later stage.
        return self._cost.prompt_rows(beside, context, backlog, position, waiting)

    def _vacate(self, sequence: Sequence) -> None:
        """Free its slot and blocks. A token that is sampled but not yet read is forgotten."""
        assert sequence.slot is not None
        allocation, computed = sequence.allocation, int(self._slots.computed[sequence.slot])
        named = min(len(sequence.tokens), computed)
        self._slots.vacate(sequence.slot)
        tokens = sequence.tokens
        self.cache.cache_blocks(allocation, tokens[:computed], since=named)
        if computed <= len(tokens):
            has_children = sequence.request.is_beam and computed + 1 == len(tokens)
            self.cache.checkpoint(allocation, tokens[:computed], always=has_children)
        self.cache.release(allocation)
        self._admission.lora_slots.release(sequence.request.adapter)
        self._prefills.begun.pop(sequence, None)

    def _end(self, sequence: Sequence) -> None:
        """The one way out, whether it finished or was cancelled."""
        del self._sequences[sequence.request.client, sequence.id]
        if sequence.slot is None:
            self._admission.withdraw(sequence)
        else:
            self._vacate(sequence)

    def _enqueue(self, sequence: Sequence, cached: int = 0, *, first: bool = False) -> None:
        self._sequences[sequence.request.client, sequence.id] = sequence
        self._prefills.add(sequence, len(sequence.tokens) - cached, first=first)


def _extended(spans: Spans, more: list[tuple[int, int, int]]) -> Spans:
    return Spans(*np.concatenate([spans, np.array(more, np.int32).T], axis=1)) if more else spans
