"""A model behind OpenAI's completions or chat route."""

import os
import socket
import ssl
import time
from array import array
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
import msgspec

from despina.bench.plan import Address, BenchError
from despina.bench.target import (
    CONNECT_TIMEOUT_S,
    CountedBy,
    Prompt,
    Reply,
    RequestFailed,
    Route,
    Target,
)

_PATHS: dict[Route, str] = {"chat": "/chat/completions", "completions": "/completions"}
_MAX_LINE_BYTES = 2**26


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.reasoning_content or self.tool_calls)


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    object: str | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _Refused(RequestFailed):
    """The server answered, with a status other than 200."""

    def __init__(self, reply: aiohttp.ClientResponse, body: bytes) -> None:
        detail = _error_message(body) if reply.content_type != "text/html" else ""
        super().__init__(f"HTTP {reply.status} from {reply.url.path}: {detail or reply.reason}")
        self.status = reply.status
        self.body = body.decode(errors="replace")


@asynccontextmanager
async def connect(
    address: Address, *, model: str | None, api_key: str | None, extra_body: Mapping[str, Any]
) -> AsyncIterator[Target]:
    """`address` is the server's root, its API base (.../v1), or one of the two routes."""
    route: Route = "completions"
    base = str(address) if "/v1/" in f"{address.path}/" else f"{address}/v1"
    for name, path in _PATHS.items():
        if address.path.endswith(path):
            route, base = name, str(address).removesuffix(path)
            break
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    async with aiohttp.ClientSession(
        # Idle connections are dropped before servers drop them, which would fail a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(),
        headers=headers,
    ) as http:
        yield _OpenAITarget(
            http, base + _PATHS[route], route, await _choose_model(http, base, model), extra_body
        )


async def _choose_model(http: aiohttp.ClientSession, base: str, model: str | None) -> str:
    url, timeout = f"{base}/models", aiohttp.ClientTimeout(total=CONNECT_TIMEOUT_S)
    try:
        with _network_failures():
            async with http.get(url, timeout=timeout, allow_redirects=False) as reply:
                body = await reply.read()
        if reply.status != 200:
            raise _Refused(reply, body)
        names = [each.id for each in msgspec.json.decode(body, type=_ModelList).data]
    except (_Refused, ValueError, RecursionError) as error:
        if model:
            return model  # Some proxies serve no list.
        if reply.status in (401, 403):
            raise BenchError(f"{error}. Give a valid --api-key.") from None
        cause = error if isinstance(error, _Refused) else f"{url} is not a list of models"
        raise BenchError(f"{cause}. Check the URL, or name the model with --model.") from None
    except RequestFailed as failure:
        raise BenchError(
            f"Cannot reach {base}: {failure}. Check that the server is running and that this is "
            "its HTTP port; a gRPC port needs grpc://."
        ) from None
    listed = ", ".join(names[:20]) or "no models"
    # Some servers answer to any name, and the report would then name the wrong model.
    if model and model not in names:
        raise BenchError(f"The server lists {listed}, and not {model}. Correct --model.")
    if not model and len(names) != 1:
        raise BenchError(f"The server lists {listed}. Name the one to load with --model.")
    return model or names[0]


class _OpenAITarget:
    takes_ids = False  # Every server takes text, and tokenising is part of its work.
    streaming = True

    def __init__(
        self,
        http: aiohttp.ClientSession,
        url: str,
        route: Route,
        model: str,
        extra_body: Mapping[str, Any],
    ) -> None:
        self.route = route
        self.model = model
        self.warnings: list[str] = []
        self.counted_by: CountedBy = "usage"
        self._http = http
        self._url = url
        self._fields: dict[str, Any] = {
            "model": model,
            "stream": True,
            "temperature": 0,
            "ignore_eos": True,
            "stream_options": {"include_usage": True},
            **extra_body,
        }

    async def warm_up(self, prompt: Prompt, output_tokens: int) -> None:
        while True:
            try:
                _, usage, _ = await self._stream(prompt, min(2, output_tokens))
                break
            except _Refused as refusal:
                if not self._drop_field_named_in(refusal):
                    raise
        if usage.completion_tokens is None:
            self.counted_by = "forced_length"
            self.warnings.append(
                "The server reports no usage, so a reply that ended by length counts as "
                "--output-tokens. That is too many if it met the model's maximum length first."
            )

    async def generate(self, prompt: Prompt, output_tokens: int) -> Reply:
        chunk_times, usage, finish_reason = await self._stream(prompt, output_tokens)
        if usage.completion_tokens is not None:
            return Reply(chunk_times, usage.prompt_tokens, usage.completion_tokens)
        if self.counted_by == "forced_length" and finish_reason == "length":
            return Reply(chunk_times, None, output_tokens)
        raise RequestFailed(
            f"the reply ended with {finish_reason!r} and no usage, so its tokens cannot be counted"
        )

    def _drop_field_named_in(self, refusal: _Refused) -> bool:
        """Strict servers refuse fields that they do not know."""
        for name in ("ignore_eos", "stream_options"):
            if refusal.status in (400, 422) and name in self._fields and name in refusal.body:
                del self._fields[name]
                return True
        return False

    async def _stream(self, prompt: Prompt, max_tokens: int) -> tuple["array[float]", _Usage, str]:
        fields = self._fields | {"max_tokens": max_tokens}
        if self.route == "chat":
            fields["messages"] = [{"role": "user", "content": prompt}]
        else:
            fields["prompt"] = prompt
        body = msgspec.json.encode(fields)
        with _network_failures():
            async with self._http.post(self._url, data=body, allow_redirects=False) as reply:
                if reply.status != 200:
                    raise _Refused(reply, await reply.read())
                if reply.content_type != "text/event-stream":
                    raise RequestFailed(f"the reply is {reply.content_type}, not an event stream")
                return await _read_events(reply.content)


async def _read_events(content: aiohttp.StreamReader) -> tuple["array[float]", _Usage, str]:
    """The client's hottest loop. Returns the chunks' times, the usage and the finish reason."""
    chunk_times, usage, finish_reason, partial_line = array("d"), _Usage(), None, b""
    while data := await content.readany():
        now = time.perf_counter()
        *lines, partial_line = (partial_line + data).split(b"\n")
        if len(partial_line) > _MAX_LINE_BYTES:
            raise RequestFailed(f"an event is longer than {_MAX_LINE_BYTES >> 20} MiB")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            try:
                chunk = _decode_chunk(line[5:])
            except (ValueError, RecursionError) as error:
                if line[5:].strip() in (b"[DONE]", b""):
                    continue
                raise RequestFailed(f"an event is not an OpenAI chunk: {error}") from None
            if chunk.error or chunk.object == "error":
                raise RequestFailed(f"error in the stream: {_error_message(line[5:])}")
            usage = chunk.usage or usage
            if chunk.choices:
                choice = chunk.choices[0]
                finish_reason = choice.finish_reason or finish_reason
                if choice.text or choice.delta:
                    chunk_times.append(now)
    if finish_reason is None:
        raise RequestFailed("the stream ended with no finish reason")
    if finish_reason in ("abort", "cancelled", "error"):
        raise RequestFailed(f"the server ended the reply with {finish_reason!r}")
    return chunk_times, usage, finish_reason


def _error_message(body: bytes) -> str:
    """Servers put it in `message`, `error`, `error.message` or `detail`."""
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return body.decode(errors="replace").strip()
    while isinstance(found, dict) and (
        inner := found.get("error") or found.get("message") or found.get("detail")
    ):
        found = inner
    return str(found)


@contextmanager
def _network_failures() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise RequestFailed("no answer in time") from None
    except aiohttp.ClientResponseError:
        raise RequestFailed("the answer is not HTTP/1.1") from None
    except (aiohttp.ClientPayloadError, aiohttp.ServerDisconnectedError):
        raise RequestFailed("the server closed the connection before its reply ended") from None
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        cause = getattr(error, "os_error", error)
        if isinstance(cause, ssl.SSLError):
            raise RequestFailed(f"TLS failed ({cause.reason or cause})") from None
        if isinstance(cause, socket.gaierror):
            raise RequestFailed("the host's name does not resolve") from None
        if isinstance(cause, OSError) and cause.errno:
            raise RequestFailed(os.strerror(cause.errno).lower()) from None
        raise RequestFailed(f"{type(cause).__name__}: {cause}") from None
