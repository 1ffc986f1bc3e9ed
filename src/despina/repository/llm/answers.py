"""Turning the deltas of a request's rows into responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from despina.cluster.tickets import seal
from despina.generation import GenerateRequest, TokenDelta
from despina.repository.model import InferResponse, Responses
from despina.tensors import Array
from despina.text.batch import Batch
from despina.text.generator import TextDelta


@dataclass(slots=True)
class Answer:
    """One sample of one row."""

    unsent: list[Any]  # Token ids, or pieces of text.
    logprobs: list[float] | None  # Of all new tokens so far.
    labels: dict[str, int] = field(default_factory=dict)  # What tells it from the others.
    ticket: bytes = b""

    def add(self, delta: TokenDelta | TextDelta) -> None:
        kept = len(delta.token_ids) - (delta.finish_reason == "end")  # The end token never shows.
        if isinstance(delta, TokenDelta):
            self.unsent += delta.token_ids[:kept]
        elif delta.text:
            self.unsent.append(delta.text)
        if self.logprobs is not None and delta.logprobs:
            self.logprobs += [each.value for each in delta.logprobs[:kept]]


Render = Callable[[Sequence[Answer]], dict[str, Array]]


def token_tensors(answers: Sequence[Answer]) -> dict[str, Array]:
    return {
        "output_ids": _padded([each.unsent for each in answers], np.int32),
        "sequence_length": np.array([[len(each.unsent)] for each in answers], np.int32),
    }


def text_tensors(answers: Sequence[Answer]) -> dict[str, Array]:
    return {"text_output": np.array(["".join(each.unsent).encode() for each in answers], object)}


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
    answers, sampled = {}, any(each.num_samples > 1 for each in requests)
    for row, request in enumerate(requests):
        for sample in range(request.num_samples):
            logprobs: list[float] | None = None if request.sampling.logprobs is None else []
            answer = answers[row, sample] = Answer([*echoes[row]], logprobs)
            if len(requests) > 1:
                answer.labels["batch_index"] = row
            if sampled:
                answer.labels["sequence_index"] = sample

    def response(shown: Sequence[Answer], final: bool) -> InferResponse:
        outputs = render(shown) | _details(shown)
        for each in shown:
            each.unsent = []
        return InferResponse(outputs, final)

    async for row, delta in batch:
        answer = answers[row, delta.sample]
        answer.add(delta)
        if delta.ticket:
            answer.ticket = seal(delta.ticket, requests[row].prompt)
        if unary:
            continue
        if delta.finish_reason:
            del answers[row, delta.sample]
            yield response([answer], final=not answers)
        elif streaming and answer.unsent:
            yield response([answer], final=False)
    if unary:
        yield response(list(answers.values()), final=True)
    else:
        for count, answer in enumerate(answers.values(), 1):
            yield response([answer], final=count == len(answers))


def _details(answers: Sequence[Answer]) -> dict[str, Array]:
    outputs = {}
    if any(each.logprobs is not None for each in answers):
        logprobs = [each.logprobs or [] for each in answers]
        outputs["cum_log_probs"] = np.array([[sum(each)] for each in logprobs], np.float32)
        outputs["output_log_probs"] = _padded(logprobs, np.float32)
    if longest := max(len(each.ticket) for each in answers):
        sealed = [list(each.ticket.ljust(longest, b"\0")) for each in answers]
        outputs["context_phase_params"] = np.array(sealed, np.uint8)
    for name in answers[0].labels:
        outputs[name] = np.array([[each.labels[name]] for each in answers], np.int32)
    return outputs


def _padded(lists: list[list[Any]], dtype: type) -> Array:
    """[answer, 1 beam, longest], padded with -1."""
    longest = max(map(len, lists))
    return np.array([[each + [-1] * (longest - len(each))] for each in lists], dtype)
