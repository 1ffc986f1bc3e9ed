"""Carries out steps on the device, without waiting for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from despina.engine.cache.layout import CacheLayout
from despina.engine.execute.graphs import Eager, Key
from despina.engine.execute.logprobs import Logprobs, Reporting, log_softmax, pick_logprobs
from despina.engine.execute.media import MediaRunner
from despina.engine.execute.offload import HostBlocks
from despina.engine.execute.plans import Plan, Plans
from despina.engine.execute.slot_state import DeviceSlotState, upload
from despina.engine.execute.speculation import DraftRunner, Verifier
from despina.engine.steps import Bitmask, Changes, Drafts, Masks, Scoring, Step, StepResult
from despina.kernels.interface import Int32Array, MediaRows, Residual, Spans
from despina.models.decoder import Decoder, Hidden, Unfinished
from despina.models.drafters.base import Drafter
from despina.models.encoder import Encoder
from despina.models.lora.weights import LoraWeights
from despina.protocol.generation import EngineInfo

_SCORED_ROWS = 128  # At a time: each takes a vocabulary's worth of floats, twice.
_NO_TOKENS = torch.empty(0, dtype=torch.int32)


@dataclass(slots=True)
class _Outputs:
    """On their way to the host. Read them once the step has ended."""

    token_ids: Tensor = _NO_TOKENS
    reporting: Reporting | None = None
    scores: Sequence[list[Logprobs]] = ()
    pooled: Tensor = _NO_TOKENS
    accepted: Tensor = _NO_TOKENS
    drafts: Sequence[Tensor] = ()

    def read(self) -> StepResult:
        return StepResult(
            self.token_ids.numpy(),
            self.reporting.read() if self.reporting else {},
            [[each for piece in pieces for each in piece.read()] for pieces in self.scores],
            [each.tobytes() for each in self.pooled.numpy()],
            self.accepted.numpy(),
            np.array([each.numpy() for each in self.drafts], np.int32),
        )


class Runner:
    def __init__(
        self,
        model: Decoder,
        info: EngineInfo,
        mode: Eager,
        layout: CacheLayout,
        pool: Tensor,
        drafter: Drafter | None = None,
    ) -> None:
        """In the layout, a drafter's layers follow the model's."""
        self._model, self._mode = model, mode
        self._device = device = model.backend.device
        self._slots = DeviceSlotState(info, len(layout.windows), device)
        states = layout.new_states(info.max_batch_size, device)
        self.caches, self._layer_caches = [pool, states], layout.views(pool, states)
        self._pool, self._states = pool.view(torch.int64), states.view(torch.int64)  # For copies.
        self._host = HostBlocks(self._pool, info.num_host_blocks) if info.num_host_blocks else None
        count, self._drafter = len(model.keeps), None
        planners = [*model.planners, *(drafter.decoder.planners if drafter else ())]
        groups = [*map(layout.group, range(len(planners)))]
        self._plans = Plans("step", planners, groups, self._slots, mode, info.max_samples)
        self._verifier = Verifier(self._plans, self._slots, mode, info.max_samples)
        if drafter:
            layers = planners[count:], groups[count:]
            plans = Plans("drafts", *layers, self._slots, mode, info.max_samples)
            caches = self._layer_caches[count:]
            self._drafter = DraftRunner(drafter, caches, plans, self._slots, mode)
        shape = info.max_num_tokens, info.hidden_size
        self._prompt_embeddings = torch.empty(shape, dtype=model.backend.dtype, device=device)
        self._lora = LoraWeights(model, info.max_num_tokens)
        self._media = MediaRunner(model, info) if info.encoder else None
        self._max_batch_size = info.max_batch_size
        self.depth = 1 if device.type == "cpu" else 2
        # As an external event, it is recorded by each replay of a graph.
        self._near_end = torch.cuda.Event(external=True) if self.depth > 1 else None
        model.on_last_quarter = self._near_end.record if self._near_end else None

    def await_near_end(self) -> None:
        """Wait until the newest step is in its last layers, if the model tells."""
        if self._near_end:
            self._near_end.synchronize()

    def launch(self, step: Step, masks: Masks) -> Callable[[], StepResult]:
        """Queue the step. The function that is returned waits for its result."""
        self._apply(step.changes)
        if copying := self._host if step.changes.stores or step.changes.loads else None:
            copying.start(step.changes)
        num_rows, num_sampled = int(step.spans.counts.sum()), len(step.sampled)
        # Even a step with no rows passes one on, so that its result follows all stages' changes.
        stages, passed = self._model.stages, self._prompt_embeddings[: max(num_rows, 1)]
        if stages.rank:
            stages.receive(passed)
        if not num_rows:
            if copying:
                copying.join()
            return self._finished(_Outputs()) if stages.is_last else self._pass_on(passed)
        decode_only = num_rows == len(step.spans.slots)
        rows = self._mode.padded(num_rows, one_each=decode_only)
        key = Key("forward", rows, decode_only, step.adapted)
        media = self._media.rows(step.spans) if self._media else []
        plan = self._plan(step.spans, step.sampled, rows, step.drafts)
        hidden = self._forward(plan, key, media)
        if copying:
            copying.join()
        if not stages.is_last:
            assert isinstance(hidden, Residual)
            return self._pass_on(hidden.values[:num_rows])
        if self._model.pooler and num_sampled:
            return self._finished(_Outputs(pooled=self._pool_rows(plan, hidden, step)))
        outputs = _Outputs(scores=[self._score(hidden, scoring) for scoring in step.scorings])
        if num_sampled:
            size = self._mode.padded(num_sampled, one_each=True)
            logits = (
                self._model.logits(hidden, plan.sampled_rows(size))
                if media
                else self._logits(plan, hidden, size)
            )
            self._choose(step, plan, logits, masks, outputs)
        if self._drafter and not step.skips_drafter:
            self._drafter.catch_up(key, lambda: self._plans.batches(plan, key.decode_only))
        if self._drafter and (drafts := step.drafts) and drafts.num_next:
            size = self._mode.padded(len(drafts.next_slots), one_each=True)
            order = drafts.next_slots, drafts.next_assumed, drafts.num_next
            outputs.drafts = self._drafter.draft(*order, size)
        return self._finished(outputs)

    def _choose(
        self, step: Step, plan: Plan, logits: Tensor, masks: Masks, outputs: _Outputs
    ) -> None:
        count, size = len(step.sampled), len(logits)
        if step.reports:  # Before masks and sampling edit the logits.
            outputs.reporting = Reporting(step, logits, self._slots)
        if step.drafts:
            self._verifier.keep_drafts(plan, size)
        self._restrict(logits, masks)
        token_ids = self._sample(plan, logits)
        if not self._model.group.alone:
            _, positions, slots, _ = plan.samples(count)
            self._slots.agree(self._model.group, slots, positions, token_ids[:count])
        if outputs.reporting:
            outputs.reporting.pick(token_ids)
        outputs.token_ids = token_ids[:count].to("cpu", non_blocking=True, copy=True)
        if step.drafts:
            accepted = self._verifier.accept(plan, size)[:count]
            outputs.accepted = accepted.to("cpu", non_blocking=True, copy=True)

    def _pass_on(self, stream: Tensor) -> Callable[[], StepResult]:
        self._model.stages.send(stream)
        return _Outputs().read

    def _finished(self, outputs: _Outputs) -> Callable[[], StepResult]:
        ends_in_collective = len(outputs.drafts if self._drafter else outputs.token_ids)
        if not (ends_in_collective or self._model.group.alone):
            # A fetch may overwrite a step's blocks, on every rank, once rank 0 has its result. So
            # a collective must follow the last write to the cache, as one does after sampling.
            self._model.group.all_reduce(torch.zeros(1, device=self._device))
        done = torch.cuda.current_stream().record_event() if self.depth > 1 else None

        def result() -> StepResult:
            if done:
                done.synchronize()
            return outputs.read()

        return result

    def warm_up(self, rows: int, *, decode_only: bool, adapted: bool = False) -> None:
        """Run a step that is all padding, in order to compile or capture it."""
        nothing, key = np.zeros(0, np.int32), Key("forward", rows, decode_only, adapted)
        if adapted:
            self._lora.cover_all()
        plan = self._plan(Spans(nothing, nothing, nothing), nothing, rows)
        hidden = self._forward(plan, key)
        if decode_only and self._model.stages.is_last and not isinstance(self._model, Encoder):
            logits = self._logits(plan, hidden, rows)
            if not self._model.pooler:
                allow_all = np.full((1, -(-logits.shape[1] // 32)), -1, np.int32)
                self._verifier.keep_drafts(plan, rows)
                self._restrict(logits, [Bitmask(np.zeros(1, np.int32), allow_all)])
                self._sample(plan, logits)
                self._verifier.accept(plan, rows)
        if self._drafter:
            self._drafter.catch_up(key, lambda: self._plans.batches(plan, decode_only))
            if decode_only:
                self._drafter.draft(nothing, nothing, 1, rows)
        if decode_only and self._model.stages.is_last and not isinstance(self._model, Encoder):
            key = Key("forward", self._mode.padded(rows, one_each=False))
            mixed = self._plan(Spans(nothing, nothing, nothing), nothing, key.rows)
            self._logits(mixed, self._forward(mixed, key), rows)

    def _apply(self, changes: Changes) -> None:
        if self._host:
            self._host.store(changes.urgent_stores)
        self._slots.apply(changes)
        if self._media:
            self._media.apply(changes)
        pool, states = self._pool, self._states
        for slot, blocks in changes.saves:
            pool.index_copy_(1, upload(np.array(blocks), self._device), states[slot])
        for slot, blocks in changes.restores:
            if blocks:
                torch.index_select(
                    pool, 1, upload(np.array(blocks), self._device), out=states[slot]
                )
            else:
                states[slot].zero_()
        for sources, targets in changes.copies:
            for target, pages in zip(targets, [pool[:, x].clone() for x in sources], strict=True):
                pool[:, target] = pages
        for load in changes.adapters:
            if self._lora.load(*load):
                self._mode.forget_adapted()
        for rows, values in changes.prompt_embeddings:
            embedded = upload(values, self._device).view(-1, self._prompt_embeddings.shape[1])
            embedded = embedded.float() * self._model.input_scale
            self._prompt_embeddings[upload(rows, self._device)] = embedded.to(
                self._prompt_embeddings.dtype
            )

    def _plan(
        self, spans: Spans, sampled: Int32Array, rows: int, drafts: Drafts | None = None
    ) -> Plan:
        samples, places = self._plans.samples(spans, sampled), self._plans.places(spans, rows)
        if self._media and self._model.multimodal_rope:
            places = np.vstack([places, self._media.rope_positions(spans, places[1])])
        if drafts:
            return self._verifier.place(spans, drafts, rows, samples, places)
        return self._plans.place(spans, rows, samples, places)

    def _forward(self, plan: Plan, key: Key, media: Sequence[MediaRows] = ()) -> Hidden:
        for each in media:
            if each.levels is not None:
                self._prompt_embeddings[each.rows] = each.levels[0]

        def forward() -> Hidden:
            batches = self._plans.batches(plan, key.decode_only, self._prompt_embeddings, media)
            model, count = self._model, len(self._model.keeps)
            if key.adapted:
                model = self._lora.applied(self._slots.adapters[batches[0].slots])
            return model.forward(batches[:count], self._layer_caches[:count])

        return forward() if media else self._mode.run(key, forward)

    def _logits(self, plan: Plan, hidden: Hidden, size: int) -> Tensor:
        key = Key("finish and head" if isinstance(hidden, Unfinished) else "head", size)
        return self._mode.run(key, lambda: self._model.logits(hidden, plan.sampled_rows(size)))

    def _pool_rows(self, plan: Plan, hidden: Hidden, step: Step) -> Tensor:
        pooler, count, lengths = self._model.pooler, len(step.sampled), step.spans.counts
        assert pooler
        if isinstance(self._model, Encoder):
            assert isinstance(hidden, Residual)
            rows = pooler.reduce(hidden.values, upload(lengths, self._device), int(lengths.sum()))
        else:
            rows = self._logits(plan, hidden, self._mode.padded(count, one_each=True))[:count]
        return pooler.project(rows).to("cpu", non_blocking=True)

    def _restrict(self, logits: Tensor, masks: Masks) -> None:
        """On a GPU, the masks are worked out while the forward pass runs."""
        for mask in masks:
            self._model.backend.apply_bitmask(logits, *(upload(x, self._device) for x in mask))

    def _sample(self, plan: Plan, logits: Tensor) -> Tensor:
        size, state = logits.shape[0], self._slots

        def sample() -> Tensor:
            _, positions, slots, _ = plan.samples(size)
            backend = self._model.backend
            if restrict := self._model.restrict:
                restrict(logits, state.tokens[slots], state.prompt_lens[slots], positions)
            return backend.sample(logits, slots, positions, state.tokens, state.sampling)

        return self._mode.run(Key("sample", size), sample)

    def _score(self, hidden: Hidden, scoring: Scoring) -> list[Logprobs]:
        next_tokens = upload(scoring.next_tokens, self._device)
        pieces, row = [], scoring.first_row
        for token_ids in next_tokens.split(min(_SCORED_ROWS, self._max_batch_size)):
            size = self._mode.padded(len(token_ids), one_each=True)
            rows = np.minimum(np.arange(size, dtype=np.int32), len(token_ids) - 1) + row
            logits = self._model.logits(hidden, upload(rows, self._device))[: len(token_ids)]
            kept = logits.clone() if scoring.logits else None
            pieces.append(pick_logprobs(log_softmax(logits), token_ids, scoring.top, kept))
            row += len(token_ids)
        return pieces
