"""Carries out steps on the device, without waiting for them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from despina.engine.graphs import Eager, Key
from despina.engine.logprobs import Logprobs, pick_logprobs
from despina.engine.slots import Slots, upload
from despina.engine.steps import Scoring, Step, StepResult
from despina.generation import EngineInfo, Logprob
from despina.kernels.interface import Batch, Int32Array, Residual, Spans
from despina.models.llama import Llama

_SCORED_ROWS = 128  # At a time: each takes a vocabulary's worth of floats, twice.


class Runner:
    """A step's plan goes to the device in one copy. It holds, each at a fixed place:

    - for each span that samples, its last row, its slot and the position of the new token
    - for each row, its slot and its position
    - the work of attention
    """

    def __init__(self, model: Llama, info: EngineInfo, mode: Eager, cache: Tensor) -> None:
        self._model, self._mode, self._cache = model, mode, cache
        self._device = device = model.backend.device
        self._slots = Slots(
            info.max_batch_size, info.max_seq_len, info.block_size, info.vocab_size, device
        )
        self._max_batch_size = info.max_batch_size
        self._stride = _aligned(info.max_batch_size)
        self.depth = 1 if device.type == "cpu" else 2

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Queue the step. The function that is returned waits for its result."""
        self._slots.apply(step.changes)
        for source, target in step.changes.copies:
            self._cache[:, target].copy_(self._cache[:, source])
        num_rows, num_sampled = int(step.spans.counts.sum()), len(step.serials)
        decode_only = num_rows == len(step.spans.slots)
        rows = self._mode.padded(num_rows, one_each=decode_only)
        plan, stream = self._forward(step.spans, num_sampled, rows, decode_only)
        scores = [self._score(stream, scoring) for scoring in step.scorings]
        wanted = (step.top_logprobs >= 0).nonzero()[0]
        token_ids, logprobs = plan[:0], None
        if num_sampled:
            logits = self._logits(plan, stream, self._mode.padded(num_sampled, one_each=True))
            if len(wanted):
                indices = upload(wanted, self._device)
                table = logits[indices].log_softmax(-1)  # Before sampling edits the logits.
            token_ids = self._sample(plan, logits)
            if not self._model.group.alone:
                self._agree(plan, token_ids[:num_sampled])
            if len(wanted):
                logprobs = pick_logprobs(table, token_ids[indices], int(step.top_logprobs.max()))
        token_ids = token_ids.to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self.depth > 1 else None

        def result() -> StepResult:
            if done:
                done.synchronize()
            read = logprobs.read(step.top_logprobs[wanted].tolist()) if logprobs else []
            return StepResult(
                token_ids.numpy()[:num_sampled],
                dict(zip(wanted.tolist(), read, strict=True)),
                [_read_scores(*each) for each in zip(step.scorings, scores, strict=True)],
            )

        return result

    def rehearse(self, rows: int, *, decode_only: bool) -> None:
        """Run a step that is all padding, in order to compile or capture it."""
        nothing = np.zeros(0, np.int32)
        plan, stream = self._forward(Spans(nothing, nothing, nothing), 0, rows, decode_only)
        if decode_only:
            self._sample(plan, self._logits(plan, stream, rows))

    def _forward(
        self, spans: Spans, num_sampled: int, rows: int, decode_only: bool
    ) -> tuple[Tensor, Residual]:
        ends = spans.counts.cumsum()
        samples = np.zeros((3, self._stride), np.int32)
        samples[1] = -1
        samples[:, :num_sampled] = (
            ends[:num_sampled] - 1,
            spans.slots[:num_sampled],
            (spans.starts + spans.counts)[:num_sampled],
        )
        places = _row_places(spans, _aligned(rows))
        work = self._model.backend.attention_work(spans, self._model.heads)
        plan = self._mode.place(np.concatenate([samples.ravel(), places.ravel(), work]))

        def forward() -> Residual:
            slots, positions = plan[samples.size :][: places.size].view(2, -1)[:, :rows]
            work = plan[samples.size + places.size :]
            state = self._slots
            batch = Batch(slots, positions, work, decode_only, state.tokens, state.block_tables)
            return self._model.forward(batch, self._cache)

        return plan, self._mode.run(Key("forward", rows, decode_only), forward)

    def _logits(self, plan: Tensor, stream: Residual, size: int) -> Tensor:
        return self._mode.run(Key("head", size), lambda: self._model.logits(stream, plan[:size]))

    def _sample(self, plan: Tensor, logits: Tensor) -> Tensor:
        size, state = logits.shape[0], self._slots

        def sample() -> Tensor:
            _, slots, positions = plan[: 3 * self._stride].view(3, -1)[:, :size]
            backend = self._model.backend
            return backend.sample(logits, slots, positions, state.tokens, state.sampling)

        return self._mode.run(Key("sample", size), sample)

    def _agree(self, plan: Tensor, token_ids: Tensor) -> None:
        """Every rank has sampled from the same logits. Rank 0 settles a difference in rounding."""
        _, slots, positions = plan[: 3 * self._stride].view(3, -1)[:, : len(token_ids)]
        self._model.group.broadcast(token_ids)
        self._slots.tokens[slots, positions] = token_ids

    def _score(self, stream: Residual, scoring: Scoring) -> list[Logprobs]:
        top_count = scoring.request.sampling.prompt_logprobs or 0
        next_tokens = upload(scoring.next_tokens, self._device)
        pieces, row = [], scoring.first_row
        for token_ids in next_tokens.split(min(_SCORED_ROWS, self._max_batch_size)):
            size = self._mode.padded(len(token_ids), one_each=True)
            rows = np.minimum(np.arange(size, dtype=np.int32), len(token_ids) - 1) + row
            logits = self._model.logits(stream, upload(rows, self._device))[: len(token_ids)]
            pieces.append(pick_logprobs(logits.log_softmax(-1), token_ids, top_count))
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


def _read_scores(scoring: Scoring, pieces: list[Logprobs]) -> list[Logprob]:
    top_count = scoring.request.sampling.prompt_logprobs or 0
    return [each for piece in pieces for each in piece.read([top_count] * len(piece.values))]


def _aligned(words: int) -> int:
    """Triton compiles a kernel anew for an address that is not a multiple of 16 bytes."""
    return -(-words // 4) * 4
