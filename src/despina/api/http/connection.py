"""One client's connection. Its requests are answered in order, and cancelled if it leaves."""

import asyncio
import logging
import socket
import time
from collections import deque
from contextlib import AbstractAsyncContextManager
from http import HTTPStatus

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url

from despina.api import journal
from despina.api.http.messages import Request, Response, problem
from despina.api.http.router import Router
from despina.api.inflating import TooLarge
from despina.api.listening import Allowance, Link, accepting
from despina.errors import DespinaError

logger = logging.getLogger(__name__)

MAX_HEAD_BYTES = 2**16

_LEAST_PART_BYTES = 1024  # Smaller chunks of a body are joined, since each object has its cost.
_STATUS_LINES = {each.value: f"HTTP/1.1 {each.value} {each.phrase}\r\n" for each in HTTPStatus}
_EVENTS_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n"
    b"Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"  # Or nginx holds the events back.
)


_MALFORMED = problem(400, "This is not valid HTTP/1.1. gRPC has a port of its own.")
_LONG_HEAD = problem(431, f"The URL and headers are over {MAX_HEAD_BYTES} bytes.")
_BROKEN = problem(500, "The server failed. See its log.")


class _Answer:
    """The way back for one request."""

    __slots__ = (
        "_connection",
        "_finished",
        "_is_http_1_0",
        "begun",
        "id_field",
        "keeps_alive",
        "room",
    )

    def __init__(self, connection: "Connection", *, keeps_alive: bool, is_http_1_0: bool) -> None:
        self._connection, self._is_http_1_0 = connection, is_http_1_0
        self.keeps_alive = keeps_alive
        self.begun = self._finished = False
        self.room, self.id_field = Allowance(), b""

    def send(self, response: Response, *, head_only: bool = False) -> None:
        fields = "".join([f"{name}: {value}\r\n" for name, value in response.headers.items()])
        head = f"{_STATUS_LINES[response.status]}{fields}Content-Length: {len(response.body)}\r\n"
        self._connection.send(head.encode() + self._last_field() + response.body * (not head_only))

    async def write(self, data: bytes) -> None:
        self._connection.send(self._framed(data))
        if self._connection.congestion:
            await self._connection.congestion.wait()

    def finish(self, data: bytes = b"") -> None:
        if not self._finished:
            self._finished = True
            self._connection.send(self._framed(data) + b"0\r\n\r\n" * (not self._is_http_1_0))

    def _framed(self, data: bytes) -> bytes:
        if data and not self._is_http_1_0:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if self.begun:
            return data
        self.begun = True
        self.keeps_alive &= not self._is_http_1_0  # It has no chunks, so closing marks the end.
        coding = b"" if self._is_http_1_0 else b"Transfer-Encoding: chunked\r\n"
        return b"".join((_EVENTS_HEAD, coding, self._last_field(), data))

    def _last_field(self) -> bytes:
        if not self.keeps_alive:
            return self.id_field + b"Connection: close\r\n\r\n"
        return self.id_field + (b"Connection: keep-alive\r\n\r\n" if self._is_http_1_0 else b"\r\n")


class Connection(Link):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, router: Router, siblings: set["Connection"]) -> None:
        super().__init__(siblings, router.policy.client_timeout_s)
        self._router, self._policy = router, router.policy
        self._parser: HttpRequestParser | None = HttpRequestParser(self)
        self._unanswered: deque[tuple[Request | Response, _Answer]] = deque()
        self.task: asyncio.Task[None] | None = None
        self.congestion: asyncio.Event | None = None  # Set once the client has caught up.
        self._url = b""
        self._headers: dict[str, str] = {}
        self._head_bytes = 0
        self._is_between_requests = False
        self._reading: tuple[Request, _Answer] | None = None  # Its head is complete.

    @property
    def awaits_client(self) -> bool:
        return self.congestion is not None or not (self.task or self._is_between_requests)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._parser = None
        for _, answer in filter(None, (self._reading, *self._unanswered)):
            answer.room.resize(0)
        if self.task:
            self.task.cancel()

    def pause_writing(self) -> None:
        self.congestion = asyncio.Event()

    def resume_writing(self) -> None:
        if self.congestion:
            self.congestion.set()
        self.congestion = None

    def send(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def data_received(self, data: bytes) -> None:
        while self._parser:
            self._head_bytes += len(data)
            try:
                self._parser.feed_data(data)
            except HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
                continue
            except HttpParserError:
                self._give_up(_MALFORMED)
            if self._parser and self._head_bytes > MAX_HEAD_BYTES:
                self._give_up(_LONG_HEAD)
            return

    def on_url(self, part: bytes) -> None:
        self._url += part
        self._is_between_requests = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._reading:  # Or it is a trailer.
            self._headers[name.decode("latin-1").lower()] = value.decode("latin-1").rstrip()

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        assert parser
        if parser.should_upgrade():
            return
        is_http_1_0 = parser.get_http_version() == "1.0"
        answer = _Answer(self, keeps_alive=parser.should_keep_alive(), is_http_1_0=is_http_1_0)
        path = (parse_url(self._url).path or b"/").decode(errors="replace")
        limit = self._policy.max_body_bytes
        request = Request(parser.get_method().decode(), path, headers, answer, limit)
        self._reading, self._url, self._headers, self._head_bytes = (request, answer), b"", {}, 0
        self.completed += 1
        awaits_leave = headers.get("expect", "").lower() == "100-continue"
        try:
            self._router.check_key(request)
            if int(headers.get("content-length", 0)) > limit:
                raise TooLarge(limit)
        except DespinaError as refusal:
            answer.keeps_alive &= not awaits_leave
            self._refuse(refusal)
        else:
            if awaits_leave and not self.task:
                self.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        assert self._reading
        request, answer = self._reading
        self._head_bytes = 0  # So that trailers are limited too.
        self.received += len(part)
        if request.refusal:
            return
        try:
            if (size := answer.room.size + len(part)) > request.max_bytes:
                raise TooLarge(request.max_bytes)
            answer.room.resize(size)
        except DespinaError as refusal:
            return self._refuse(refusal)
        if request.parts and len(request.parts[-1]) < _LEAST_PART_BYTES:
            part = request.parts.pop() + part
        request.parts.append(part)

    def on_message_complete(self) -> None:
        reading, self._reading, self._is_between_requests = self._reading, None, True
        if reading and not reading[0].refusal:
            self._enqueue(*reading)

    def _refuse(self, refusal: DespinaError) -> None:
        """At once. The rest is still read, or the client would see only a reset."""
        assert self._reading
        request, answer = self._reading
        request.parts, request.refusal = [], refusal
        answer.room.resize(0)
        self._enqueue(request, answer)

    def _without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 in its first request, whose body the parser would skip."""
        assert self._parser
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if self._headers.pop("upgrade", None) is None:  # CONNECT
            self._give_up(_MALFORMED)
            return b""
        fields = "".join(f"{name}: {value}\r\n" for name, value in self._headers.items())
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, fields.encode("latin-1"))
        self._parser, self._url, self._headers = HttpRequestParser(self), b"", {}
        self._head_bytes = 0
        return head

    def _give_up(self, response: Response) -> None:
        self._parser = None
        self._enqueue(response, _Answer(self, keeps_alive=False, is_http_1_0=False))

    def _enqueue(self, request: Request | Response, answer: _Answer) -> None:
        self._unanswered.append((request, answer))
        if self.task:
            self.transport.pause_reading()  # It sends ahead, and must not fill the memory.
        else:
            self.task = asyncio.create_task(self._answer_all())

    async def _answer_all(self) -> None:
        while self._unanswered:
            if self.congestion:
                await self.congestion.wait()
            request, answer = self._unanswered.popleft()
            if not self._unanswered and not self.transport.is_reading():
                self.transport.resume_reading()
            if isinstance(request, Response):
                answer.send(request)
            else:
                await self._answer(request, answer)
            if not answer.keeps_alive:
                self.transport.close()
                break
        self.task = None

    async def _answer(self, request: Request, answer: _Answer) -> None:
        given_id, began = request.headers.get("x-request-id"), time.monotonic()
        id_field = f"X-Request-Id: {journal.begin(given_id)}\r\n".encode()
        if given_id or not request.path.startswith("/v2"):  # Small tensors' round trips are spared.
            answer.id_field = id_field
        status: int | str = "cancelled"
        try:
            reply = await self._router.answer(request)
            status = reply.status if isinstance(reply, Response) else 200
        except Exception:
            logger.exception("%s %r failed.", request.method, request.path[:200])
            answer.keeps_alive, reply, status = False, _BROKEN, _BROKEN.status
        finally:
            answer.room.resize(0)
            if self._policy.log_requests:
                journal.note_end(f"{request.method} {request.path}", status, began)
        if not isinstance(reply, Response):
            reply.finish()
        elif not answer.begun:
            answer.id_field = answer.id_field if reply.status == 200 else id_field
            answer.send(reply, head_only=request.method == "HEAD")


def serve_http(router: Router, listener: socket.socket) -> AbstractAsyncContextManager[None]:
    connections: set[Connection] = set()
    return accepting(
        listener,
        router.policy.http_tls,
        lambda: Connection(router, connections),
        connections,
        lambda: [each.task for each in connections if each.task],
    )
