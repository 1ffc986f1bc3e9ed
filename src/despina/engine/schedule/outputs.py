"""From a step's samples to the clients' messages."""

import time
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from despina.engine.cache.manager import CacheManager
from despina.engine.schedule.grammar import NO_TOKEN, GrammarError
from despina.engine.schedule.rules import bans_last
from despina.engine.schedule.sequences import Sequence
from despina.engine.schedule.slot_state import HostSlotState
from despina.engine.steps import StepResult
from despina.kernels.interface import Int32Array
from despina.protocol.generation import EngineStats, Ticket
from despina.protocol.messages import StepOutput


class OutputProcessor:
    def __init__(self, table: HostSlotState, cache: CacheManager, stats: EngineStats) -> None:
        self._table, self._cache, self._stats = table, cache, stats
        self.by_client: dict[int, StepOutput] = defaultdict(lambda: StepOutput(stats))

    def confirm(
        self, slots: Int32Array, samples: NDArray[np.intp], result: StepResult
    ) -> list[Sequence]:
        """Each slot gains the token of its sample. Gives the sequences that are over."""
        if result.pooled:
            return [*map(self._pooled, slots, (result.pooled[each] for each in samples))]
        table, token_ids = self._table, result.token_ids[samples]
        positions = table.confirmed[slots]
        table.tokens[slots, positions] = token_ids
        table.confirmed[slots] = lengths = positions + 1
        self._stats.generated_tokens += len(slots)
        clients = table.client[slots]
        for client in set(clients.tolist()):
            output, theirs = self.by_client[client], clients == client
            output.ids += table.id[slots[theirs]].tolist()
            output.token_ids += token_ids[theirs].tolist()
        for slot, sample in zip(slots, samples.tolist(), strict=True) if result.logprobs else ():
            if logprob := result.logprobs.get(sample):
                sequence = table.running[slot]
                logprobs = self.by_client[sequence.request.client].logprobs
                logprobs.setdefault(sequence.id, []).append(logprob)
        may_end = (table.num_ending[token_ids] > 0) | (lengths == table.limit[slots])
        notable = slots[may_end | table.watched[slots]].tolist()
        return [table.running[slot] for slot in notable if self._review(slot)]

    def _pooled(self, slot: int, vector: bytes) -> Sequence:
        sequence = self._table.running[slot]
        output = self.by_client[sequence.request.client]
        output.pooled[sequence.id], output.finished[sequence.id] = vector, "stop"
        return sequence

    def _review(self, slot: int) -> bool:
        sequence, tokens = self._table.running[slot], self._table.known(slot)
        request, output = sequence.request, self.by_client[sequence.request.client]
        if request.prompt_logprobs is not None:
            output.prompt_logprobs[sequence.id] = request.prompt_logprobs
            request.prompt_logprobs = None
        if measures := sequence.measures:
            measures.last_token_time_ns = time.time_ns()
            measures.first_token_time_ns = (
                measures.first_token_time_ns or measures.last_token_time_ns
            )
            measures.kv_cache_alloc_total_blocks = len(sequence.allocation.tables[0])
            output.measures[sequence.id] = measures
        try:
            if sequence.matcher and request.rules and bans_last(request.rules, tokens):
                raise GrammarError(NO_TOKEN)
            reason = sequence.matcher.advance(int(tokens[-1])) if sequence.matcher else None
        except GrammarError as fault:
            output.failed[sequence.id] = str(fault)
            return True
        if reason := reason or request.finish_reason(tokens, self._table.limit[slot]):
            output.finished[sequence.id] = reason
            if request.context_only:
                output.tickets[sequence.id] = self._ticket(sequence)
        return reason is not None

    def _ticket(self, sequence: Sequence) -> Ticket:
        """All samples of a request share one. The client fills in the engine's address."""
        request = sequence.request
        if request.granted is None:
            lease = self._cache.grant(request.client, request.first_id, sequence.allocation)
            request.granted = Ticket("", 0, lease, request.seed)
        return request.granted
