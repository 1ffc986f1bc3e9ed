"""Verifying drafts and making new ones, without waiting for the device.

The host plans a step before it learns how many drafts the last one accepted, and assumes that it
accepted all. The device keeps each slot's true position, and corrects the plan before it runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from despina.engine.execute.graphs import Eager, Key
from despina.engine.execute.plans import HAS_DRAFT, POSITION, ROW, SLOT, Plan, Plans
from despina.engine.execute.slot_state import DeviceSlotState, upload
from despina.engine.steps import Drafts
from despina.kernels.interface import Batch, Int32Array, Spans
from despina.models.decoder import LayerCache
from despina.models.drafters.base import Drafter

_NEVER = torch.iinfo(torch.int32).max


class Verifier:
    def __init__(self, plans: Plans, state: DeviceSlotState, mode: Eager, max_samples: int) -> None:
        self._plans, self._state, self._mode = plans, state, mode
        self._drafts = state.tokens.new_zeros(max_samples)  # By sample, which overwrites them.
        self._accepted = torch.zeros_like(self._drafts, dtype=torch.bool)

    def place(
        self, spans: Spans, drafts: Drafts, rows: int, samples: Int32Array, places: Int32Array
    ) -> Plan:
        """As `Plans.place`, with the true positions. The host's drafts are written there."""
        slots, assumed = samples[SLOT], drafts.assumed
        samples[HAS_DRAFT, :-1] = (slots[1:] == slots[:-1]) & (slots[1:] >= 0)
        if is_unsure := assumed.any():
            for_samples, for_places = np.zeros_like(samples), np.zeros_like(places)
            outcomes = self._state.outcome_indices(POSITION, np.arange(len(assumed)))
            outcomes = np.append(outcomes * (assumed > 0), 0)  # Padding has the slot -1.
            assumed = np.append(assumed, 0)
            samples[POSITION] -= assumed[slots]
            places[1:] -= assumed[places[0]]
            for_samples[POSITION], for_places[1:] = outcomes[slots], outcomes[places[0]]
        plan = self._plans.place(spans, rows, samples, places)
        if is_unsure:
            self._plans.add_outcomes(plan, for_samples, for_places)
        if len(drafts.given_rows):
            given = np.stack([drafts.given_rows, drafts.given_ids])
            given_rows, token_ids = upload(given, plan.words.device)
            own_slots, positions = plan.places[:2].index_select(1, given_rows)
            self._state.tokens[own_slots, positions] = token_ids
        return plan

    def keep_drafts(self, plan: Plan, size: int) -> None:
        """Before sampling."""

        def keep() -> None:
            _, positions, slots, _ = plan.samples(size)
            self._drafts[:size] = self._state.tokens[slots, positions]

        self._mode.run(Key("keep drafts", size), keep)

    def accept(self, plan: Plan, size: int) -> Tensor:
        """Whether each sample is the draft that stood in its place.

        A sequence goes on from the first that is not.
        """

        def accept() -> None:
            samples = plan.samples(size)
            sampled = self._state.tokens[samples[SLOT], samples[POSITION]]
            accepted = (sampled == self._drafts[:size]) & (samples[HAS_DRAFT] > 0)
            self._accepted[:size] = accepted
            ends = samples[:SLOT].masked_fill(accepted, _NEVER)
            columns = (samples[SLOT] + 1).long().expand_as(ends)
            self._state.outcomes.scatter_reduce_(1, columns, ends, "amin", include_self=False)

        self._mode.run(Key("accept", size), accept)
        return self._accepted[:size]


class DraftRunner:
    def __init__(
        self,
        drafter: Drafter,
        caches: Sequence[LayerCache],
        plans: Plans,
        state: DeviceSlotState,
        mode: Eager,
    ) -> None:
        self._drafter, self._caches = drafter, caches
        self._plans, self._state, self._mode = plans, state, mode

    def catch_up(self, key: Key, batches: Callable[[], list[Batch]]) -> None:
        """On the rows of the forward pass with that key. The last of `batches` are its layers'."""

        def catch_up() -> None:
            own = batches()[-len(self._caches) :]
            own = [replace(each, rope_positions=None, media=()) for each in own]
            self._drafter.catch_up(own, self._caches)

        self._mode.run(Key("catch up", key.rows, key.decode_only), catch_up)

    def draft(self, slots: Int32Array, assumed: Int32Array, count: int, size: int) -> list[Tensor]:
        """Put so many drafts after each slot's newest token, which is at `assumed` or before it.

        Gives them on the host, by draft and then by slot. One plan serves all the passes.
        """
        plans, state, lookahead = self._plans, self._state, self._drafter.lookahead
        ones = np.ones_like(slots)
        first = Spans(slots, -lookahead * ones, ones)  # Relative to the newest token.
        samples, places = plans.samples(first, np.arange(len(slots))), plans.places(first, size)
        samples[ROW], samples[POSITION, : len(slots)] = 0, 1
        plan = plans.place(Spans(slots, assumed + count - 1, ones), size, samples, places)
        for_samples, for_places = np.zeros_like(samples), np.zeros_like(places)
        for field in (ROW, POSITION):
            for_samples[field, : len(slots)] = state.outcome_indices(field, slots)
        for_places[1, : len(slots)] = for_samples[POSITION, : len(slots)]
        plans.add_outcomes(plan, for_samples, for_places)
        return [self._next_draft(plan, len(slots)) for _ in range(count)]

    def _next_draft(self, plan: Plan, count: int) -> Tensor:
        state, decoder = self._state, self._drafter.decoder

        def draft() -> Tensor:
            rows, positions, slots, _ = plan.samples(plan.rows)
            logits = self._drafter.draft(rows, self._plans.batches(plan, True), self._caches)
            ids = decoder.backend.sample(logits, slots, positions, state.tokens, state.sampling)
            torch.arange(plan.rows, out=rows)
            positions += 1
            plan.places[1].add_(1)
            return ids

        token_ids = self._mode.run(Key("draft", plan.rows), draft)[:count]
        if count and not decoder.group.alone:
            _, positions, slots, _ = plan.samples(count)
            state.agree(decoder.group, slots, positions - 1, token_ids)
        return token_ids.to("cpu", non_blocking=True, copy=True)
