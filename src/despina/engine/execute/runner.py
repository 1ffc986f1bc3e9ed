"""Carries out steps on the device, without waiting for them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from despina.engine.cache.layout import CacheLayout
from despina.engine.execute.graphs import Eager, Key
from despina.engine.execute.logprobs import Logprobs, Reporting, pick_logprobs
from despina.engine.execute.media import MediaRunner
from despina.engine.execute.offload import HostBlocks
from despina.engine.execute.slot_state import DeviceSlotState, upload
from despina.engine.steps import Changes, Masks, Scoring, Step, StepResult
from despina.kernels.interface import Batch, Int32Array, MediaRows, Residual, Spans
from despina.models.decoder import Decoder, Hidden, Unfinished
from despina.models.encoder import Encoder
from despina.models.lora.weights import LoraWeights
from despina.protocol.generation import EngineInfo

_SCORED_ROWS = 128  # At a time: each takes a vocabulary's worth of floats, twice.
_NO_TOKENS = torch.empty(0, dtype=torch.int32)


class Runner:
    """A step's plan goes to the device in one copy. It holds, each at a fixed place:

    - for each span that samples, its last row, its slot and the position of the new token
    - for each row, its slot and its position, and with multimodal RoPE its entry in that table
    - the work of the first layer's mixer

    Mixers that divide their work differently have a plan each, in a copy of its own.
    """

    def __init__(
        self, model: Decoder, info: EngineInfo, mode: Eager, layout: CacheLayout, pool: Tensor
    ) -> None:
        self._model, self._mode = model, mode
        self._device = device = model.backend.device
        self._slots = DeviceSlotState(info, len(layout.windows), device)
        states = layout.new_states(info.max_batch_size, device)
        self.caches, self._layer_caches = [pool, states], layout.views(pool, states)
        self._pool, self._states = pool.view(torch.int64), states.view(torch.int64)  # For copies.
        self._host = HostBlocks(self._pool, info.num_host_blocks) if info.num_host_blocks else None
        self._planners = [*dict.fromkeys(model.planners)]
        # For each layer, which plan and which block table it reads.
        self._sources = [
            (self._planners.index(planner), layout.group(layer))
            for layer, planner in enumerate(model.planners)
        ]
        shape = info.max_num_tokens, info.hidden_size
        self._prompt_embeddings = torch.empty(shape, dtype=model.backend.dtype, device=device)
        self._lora = LoraWeights(model, info.max_num_tokens)
        self._media = MediaRunner(model, info) if info.encoder else None
        self._bits = (1 << torch.arange(8, device=device)).to(torch.uint8)
        self._max_batch_size = info.max_batch_size
        self._stride = _aligned(info.max_batch_size)
        self.depth = 1 if device.type == "cpu" else 2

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
            return self._finished(_NO_TOKENS, None, []) if stages.is_last else self._pass_on(passed)
        decode_only = num_rows == len(step.spans.slots)
        rows = self._mode.padded(num_rows, one_each=decode_only)
        key = Key("forward", rows, decode_only, step.adapted)
        media = self._media.rows(step.spans) if self._media else []
        plan, hidden = self._forward(step.spans, step.sampled, key, media)
        if copying:
            copying.join()
        if not stages.is_last:
            assert isinstance(hidden, Residual)
            return self._pass_on(hidden.values[:num_rows])
        if self._model.pooler and num_sampled:
            return self._finished(_NO_TOKENS, None, [], self._pool_rows(plan, hidden, step))
        scores = [self._score(hidden, scoring) for scoring in step.scorings]
        token_ids, reporting = plan[:0], None
        if num_sampled:
            size = self._mode.padded(num_sampled, one_each=True)
            logits = (
                self._model.logits(hidden, plan[:size])
                if media
                else self._logits(plan, hidden, size)
            )
            if step.reports:  # Before masks and sampling edit the logits.
                reporting = Reporting(step, logits, self._slots)
            self._restrict(logits, masks)
            token_ids = self._sample(plan, logits)
            if not self._model.group.alone:
                self._agree(plan, token_ids[:num_sampled])
            if reporting:
                reporting.pick(token_ids)
        return self._finished(token_ids[:num_sampled], reporting, scores)

    def _pass_on(self, stream: Tensor) -> Callable[[], StepResult]:
        self._model.stages.send(stream)
        return lambda: StepResult(_NO_TOKENS.numpy(), {}, [])

    def _finished(
        self,
        token_ids: Tensor,
        reporting: Reporting | None,
        scores: list[list[Logprobs]],
        pooled: Tensor = _NO_TOKENS,
    ) -> Callable[[], StepResult]:
        if not (len(token_ids) or self._model.group.alone):
            # A fetch may overwrite a step's blocks, on every rank, once rank 0 has its result. So
            # a collective must follow the last write to the cache, as one does before sampling.
            self._model.group.all_reduce(torch.zeros(1, device=self._device))
        token_ids = token_ids.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self.depth > 1 else None

        def result() -> StepResult:
            if done:
                done.synchronize()
            return StepResult(
                token_ids.numpy(),
                reporting.read() if reporting else {},
                [[each for piece in pieces for each in piece.read()] for pieces in scores],
                [each.tobytes() for each in pooled.numpy()],
            )

        return result

    def warm_up(self, rows: int, *, decode_only: bool, adapted: bool = False) -> None:
        """Run a step that is all padding, in order to compile or capture it."""
        nothing, key = np.zeros(0, np.int32), Key("forward", rows, decode_only, adapted)
        if adapted:
            self._lora.cover_all()
        plan, hidden = self._forward(Spans(nothing, nothing, nothing), nothing, key)
        if decode_only and self._model.stages.is_last and not isinstance(self._model, Encoder):
            logits = self._logits(plan, hidden, rows)
            if not self._model.pooler:
                self._sample(plan, logits)
            key = Key("forward", self._mode.padded(rows, one_each=False))
            self._logits(*self._forward(Spans(nothing, nothing, nothing), nothing, key), rows)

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

    def _forward(
        self, spans: Spans, sampled: Int32Array, key: Key, media: Sequence[MediaRows] = ()
    ) -> tuple[Tensor, Hidden]:
        rows, samples = key.rows, np.zeros((3, self._stride), np.int32)
        samples[1] = -1
        samples[:, : len(sampled)] = (
            spans.counts.cumsum()[sampled] - 1,
            spans.slots[sampled],
            (spans.starts + spans.counts)[sampled],
        )
        places = _row_places(spans, _aligned(rows))
        if self._media and self._model.multimodal_rope:
            places = np.vstack([places, self._media.rope_positions(spans, places[1])])
        for each in media:
            if each.levels is not None:
                self._prompt_embeddings[each.rows] = each.levels[0]
        work, *others = (planner(spans, params) for planner, params in self._planners)
        other_plans = [self._mode.place(each, index) for index, each in enumerate(others, 1)]
        plan = self._mode.place(np.concatenate([samples.ravel(), places.ravel(), work]))

        def forward() -> Hidden:
            slots, positions, *rope = plan[samples.size :][: places.size].view(places.shape)[
                :, :rows
            ]
            works, state = [plan[samples.size + places.size :], *other_plans], self._slots
            batches = {
                (work, group): Batch(
                    *(slots, positions, works[work], key.decode_only, state.tokens),
                    state.block_tables[group],
                    self._prompt_embeddings,
                    rope[0] if rope else None,
                    media,
                )
                for work, group in set(self._sources)
            }
            model = self._lora.applied(state.adapters[slots]) if key.adapted else self._model
            return model.forward([batches[each] for each in self._sources], self._layer_caches)

        return plan, forward() if media else self._mode.run(key, forward)

    def _logits(self, plan: Tensor, hidden: Hidden, size: int) -> Tensor:
        key = Key("finish and head" if isinstance(hidden, Unfinished) else "head", size)
        return self._mode.run(key, lambda: self._model.logits(hidden, plan[:size]))

    def _pool_rows(self, plan: Tensor, hidden: Hidden, step: Step) -> Tensor:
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
        if listed := list(masks):
            rows, bits = (upload(np.array(x), self._device) for x in zip(*listed, strict=True))
            banned = (bits[:, :, None] & self._bits).flatten(1)[:, : logits.shape[1]] == 0
            logits[rows] = logits[rows].masked_fill_(banned, -torch.inf)

    def _sample(self, plan: Tensor, logits: Tensor) -> Tensor:
        size, state = logits.shape[0], self._slots

        def sample() -> Tensor:
            _, slots, positions = plan[: 3 * self._stride].view(3, -1)[:, :size]
            backend = self._model.backend
            if restrict := self._model.restrict:
                restrict(logits, state.tokens[slots], state.prompt_lens[slots], positions)
            return backend.sample(logits, slots, positions, state.tokens, state.sampling)

        return self._mode.run(Key("sample", size), sample)

    def _agree(self, plan: Tensor, token_ids: Tensor) -> None:
        """Every rank has sampled from the same logits. Rank 0 settles a difference in rounding."""
        _, slots, positions = plan[: 3 * self._stride].view(3, -1)[:, : len(token_ids)]
        self._model.group.broadcast(token_ids)
        self._slots.tokens[slots, positions] = token_ids

    def _score(self, hidden: Hidden, scoring: Scoring) -> list[Logprobs]:
        next_tokens = upload(scoring.next_tokens, self._device)
        pieces, row = [], scoring.first_row
        for token_ids in next_tokens.split(min(_SCORED_ROWS, self._max_batch_size)):
            size = self._mode.padded(len(token_ids), one_each=True)
            rows = np.minimum(np.arange(size, dtype=np.int32), len(token_ids) - 1) + row
            logits = self._model.logits(hidden, upload(rows, self._device))[: len(token_ids)]
            kept = logits.clone() if scoring.logits else None
            pieces.append(pick_logprobs(logits.log_softmax(-1), token_ids, scoring.top, kept))
            row += len(token_ids)
        return pieces


def _row_places(spans: Spans, rows: int) -> Int32Array:
    """[(slot, position), row]"""
    places = np.zeros((2, rows), np.int32)
    slots, positions = spans.slots.repeat(spans.counts), spans.starts
    if len(slots) > len(positions):
        first_rows = spans.counts.cumsum() - spans.counts
        positions = (positions - first_rows).repeat(spans.counts) + np.arange(len(slots))
    places[:, : len(slots)] = slots, positions
    places[0, len(slots) :] = -1
    return places


def _aligned(words: int) -> int:
    """Triton compiles a kernel anew for an address that is not a multiple of 16 bytes."""
    return -(-words // 4) * 4
