"""Sending the choices: in one body, or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from despina.api.bodies import encode_json, event_stream
from despina.api.openai.choices import Choices
from despina.api.openai.errors import error_body
from despina.api.openai.requests import StreamOptions
from despina.cluster.routing.tickets import seal
from despina.errors import DespinaError
from despina.protocol.generation import GenerateRequest
from despina.repository.completions import current_completion
from despina.text.batch import Batch
from despina.text.chat.events import CallArguments, Event, Reasoning
from despina.text.completion import collect
from despina.text.generator import TextDelta

_DONE = b"data: [DONE]\n\n"
_RUNNING_USAGE = b'],"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}}\n\n'
# Most chunks hold one piece of text: content, reasoning, or the arguments of the call at an index.
_PIECES = Reasoning, CallArguments
_CONTENT, _REASONING = -2, -1
_MARK = "\0"
_MANY_TOKENS = 256  # With log-probabilities, more take milliseconds to encode.


async def whole_reply(
    request: web.Request,
    model: str,
    choices: Choices,
    requests: list[GenerateRequest],
    batch: Batch[TextDelta],
) -> web.StreamResponse:
    parts = _body_parts(model, choices, requests, await collect(batch))
    if choices.plain:
        return web.Response(body=b"".join(parts), content_type="application/json")
    # It may take hundreds of megabytes, so only one choice at a time is built, off the loop.
    stream = web.StreamResponse(headers={"Content-Type": "application/json"})
    await stream.prepare(request)
    while part := await asyncio.to_thread(next, parts, b""):
        await stream.write(part)
    await stream.write_eof()
    return stream


def _body_parts(
    model: str,
    choices: Choices,
    requests: list[GenerateRequest],
    samples: list[tuple[int, TextDelta]],
) -> Iterator[bytes]:
    body, usage = _heading(model, choices.id_prefix, choices.whole_object), _Usage(choices)
    body |= choices.beside_choices(samples[0][1]) if samples else {}
    if any(delta.ticket for _, delta in samples):
        prompts = choices.prompts
        body["prompt_token_ids"] = prompts[0] if len(prompts) == 1 else prompts
    yield b'%b,"choices":[' % encode_json(body)[:-1]
    for index, (row, delta) in enumerate(samples):
        usage.add(row, delta)
        choice = choices.whole(index, delta)
        if delta.ticket:
            choice["disaggregated_params"] = {
                "request_type": "context_only",
                "first_gen_tokens": delta.token_ids,
                "ctx_request_id": secrets.randbits(48),
                "encoded_opaque_state": seal(delta.ticket, requests[row]),
                "draft_tokens": None,
            }
        yield b"," * bool(index) + encode_json(choice)
    yield b'],"usage":%b}' % usage.encode()


async def streamed_reply(
    request: web.Request,
    model: str,
    choices: Choices,
    batch: Batch[TextDelta],
    options: StreamOptions,
) -> web.StreamResponse:
    """The server's hot loop. While a write waits for a slow client, its tokens merge."""
    events, stream = _Events(model, choices, options), event_stream()
    await stream.prepare(request)
    await stream.write(events.opening())
    n, unfinished, plain = choices.n, len(choices.prompts) * choices.n, choices.plain
    try:
        async for row, delta in batch:
            if plain or not (delta.prompt_logprobs or len(delta.token_ids) > _MANY_TOKENS):
                event = events.of_delta(row * n + delta.sample, delta)
            else:
                event = await asyncio.to_thread(events.of_delta, row * n + delta.sample, delta)
            if delta.finish_reason and not (unfinished := unfinished - 1):
                await stream.write_eof(event + events.closing())
            else:
                await stream.write(event)
    except DespinaError as error:
        current_completion().failed = True
        await stream.write_eof(b"data: %b\n\n%b" % (encode_json(error_body(error)), _DONE))
    return stream


class _Usage:
    def __init__(self, choices: Choices) -> None:
        self._choices, self._prompt_tokens = choices, sum(map(len, choices.prompts))
        self.completion_tokens = self._reasoning_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # By row.

    def add(self, row: int, delta: TextDelta) -> None:
        self.completion_tokens += self._choices.count(delta)
        self._reasoning_tokens += delta.reasoning_tokens
        self._cached_tokens[row] = delta.cached_tokens

    @property
    def counts(self) -> tuple[int, int, int]:
        prompt, completion = self._prompt_tokens, self.completion_tokens
        return prompt, completion, prompt + completion

    def encode(self) -> bytes:
        names = "prompt_tokens", "completion_tokens", "total_tokens"
        details = {
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }
        return encode_json(dict(zip(names, self.counts, strict=True)) | details)


class _Events:
    """Encodes a stream's events, and whatever they have in common only once."""

    def __init__(self, model: str, choices: Choices, options: StreamOptions) -> None:
        self._choices, self._usage = choices, _Usage(choices)
        self._heading = _heading(model, choices.id_prefix, choices.chunk_object)
        self._head = _event_head(self._heading)
        self._final_usage = options.include_usage
        self._running_usage = options.include_usage and options.continuous_usage_stats
        self._around_text: dict[tuple[int, int], list[bytes]] = {}  # By choice and kind of text.

    def opening(self) -> bytes:
        head = _event_head(self._heading | self._choices.beside_choices(None))
        events = list[bytes]()
        for choice in self._choices.opening():
            events += self._head if events else head, encode_json(choice), self._tail()
        return b"".join(events)

    def of_delta(self, index: int, delta: TextDelta) -> bytes:
        text, piece, key = delta.text, None, (index, _CONTENT)
        if len(events := delta.chat_events) == 1 and isinstance(piece := events[0], _PIECES):
            text, key, events = piece.text, (index, getattr(piece, "index", _REASONING)), ()
        if delta.finish_reason or events or not self._choices.plain:
            self._usage.add(index // self._choices.n, delta)
            choice = encode_json(self._choices.chunk(index, delta))
            return b"".join((self._head, choice, self._tail()))
        self._usage.completion_tokens += len(delta.token_ids)
        if not (parts := self._around_text.get(key)):
            parts = self._around_text[key] = self._pre_encode(index, piece)
        return encode_json(text).join(parts) + self._tail()

    def closing(self) -> bytes:
        usage = b'%b],"usage":%b}\n\n' % (self._head, self._usage.encode())
        return usage + _DONE if self._final_usage else _DONE

    def _pre_encode(self, index: int, event: Event | None) -> list[bytes]:
        """The parts of a chunk of that kind, which its text joins."""
        marked = TextDelta(0, _MARK, [])
        if isinstance(event, _PIECES):
            marked = TextDelta(0, "", [], chat_events=[replace(event, text=_MARK)])
        first, *rest = encode_json(self._choices.chunk(index, marked)).split(encode_json(_MARK))
        return [self._head + first, *rest]

    def _tail(self) -> bytes:
        return _RUNNING_USAGE % self._usage.counts if self._running_usage else b"]}\n\n"


def _event_head(heading: dict[str, Any]) -> bytes:
    return b'data: %b,"choices":[' % encode_json(heading)[:-1]


def _heading(model: str, id_prefix: str, kind: str) -> dict[str, Any]:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(16)}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }
