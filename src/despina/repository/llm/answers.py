"""Turning the deltas of a request's rows into responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from despina.cluster.routing.tickets import seal
from despina.protocol.generation import GenerateRequest, Logprob, Measures, TokenDelta
from despina.protocol.tensors import Array
from despina.repository.model import InferResponse, Responses
from despina.text.batch import Batch
from despina.text.generator import TextDelta


@dataclass(slots=True)
class Beam:
    """Without beam search, an answer has one."""

    unsent: list[Any]  # Token ids, or pieces of text.
    logprobs: list[float] = field(default_factory=list)  # Of all new tokens so far.
    unsent_logits: list[bytes] = field(default_factory=list)
    num_tokens: int = 0


@dataclass(slots=True)
class Answer:
    """One sample of one row, or all of its beams."""

    request: GenerateRequest
    beams: list[Beam]
    labels: dict[str, int]  # What tells it from the others.
    num_finished: int = 0
    unsent_context_logits: list[bytes] = field(default_factory=list)
    measures: Measures | None = None
    ticket: bytes = b""

    def add(self, delta: TokenDelta | TextDelta) -> None:
        beam = self.beams[delta.sample % len(self.beams)]
        kept = len(delta.token_ids) - (delta.finish_reason == "end")  # The end token never shows.
        if isinstance(delta, TokenDelta):
            beam.unsent += delta.token_ids[:kept]
        elif delta.text:
            beam.unsent.append(delta.text)
        beam.num_tokens += kept
        self.num_finished += delta.finish_reason is not None
        self.measures = delta.measures
        if delta.logprobs:
            self._add_logprobs(beam, delta.logprobs[:kept])
            if delta.prompt_logprobs is not None:
                positions = *delta.prompt_logprobs, delta.logprobs[0]
                self.unsent_context_logits = [each.logits for each in positions]
        if delta.ticket:
            self.ticket = seal(delta.ticket, self.request)

    def mark_sent(self) -> None:
        self.unsent_context_logits = []
        for beam in self.beams:
            beam.unsent, beam.unsent_logits = [], []

    def _add_logprobs(self, beam: Beam, logprobs: list[Logprob]) -> None:
        beam.logprobs += [each.value for each in logprobs]
        if self.request.sampling.logits:
            beam.unsent_logits += [each.logits for each in logprobs]


Render = Callable[[Sequence[Answer]], dict[str, Array]]


async def respond(
    batch: Batch[TokenDelta] | Batch[TextDelta],
    requests: Sequence[GenerateRequest],
    echoes: Sequence[list[Any]],
    render: Render,
    *,
    unary: bool,
    streaming: bool,
) -> Responses:
    """One response in all if `unary`; else one for each delta if `streaming`, or for each answer.

    A row's answers begin with its echo. If the batch is cancelled, they end as they are.
    """
    answers, sampled = {}, any(each.num_samples > 1 and not each.beams for each in requests)
    for row, request in enumerate(requests):
        width = request.num_samples if request.beams else 1
        for index in range(request.num_samples // width):
            labels = {"batch_index": row} if len(requests) > 1 else {}
            labels |= {"sequence_index": index} if sampled else {}
            answers[row, index] = Answer(
                request, [Beam([*echoes[row]]) for _ in range(width)], labels
            )

    def response(shown: Sequence[Answer], final: bool) -> InferResponse:
        outputs = render(shown)
        for each in shown:
            each.mark_sent()
        return InferResponse(outputs, final)

    async for row, delta in batch:
        answer = answers[key := (row, 0 if requests[row].beams else delta.sample)]
        answer.add(delta)
        if unary:
            continue
        if answer.num_finished == len(answer.beams):
            del answers[key]
            yield response([answer], final=not answers)
        elif streaming and not delta.finish_reason and answer.beams[0].unsent:
            yield response([answer], final=False)
    if unary:
        yield response(list(answers.values()), final=True)
    else:
        for count, answer in enumerate(answers.values(), 1):
            yield response([answer], final=count == len(answers))
