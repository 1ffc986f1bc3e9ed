"""Chooses each step's tokens, and turns sampled tokens into messages. Plain data, no tensors.

A running sequence has a slot, with tokens known and tokens computed; a step closes the gaps.
Both counts run ahead of the device, so a step can be planned before the last one has been read.

Steps run in the order in which they were planned. So a slot or a block can be given away at
once: whatever an earlier step still writes there comes before anything that the new holder does.
A fetch is not a step, so it must wait for the steps that were planned before it.
"""

import secrets
from collections import OrderedDict, defaultdict
from itertools import takewhile

import numpy as np

from despina.engine.blocks import BlockPool
from despina.engine.leases import Fetch, Leases
from despina.engine.pacing import StepCost
from despina.engine.sequences import Request, Sequence, new_sequences
from despina.engine.steps import Arrival, Changes, Scoring, Step, StepResult
from despina.generation import EngineInfo, EngineStats, GenerateRequest, Ticket
from despina.kernels.interface import Int32Array, Spans
from despina.messages import StepOutput


class Scheduler:
    def __init__(
        self,
        info: EngineInfo,
        cost: StepCost,
        *,
        reuse_prefixes: bool = True,
        may_preempt: bool = True,
    ) -> None:
        self._info, self._cost = info, cost
        self._reuse_prefixes, self._may_preempt = reuse_prefixes, may_preempt
        self._pool = BlockPool(info.num_blocks)
        self.leases = Leases(self._pool)
        self._fetches: set[Fetch] = set()  # Each has a claim on a slot.
        self._new_fetches: list[Fetch] = []
        self._stats = EngineStats()
        self._sequences: dict[tuple[int, int], Sequence] = {}  # By client and id.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()
        self._waiting_tokens = 0
        self._paused: set[Sequence] = set()
        self._running: dict[int, Sequence] = {}  # By slot, oldest first.
        self._reading: Sequence | None = None  # The one whose prompt is partly computed.
        self._stoppers = np.zeros(info.vocab_size, np.int32)  # Sequences that a token may end.

        slots = info.max_batch_size
        self._free_slots = list(reversed(range(slots)))
        self._tokens = np.zeros((slots, info.max_seq_len), np.int32)  # Those confirmed.
        self._confirmed = np.zeros(slots, np.int32)  # Tokens that the host has seen.
        self._computed = np.zeros(slots, np.int32)  # Tokens that are in some step.
        self._limit = np.zeros(slots, np.int32)
        self._room = np.zeros(slots, np.int32)  # Tokens that its blocks hold.
        self._decoding = np.zeros(slots, np.bool_)  # One token behind, and short of its limit.
        self._top_logprobs = np.zeros(slots, np.int32)
        self._owes_scores = np.zeros(slots, np.bool_)  # The prompt's go with the first token.
        self._client = np.zeros(slots, np.int32)
        self._id = np.zeros(slots, np.int64)
        self._serial = np.zeros(slots, np.int64)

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

    def submit(self, client: int, first_id: int, request: GenerateRequest) -> None:
        salt = b"" if self._reuse_prefixes else secrets.token_bytes(32)
        for sequence in new_sequences(client, first_id, request, self._info.max_seq_len, salt):
            self._sequences[client, sequence.id] = sequence
            self._enqueue(sequence)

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
        for sequence in reversed(fetch.waiting):
            self._enqueue(sequence)
            self._waiting.move_to_end(sequence, last=False)

    def schedule(self) -> Step | None:
        """The next step, or None if all wait for an earlier one, or for a hand-off to end."""
        changes, preemptions = Changes(), self._stats.preemptions
        if not self._grow_streams(changes):
            return None
        has_room = preemptions == self._stats.preemptions
        slots = self._decoding.nonzero()[0].astype(np.int32)
        spans = Spans(slots, self._computed[slots], np.ones(len(slots), np.int32))
        scorings: list[Scoring] = []
        if self._reading or (self._waiting and has_room):
            spans = self._with_prompts(spans, changes, scorings)
        if not len(spans.slots):
            return None
        self._computed[spans.slots] += spans.counts
        unfinished = self._reading is not None and spans.slots[-1] == self._reading.slot
        sampling = spans.slots[: len(spans.slots) - int(unfinished)]
        self._decoding[sampling] = self._computed[sampling] + 1 < self._limit[sampling]
        self._stats.steps += 1
        self._stats.scheduled = len(spans.slots)
        self._stats.prefilling = len(spans.slots) - len(slots)
        return Step(changes, spans, self._serial[sampling], self._top_logprobs[sampling], scorings)

    def retire(self, step: Step, result: StepResult) -> dict[int, StepOutput]:
        """Take in the oldest step's tokens. Returns the news for each client that has any."""
        for scoring, scores in zip(step.scorings, result.scores, strict=True):
            assert scoring.request.prompt_logprobs is not None
            scoring.request.prompt_logprobs += scores
        sampled = step.spans.slots[: len(step.serials)]
        live = self._serial[sampled] == step.serials
        slots, token_ids = sampled[live], result.token_ids[live]
        positions = self._confirmed[slots]
        self._tokens[slots, positions] = token_ids
        self._confirmed[slots] = lengths = positions + 1
        self._stats.generated_tokens += len(slots)

        outputs: dict[int, StepOutput] = defaultdict(lambda: StepOutput(self._stats))
        clients = self._client[slots]
        for client in set(clients.tolist()):
            theirs = clients == client
            outputs[client].ids = self._id[slots[theirs]].tolist()
            outputs[client].token_ids = token_ids[theirs].tolist()
        for span, logprob in result.logprobs.items():
            if live[span]:
                sequence = self._running[sampled[span]]
                outputs[sequence.request.client].logprobs[sequence.id] = logprob
        notable = (self._stoppers[token_ids] > 0) | (lengths == self._limit[slots])
        for index in (notable | self._owes_scores[slots]).nonzero()[0].tolist():
            slot = slots[index]
            sequence = self._running[slot]
            request, output = sequence.request, outputs[sequence.request.client]
            self._owes_scores[slot] = False
            if request.prompt_logprobs is not None:
                output.prompt_logprobs[sequence.id] = request.prompt_logprobs
                request.prompt_logprobs = None
            if reason := request.finish_reason(self._tokens[slot, : lengths[index]]):
                output.finished[sequence.id] = reason
                if request.context_only:
                    output.tickets[sequence.id] = self.leases.grant(sequence)
                self._end(sequence)
        return outputs

    def _grow_streams(self, changes: Changes) -> bool:
        """Give a block to each stream that needs one. False if a lone one must wait for it."""
        full = (self._decoding & (self._computed == self._room)).nonzero()[0].tolist()
        while len(full) > self._pool.num_free:
            if len(self._running) == 1:  # The cache holds any one sequence, once hand-offs end.
                return False
            slot, newest = next(reversed(self._running.items()))
            full = [each for each in full if each != slot]
            self._vacate(newest)
            self._enqueue(newest)
            self._waiting.move_to_end(newest, last=False)
            self._paused.add(newest)
            self._stats.preemptions += 1
        for slot in full:
            blocks = self._running[slot].blocks
            blocks.append(self._pool.take())
            changes.new_blocks.append((slot, len(blocks) - 1, blocks[-1]))
            self._room[slot] += self._info.block_size
        return True

    def _with_prompts(self, streams: Spans, changes: Changes, scorings: list[Scoring]) -> Spans:
        """Add prompts to the step in their order of arrival, until its budget is spent."""
        row = len(streams.slots)
        end_row = min(row + self._prompt_budget(streams), self._info.max_num_tokens)
        fresh_tails: set[bytes] = set()
        added = []
        while row < end_row and (sequence := self._reading or self._admit(changes, fresh_tails)):
            assert sequence.slot is not None
            start = int(self._computed[sequence.slot])
            end = min(len(sequence.tokens), start + end_row - row)
            added.append((sequence.slot, start, end - start))
            self._name_blocks(sequence, sequence.tokens[:end], since=start)
            self._reading = sequence if end < len(sequence.tokens) else None
            tail_key = None if self._reading else sequence.tail_key(self._info.block_size)
            if tail_key and self._pool.name(sequence.blocks[-1], tail_key):
                fresh_tails.add(tail_key)
            unscored = sequence.request.unscored
            if due := unscored[: max(end - unscored.start, 0)]:
                following = sequence.tokens[due.start + 1 : due.stop + 1]
                scorings.append(Scoring(sequence.request, row + due.start - start, following))
                sequence.request.unscored = unscored[len(due) :]
            row += end - start
            self._stats.prompt_tokens += end - start
        if not added:
            return streams
        return Spans(*np.concatenate([streams, np.array(added, np.int32).T], axis=1))

    def _prompt_budget(self, streams: Spans) -> int:
        position, backlog = 0, self._waiting_tokens
        if self._reading:
            position = int(self._computed[self._reading.slot])
            backlog += len(self._reading.tokens) - position
        context = int(streams.starts.sum())
        return self._cost.prompt_rows(len(streams.slots), context, backlog, position)

    def _admit(self, changes: Changes, fresh_tails: set[bytes]) -> Sequence | None:
        """Give the first in line a slot and the blocks for all of its tokens, if it can start."""
        pool, block_size = self._pool, self._info.block_size
        while self._waiting and len(self._free_slots) > len(self._fetches):
            sequence = next(iter(self._waiting))
            request, tokens = sequence.request, sequence.tokens
            reusable = tokens[: request.unscored.start if request.unscored else -1]
            found = pool.find_leading(sequence.block_keys(reusable, block_size))
            computed, tail = len(found) * block_size, None
            if len(tokens) - computed <= block_size and not request.unscored:
                # The same prompt came before, as it does for every sample but the first.
                if (tail_key := sequence.tail_key(block_size)) in fresh_tails:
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
                changes.copies.append((tail, sequence.blocks[-1]))
                computed = len(tokens) - 1
            self._stats.reused_blocks += len(found)
            slot, seed = self._occupy(sequence, computed), sequence.seed
            changes.arrivals.append(Arrival(slot, request, seed, tokens, [*sequence.blocks]))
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
        theirs = -((self._room[slots] - self._limit[slots]) // size)
        return (
            int(theirs.sum()) - (-arriving.request.limit // size) + (-len(arriving.tokens) // size)
        )

    def _occupy(self, sequence: Sequence, computed: int) -> int:
        slot = sequence.slot = self._free_slots.pop()
        request, top_logprobs = sequence.request, sequence.request.sampling.logprobs
        self._running[slot] = sequence
        self._tokens[slot, : len(sequence.tokens)] = sequence.tokens
        self._confirmed[slot], self._computed[slot] = len(sequence.tokens), computed
        self._limit[slot] = request.limit
        self._room[slot] = len(sequence.blocks) * self._info.block_size
        self._top_logprobs[slot] = -1 if top_logprobs is None else top_logprobs
        self._owes_scores[slot] = request.prompt_logprobs is not None
        self._client[slot], self._id[slot] = request.client, sequence.id
        self._stoppers[request.last_tokens] += 1
        return slot

    def _vacate(self, sequence: Sequence) -> None:
        """Free its slot and blocks. A token that is sampled but not yet read is forgotten."""
        slot = sequence.slot
        assert slot is not None
        named = min(len(sequence.tokens), int(self._computed[slot]))
        sequence.tokens = self._tokens[slot, : self._confirmed[slot]].copy()
        self._name_blocks(sequence, sequence.tokens[: self._computed[slot]], since=named)
        self._pool.release(sequence.blocks)
        sequence.slot, sequence.blocks = None, []
        self._stoppers[sequence.request.last_tokens] -= 1
        self._decoding[slot] = False
        self._serial[slot] += 1
        del self._running[slot]
        self._free_slots.append(slot)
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

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None
        self._waiting_tokens += len(sequence.tokens)

    def _dequeue(self, sequence: Sequence) -> None:
        del self._waiting[sequence]
        self._waiting_tokens -= len(sequence.tokens)
        self._paused.discard(sequence)
