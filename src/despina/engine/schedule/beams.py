"""Beam search, as a client of the scheduler.

Each beam is a sequence that ends after one step, with its best next tokens. Those that are chosen
come back as new sequences, which find their parents' blocks in the prefix cache. So beams share
blocks, and wait or are preempted, just as other requests do. The rules are those of `transformers`.
"""

import heapq
import time
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import msgspec

from despina.engine.schedule.scheduler import Scheduler
from despina.engine.schedule.sequences import Sequence
from despina.protocol.attachments import Beams
from despina.protocol.generation import FinishReason, GenerateRequest, Logprob
from despina.protocol.messages import StepOutput

CLIENT = -1
_MOST_ENDINGS = 7  # Tokens that may end a beam, for which spare candidates are kept.


class _Beam(NamedTuple):
    sequence: Sequence
    total: float
    logprobs: list[Logprob]


class _Finished(NamedTuple):
    score: float
    beam: _Beam
    reason: FinishReason


class _Search:
    def __init__(
        self, client: int, first_id: int, request: GenerateRequest, root: Sequence
    ) -> None:
        assert request.beams
        self.client, self.first_id, self.asked, self.root = client, first_id, request, root
        self.open_ids = set(range(first_id, first_id + request.num_samples))
        self._settings: Beams = request.beams
        self._limit, endings = root.request.limit, len(root.request.endings.last_tokens)
        self._candidates = request.beams.width * (1 + min(max(endings, 1), _MOST_ENDINGS))
        most = max(self._candidates, request.sampling.logprobs or 0)
        root.request.sampling = msgspec.structs.replace(root.request.sampling, logprobs=most)
        root.request.limit, root.request.is_beam = len(root.tokens) + 1, True
        self.beams = [_Beam(root, 0.0, [])]
        self.choices: dict[int, Logprob] = {}  # By the id of each beam that has taken its step.
        self.finished: list[_Finished] = []
        self.prompt_logprobs: list[Logprob] | None = None
        self.tails: list[bytes] = []  # The keys of the blocks from which the beams go on.

    def advance(self, ids: "count[int]") -> None:
        """Replace the beams by their best continuations, or by none if the search is over."""
        width, parent = self._settings.width, self.beams[0].sequence
        request = replace(parent.request, limit=parent.request.limit + 1)
        ranked = heapq.nlargest(
            self._candidates,
            (
                (beam.total + value, beam, token, value)
                for beam in self.beams
                for token, value in self.choices[beam.sequence.id].top
            ),
            key=lambda each: each[0],
        )
        length, self.beams = len(parent.tokens) - request.prompt_len, []
        for rank, (total, beam, token, value) in enumerate(ranked):
            if rank and (total == -float("inf") or len(self.beams) == width):
                break
            choices = self.choices[beam.sequence.id]
            logprob = Logprob(
                value, choices.top[: self.asked.sampling.logprobs or 0], choices.logits
            )
            sequence = beam.sequence.continued(request, next(ids), token)
            child = _Beam(sequence, total, [*beam.logprobs, logprob])
            if not (reason := request.finish_reason(sequence.tokens, self._limit)):
                self.beams.append(child)
            elif rank < width:
                self.finished.append(_Finished(self._score(total, length), child, reason))
        self.finished, self.choices = heapq.nlargest(width, self.finished, lambda x: x.score), {}
        if self.beams and len(self.finished) == width and not self._may_improve(length):
            self.beams = []

    def answer(self, output: StepOutput) -> None:
        """If fewer have finished than were asked for, the last is repeated."""
        for each in sorted(self.open_ids):
            _, beam, reason = self.finished[min(each - self.first_id, len(self.finished) - 1)]
            output.ids += [each] * len(beam.logprobs)
            output.token_ids += beam.sequence.tokens[len(self.asked.prompt) :].tolist()
            output.finished[each] = reason
            if self.asked.sampling.logprobs is not None:
                output.logprobs[each] = beam.logprobs
            if self.root.measures:
                self.root.measures.last_token_time_ns = time.time_ns()
                output.measures[each] = self.root.measures
        if self.prompt_logprobs is not None:
            output.prompt_logprobs[min(self.open_ids)] = self.prompt_logprobs

    def _may_improve(self, length: int) -> bool:
        settings = self._settings
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = self._limit - len(self.asked.prompt)
        best = self._score(self.beams[0].total, length)
        return settings.early_stopping is not True and best > self.finished[-1].score

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self._settings.length_penalty)


class BeamSearches:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._ids = scheduler, count()
        self._searches: set[_Search] = set()
        self._by_beam: dict[int, _Search] = {}

    def submit(self, client: int, first_id: int, request: GenerateRequest) -> None:
        alone = msgspec.structs.replace(request, num_samples=1)
        (root,) = self._scheduler.submit(CLIENT, next(self._ids), alone)
        search = self._by_beam[root.id] = _Search(client, first_id, request, root)
        self._searches.add(search)

    def cancel(self, client: int, ids: list[int] | None) -> None:
        for search in [each for each in self._searches if each.client == client]:
            search.open_ids -= search.open_ids if ids is None else set(ids)
            if not search.open_ids:
                beams = [beam.sequence.id for beam in search.beams]
                self._scheduler.cancel(CLIENT, beams)
                self._searches.remove(search)
                for each in beams:
                    self._by_beam.pop(each, None)

    def take_in(self, outputs: dict[int, StepOutput]) -> None:
        """Replace the beams' outputs by those of the searches which end."""
        if not (ours := outputs.pop(CLIENT, None)):
            return
        for each, (choices,) in ours.logprobs.items():
            search = self._by_beam.pop(each)
            search.choices[each] = choices
            search.prompt_logprobs = ours.prompt_logprobs.get(each, search.prompt_logprobs)
            if len(search.choices) < len(search.beams):
                continue
            for key in search.tails:  # Or they would push all else out of the cache.
                self._scheduler.cache.evict(key)
            parents = (x.sequence for x in search.beams)
            search.tails = [
                each.allocation.keys.last(each.tokens[:-1])
                for each in parents
                if (len(each.tokens) - 1) % self._scheduler.cache.groups.block_size
            ]
            search.advance(self._ids)
            self._by_beam |= {beam.sequence.id: search for beam in search.beams}
            self._scheduler.put_first([beam.sequence for beam in search.beams])
            if not search.beams:
                self._searches.remove(search)
                search.answer(outputs.setdefault(search.client, StepOutput(ours.stats)))
