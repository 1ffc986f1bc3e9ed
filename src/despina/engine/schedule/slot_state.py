"""The running sequences, in arrays by slot, so that a step takes no Python work for each."""

import numpy as np

from despina.engine.schedule.sequences import Sequence
from despina.engine.steps import Report
from despina.kernels.interface import Int32Array
from despina.protocol.generation import EngineInfo


class HostSlotState:
    def __init__(self, info: EngineInfo) -> None:
        slots, self._block_size = info.max_batch_size, info.block_size
        self.running: dict[int, Sequence] = {}  # By slot, oldest first.
        self.free = list(reversed(range(slots)))
        self.constrained: set[int] = set()  # They have a grammar.
        self.num_ending = np.zeros(info.vocab_size, np.int32)  # By token: sequences it may end.

        self.tokens = np.zeros((slots, info.max_seq_len), np.int32)  # Those confirmed.
        self.confirmed = np.zeros(slots, np.int32)  # Tokens that the host has seen.
        self.computed = np.zeros(slots, np.int32)  # Tokens that are in some step, but for drafts.
        self.unverified = np.zeros(slots, np.int32)  # Drafts in the steps that are under way.
        self.drafted = np.zeros(slots, np.int32)  # Drafts on the device, for its next step.
        self.has_gap = np.zeros(slots, np.bool_)  # In the drafter's KV, so it gets no drafts.
        self.limit = np.zeros(slots, np.int32)
        self.room = np.zeros(slots, np.int32)  # Tokens that its blocks hold.
        self.decoding = np.zeros(slots, np.bool_)  # One token behind, and short of its limit.
        self.one_step = np.zeros(slots, np.bool_)  # Its request brought drafts, and ends with them.
        self.watched = np.zeros(slots, np.bool_)  # Each of its tokens needs a look.
        self.client = np.zeros(slots, np.int32)
        self.id = np.zeros(slots, np.int64)
        # It changes when the sequence leaves, which voids the steps that are still under way.
        self.serial = np.zeros(slots, np.int64)
        self._reported = np.zeros(slots, np.bool_)

    def occupy(self, sequence: Sequence, computed: int) -> int:
        slot = sequence.slot = self.free.pop()
        request = sequence.request
        self.running[slot] = sequence
        self.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        self.confirmed[slot], self.computed[slot] = len(sequence.tokens), computed
        self.limit[slot] = request.limit
        self.room[slot] = -(-len(sequence.tokens) // self._block_size) * self._block_size
        self._reported[slot] = request.sampling.logprobs is not None
        owes_scores = request.prompt_logprobs is not None
        self.watched[slot] = bool(owes_scores or sequence.matcher or sequence.measures)
        self.client[slot], self.id[slot] = request.client, sequence.id
        self.num_ending[request.endings.last_tokens] += 1
        self.one_step[slot] = request.draft is not None
        self.unverified[slot] = self.drafted[slot] = 0
        self.has_gap[slot] = False
        if sequence.matcher:
            self.constrained.add(slot)
        return slot

    def vacate(self, slot: int) -> None:
        sequence = self.running.pop(slot)
        sequence.slot, sequence.tokens = None, self.known(slot).copy()
        self.num_ending[sequence.request.endings.last_tokens] -= 1
        self.decoding[slot] = False
        self.serial[slot] += 1
        self.constrained.discard(slot)
        self.free.append(slot)

    def assumed(self, slots: Int32Array | int) -> Int32Array:
        """The position of the next row, if all unverified drafts are accepted."""
        positions: Int32Array = self.computed[slots] + self.unverified[slots]
        return positions

    def update_decoding(self, slots: Int32Array) -> None:
        """For slots whose prompts are computed."""
        self.decoding[slots] = (self.assumed(slots) + 1 < self.limit[slots]) & ~self.one_step[slots]

    def known(self, slot: int) -> Int32Array:
        return self.tokens[slot, : self.confirmed[slot]]

    def reports(self, sampling: Int32Array) -> list[Report]:
        """`sampling` has the slot of each of a step's samples."""
        reports = []
        for sample in self._reported[sampling].nonzero()[0].tolist():
            request = self.running[slot := sampling[sample]].request
            asked, is_first = request.sampling, self.computed[slot] == request.prompt_len
            logits = asked.logits or (asked.prompt_logits and bool(is_first))
            reports.append(Report(sample, asked.logprobs or 0, logits, request.is_beam))
        return reports
