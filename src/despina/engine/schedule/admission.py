"""Giving a waiting sequence a slot and blocks, once the cache has what it can have of its prompt.

A prefix may first have to come from another worker, or from host memory. Either is a *fetch*.
"""

import time
from itertools import takewhile

from despina.engine.cache.leases import Fetch
from despina.engine.cache.manager import CacheManager
from despina.engine.cache.prefixes import PrefixHit
from despina.engine.schedule.lora_slots import LoraSlots
from despina.engine.schedule.prompts import arriving
from despina.engine.schedule.sequences import Request, Sequence
from despina.engine.schedule.slot_state import HostSlotState
from despina.engine.schedule.waiting import WaitingLine
from despina.engine.steps import Arrival
from despina.protocol.generation import EngineInfo, EngineStats


class Admission:
    def __init__(
        self,
        info: EngineInfo,
        slots: HostSlotState,
        cache: CacheManager,
        waiting: WaitingLine,
        stats: EngineStats,
        *,
        may_preempt: bool,
    ) -> None:
        self._info, self._slots, self._cache, self._waiting = info, slots, cache, waiting
        self._stats, self._may_preempt = stats, may_preempt
        self._running, self._num_groups = slots.running, len(cache.groups.windows)
        self._fetches: dict[Fetch, list[Sequence]] = {}  # Each has a claim on a slot.
        self._new_fetches: list[Fetch] = []
        self.lora_slots = LoraSlots(info.max_lora_rank)
        self.preempted: set[Sequence] = set()
        self.prefix_hits: list[tuple[Request, int]] = []  # In tokens, until they are reported.

    def admit(self, sequence: Sequence, first: Sequence) -> int:
        """See `prefills.Admit`."""
        request, overtakes = sequence.request, sequence is not first
        has_slot = len(self._slots.free) > len(self._fetches) + overtakes
        if not (has_slot and self.lora_slots.has_room(request.adapter)):
            return 0
        hit = self._cache.find(sequence.allocation, sequence.reusable)
        headroom = self._headroom(request)
        if overtakes:
            headroom += self._cache.groups.growth(0, self._length_to_fit(first))
        if not (hit and self._cache.fits(hit, self._length_to_fit(sequence), headroom)):
            return 0
        if request.ticket and hit.num_tokens < len(sequence.reusable):
            keys, prefix = sequence.allocation.keys, sequence.tokens[:-1]
            if not overtakes and (fetch := self._cache.begin_fetch(request.ticket, keys, prefix)):
                self._await(fetch, request)
                self._new_fetches.append(fetch)
                request.ticket = None
            return 0
        host = self._cache.host
        in_host = host.match(sequence.allocation.keys, sequence.reusable) if host else 0
        if in_host > hit.num_tokens and (
            overtakes or self._begin_load(sequence, in_host, hit, headroom)
        ):
            return 0
        self._return_ticket(request)
        self.preempted.discard(sequence)
        self._occupy(sequence, hit)
        return len(sequence.tokens) - hit.num_tokens

    def withdraw(self, sequence: Sequence) -> None:
        """It has ended before it got a slot."""
        self._return_ticket(sequence.request)
        if sequence in self._waiting:
            self._dequeue(sequence)
        else:
            next(each for each in self._fetches.values() if sequence in each).remove(sequence)

    def take_fetches(self) -> list[Fetch]:
        fetches, self._new_fetches = self._new_fetches, []
        return fetches

    def finish_fetch(self, fetch: Fetch, seconds: float | None) -> list[Sequence]:
        """Gives the sequences that waited for it."""
        if (waiting := self._fetches.pop(fetch, None)) is None:  # It only gave the lease back.
            return []
        if seconds is None:
            self._stats.failed_fetches += bool(waiting)
        elif fetch.ticket:
            self._stats.fetches += 1
            self._stats.fetched_blocks += len(fetch.missing)
            self._stats.fetch_s += seconds
        self._cache.end_fetch(fetch, arrived=seconds is not None)
        return waiting

    def _length_to_fit(self, sequence: Sequence) -> int:
        return len(sequence.tokens) if self._may_preempt else sequence.request.limit

    def _begin_load(self, sequence: Sequence, length: int, hit: PrefixHit, headroom: int) -> bool:
        headroom += self._cache.groups.snapshot_blocks
        has_room = self._cache.fits(hit, self._length_to_fit(sequence), headroom)
        keys, prefix = sequence.allocation.keys, sequence.tokens[:length]
        fetch = has_room and self._cache.begin_load(keys, prefix)
        if fetch:
            sequence.request.on_device = hit.num_tokens
            self._await(fetch, sequence.request)
        return bool(fetch)

    def _await(self, fetch: Fetch, request: Request) -> None:
        """All samples of the prompt step out of the line, until the fetch has ended."""
        self._fetches[fetch] = [*takewhile(lambda each: each.request is request, self._waiting)]
        for sample in self._fetches[fetch]:
            self._dequeue(sample)

    def _headroom(self, arriving: Request) -> int:
        """The blocks to leave free: for the streams' growth, and a hand-off's snapshot."""
        table, groups = self._slots, self._cache.groups
        snapshot = groups.snapshot_blocks if arriving.context_only else 0
        if self._may_preempt:
            return snapshot + min(
                len(self._running) * self._num_groups, self._info.num_blocks // 16
            )
        return snapshot + sum(
            groups.growth(groups.blocks_for(int(table.room[slot])), int(table.limit[slot]))
            for slot in self._running
        )

    def _occupy(self, sequence: Sequence, hit: PrefixHit) -> None:
        request, allocation, changes = sequence.request, sequence.allocation, self._cache.changes
        slot = self._slots.occupy(sequence, hit.num_tokens)
        self._cache.allocate(
            allocation, slot, hit, len(sequence.tokens), hands_off=request.context_only
        )
        adapter = self.lora_slots.take(request.adapter, changes.adapters)
        tokens, media = arriving(sequence, self._info.vocab_size)
        state = sequence.seed, tokens, [[*each] for each in allocation.tables], adapter, media
        key = None
        if request.rules:
            changes.rules[key := id(request.rules)] = request.rules
        changes.arrivals.append(Arrival(slot, request.sampling, key, request.prompt_len, *state))
        reused = hit.num_tokens // self._info.block_size
        self._stats.reused_blocks += reused
        if not request.has_begun:
            self._stats.admitted_tokens += request.prompt_len
            self._stats.cached_tokens += hit.num_tokens
            if request.on_device is not None:
                self._stats.loaded_tokens += max(hit.num_tokens - request.on_device, 0)
            if hit.num_tokens:
                self.prefix_hits.append((request, hit.num_tokens))
        request.has_begun = True
        if (measures := sequence.measures) and not measures.first_scheduled_time_ns:
            measures.first_scheduled_time_ns = time.time_ns()
            measures.kv_cache_reused_blocks = reused

    def _return_ticket(self, request: Request) -> None:
        """Let the other side free its blocks."""
        if request.ticket:
            self._new_fetches.append(Fetch(request.ticket, [], {}))
        request.ticket = None

    def _dequeue(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        self.preempted.discard(sequence)
