"""Sending the choices: in one body, or as server-sent events."""

import secrets
import time
from typing import Any

from aiohttp import web

from despina.api.bodies import encode_json, event_stream, json_reply
from despina.api.openai.choices import Choice, Choices
from despina.api.openai.errors import error_body
from despina.api.openai.requests import StreamOptions
from despina.cluster.routing.tickets import seal
from despina.errors import DespinaError
from despina.protocol.generation import GenerateRequest
from despina.text.batch import Batch
from despina.text.completion import collect
from despina.text.generator import TextDelta

_DONE = b"data: [DONE]\n\n"
_USAGE = b'],"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}}\n\n'


async def whole_reply(
    model: str, choices: Choices, requests: list[GenerateRequest], batch: Batch[TextDelta]
) -> web.Response:
    samples = await collect(batch)
    prompt_tokens = sum(map(len, choices.prompts))
    completion_tokens = sum(choices.count(delta) for _, delta in samples)
    body = _heading(model, choices.id_prefix, choices.whole_object)
    body["choices"] = [choices.whole(index, delta) for index, (_, delta) in enumerate(samples)]
    for choice, (row, delta) in zip(body["choices"], samples, strict=True):
        if delta.ticket:
            body["prompt_token_ids"] = (
                choices.prompts[0] if len(choices.prompts) == 1 else choices.prompts
            )
            choice["disaggregated_params"] = {
                "request_type": "context_only",
                "first_gen_tokens": delta.token_ids,
                "ctx_request_id": secrets.randbits(48),
                "encoded_opaque_state": seal(delta.ticket, requests[row]),
                "draft_tokens": None,
            }
    body["usage"] = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    return json_reply(body)


async def streamed_reply(
    request: web.Request,
    model: str,
    choices: Choices,
    batch: Batch[TextDelta],
    options: StreamOptions | None,
) -> web.StreamResponse:
    """The server's hot loop. While a write waits for a slow client, its tokens merge."""
    events, stream = _Events(model, choices, options), event_stream()
    await stream.prepare(request)
    await stream.write(b"".join(map(events.of_choice, choices.opening())))
    n, unfinished = choices.n, len(choices.prompts) * choices.n
    try:
        async for row, delta in batch:
            event = events.of_delta(row * n + delta.sample, delta)
            if delta.finish_reason and not (unfinished := unfinished - 1):
                await stream.write_eof(event + events.closing())
            else:
                await stream.write(event)
    except DespinaError as error:
        await stream.write_eof(b"data: %b\n\n%b" % (encode_json(error_body(error)), _DONE))
    return stream


class _Events:
    """Encodes a stream's events, and whatever they have in common only once."""

    def __init__(self, model: str, choices: Choices, options: StreamOptions | None) -> None:
        self._choices = choices
        heading = _heading(model, choices.id_prefix, choices.chunk_object)
        self._head = b'data: %b,"choices":[' % encode_json(heading)[:-1]
        self._final_usage = self._running_usage = False
        if options is not None and options.include_usage is not False:
            self._final_usage = True
            self._running_usage = options.continuous_usage_stats is not False
        self._prompt_tokens = sum(map(len, choices.prompts))
        self._completion_tokens = 0
        self._around_text: dict[int, tuple[bytes, bytes]] = {}  # By choice.

    def of_delta(self, index: int, delta: TextDelta) -> bytes:
        if delta.finish_reason or delta.reasoning or delta.tool_calls or not self._choices.plain:
            self._completion_tokens += self._choices.count(delta)
            return self.of_choice(self._choices.chunk(index, delta))
        self._completion_tokens += len(delta.token_ids)
        before, after = self._around_text.get(index) or self._pre_encode(index)
        return b"".join((before, encode_json(delta.text), after, self._tail()))

    def of_choice(self, choice: Choice) -> bytes:
        return b"".join((self._head, encode_json(choice), self._tail()))

    def closing(self) -> bytes:
        return self._head + self._usage() + _DONE if self._final_usage else _DONE

    def _pre_encode(self, index: int) -> tuple[bytes, bytes]:
        before, after = encode_json(self._choices.chunk(index, TextDelta(0, "", []))).split(b'""')
        parts = self._around_text[index] = self._head + before, after
        return parts

    def _tail(self) -> bytes:
        return self._usage() if self._running_usage else b"]}\n\n"

    def _usage(self) -> bytes:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        return _USAGE % (prompt, completion, prompt + completion)


def _heading(model: str, id_prefix: str, kind: str) -> dict[str, Any]:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(16)}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }
