"""gRPC's messages, statuses and deadlines, on HTTP/2 streams."""

import asyncio
import logging
import re
import struct
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from urllib.parse import quote

from despina.api import request_log
from despina.api.bodies import decompress
from despina.api.errors import client_message
from despina.api.grpc.http2 import Connection, Headers, Receiver, Stream, encode_headers
from despina.api.limits import Reservation
from despina.api.ports import BACKLOG, Port
from despina.api.settings import SHUTDOWN_GRACE_S, ApiSettings
from despina.errors import DespinaError, InvalidRequest, Overloaded, Unavailable, Unsupported

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 2**31 - 1
MAX_BACKLOG_BYTES = 2**28  # Of a call's whole messages that wait to be read, beside the first.

_MESSAGE_BYTES = 128  # What each costs beside its data.
_UNSENT_BYTES = 2**24  # While more wait for the client, no more of its messages are read.
_UNCOPIED_BYTES = 2**20  # A larger message takes the buffer with it.
_TURN_BYTES = 2**21  # Of a backlog, in one turn of the event loop. No more arrives in one.
_PREFIX = struct.Struct(">BI")  # Compressed or not, and length.
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNITS_S = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_DEADLINE_EXCEEDED = 4
_STATUSES = {
    "CANCELLED": 1,
    "UNKNOWN": 2,
    "INVALID_ARG": 3,
    "NOT_FOUND": 5,
    "ALREADY_EXISTS": 6,
    "UNSUPPORTED": 12,
    "INTERNAL": 13,
    "UNAVAILABLE": 14,
    "UNAUTHENTICATED": 16,
}
_OPENING_FIELDS = (b":status", b"200"), (b"content-type", b"application/grpc")
_OPENING, _OK = encode_headers(*_OPENING_FIELDS), encode_headers((b"grpc-status", b"0"))

Method = Callable[["Call"], Awaitable[None]]  # Raises `DespinaError` to end the call with it.


class Call:
    def __init__(
        self, stream: Stream, headers: Headers, method: Method, settings: ApiSettings
    ) -> None:
        self.headers, self._stream, self._settings = headers, stream, settings
        self._reservation, self._backlog_bytes = Reservation(), 0
        self._read_this_turn = 0  # Bytes, since the event loop last ran others.
        self._error: DespinaError | None = None
        self._buffer = bytearray()
        self._messages: deque[tuple[int, bytes | bytearray]] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._opened = self._over = False
        self.task = asyncio.create_task(self._run(method))
        self._deadline = None
        if found := _TIMEOUT.fullmatch(headers.get(b"grpc-timeout", b"")):
            seconds = int(found[1]) * _UNITS_S[found[2]]
            self._deadline = asyncio.get_running_loop().call_later(seconds, self._expire)

    @property
    def has_half_a_message(self) -> bool:
        return bool(self._buffer)

    async def read(self) -> bytes | bytearray | None:
        """The next message, or None when the client has sent all."""
        if self._opened:
            await self._stream.drain(_UNSENT_BYTES)
        if self._read_this_turn > _TURN_BYTES:
            self._read_this_turn = 0
            await asyncio.sleep(0)
        while not self._messages:
            if self._error:
                raise self._error
            if self._stream.half_closed:
                if self._buffer:
                    raise InvalidRequest("The last message is cut short.")
                return None
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
            self._read_this_turn = 0
        compressed, message = self._messages.popleft()
        self._backlog_bytes -= len(message) + _MESSAGE_BYTES
        self._read_this_turn += len(message) + _MESSAGE_BYTES
        self._reservation.resize(len(self._buffer) + self._backlog_bytes)
        if compressed:
            coding = self.headers.get(b"grpc-encoding", b"").decode("latin-1")
            if coding not in ("gzip", "deflate"):
                raise Unsupported("A message may be compressed only with gzip or deflate.")
            return await asyncio.to_thread(
                decompress, message, coding, self._settings.max_body_bytes
            )
        return message

    def send(self, message: bytes, *more: bytes | memoryview) -> None:
        """`more` is the rest of a large message, which is not copied."""
        if not self._over:
            if not self._opened:
                self._opened = True
                self._stream.send_headers(_OPENING)
            size = sum(map(len, more), len(message))
            self._stream.send_data(_PREFIX.pack(False, size) + message, *more)

    def drain(self) -> Awaitable[None]:
        return self._stream.drain()

    def on_data(self, data: bytes) -> None:
        if self._error or self._over:
            return
        try:
            self._take_in(data)
        except DespinaError as error:
            self._error = error
            self._drop_messages()
        if self._messages or self._error:
            self.on_end()

    def _take_in(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _PREFIX.size:
            compressed, size = _PREFIX.unpack_from(buffer)
            if size > MAX_MESSAGE_BYTES:
                raise InvalidRequest(f"A message is over {MAX_MESSAGE_BYTES} bytes.")
            if len(buffer) < (end := _PREFIX.size + size):
                break
            if (
                self._messages
                and self._backlog_bytes - len(self._messages[0][1]) > MAX_BACKLOG_BYTES
            ):
                raise Overloaded("Too many requests wait on this stream. Read its responses.")
            if size > _UNCOPIED_BYTES:
                self._messages.append((compressed, whole := buffer))
                buffer = self._buffer = whole[end:]
                del whole[end:], whole[: _PREFIX.size]
            else:
                self._messages.append((compressed, bytes(memoryview(buffer)[_PREFIX.size : end])))
                del buffer[:end]
            self._backlog_bytes += size + _MESSAGE_BYTES
        self._reservation.resize(len(buffer) + self._backlog_bytes)

    def on_end(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def on_reset(self) -> None:
        self._close()
        self.task.cancel()

    async def _run(self, method: Method) -> None:
        request_log.set_id(self.headers.get(b"x-request-id", b"").decode("latin-1"))
        status, began = "CANCELLED", time.monotonic()
        try:
            await method(self)
        except asyncio.CancelledError:
            pass  # The task would keep the error, and through its frames the request.
        except DespinaError as error:
            # gRPC's own form of Retry-After.
            more = [(b"grpc-retry-pushback-ms", b"1000")] * isinstance(error, Unavailable)
            self._end(_STATUSES[status := error.code], client_message(error), *more)
        except Exception:
            logger.exception("A gRPC call failed.")
            self._end(_STATUSES[status := "INTERNAL"], "The call failed. See the server's log.")
        else:
            status = "OK"
            self._end(0, "")
        finally:
            if self._settings.log_requests:
                request_log.log_end(
                    self.headers.get(b":path", b"").decode("latin-1"), status, began
                )

    def _expire(self) -> None:
        self._end(_DEADLINE_EXCEEDED, "Deadline Exceeded")
        self.task.cancel()

    def _end(self, status: int, message: str, *more: tuple[bytes, bytes]) -> None:
        if self._over:
            return
        self._close()
        if self._opened and not status:
            self._stream.end(_OK)
            return
        # Clients refuse large headers.
        text = quote(message.encode(errors="replace")[:1500].decode(errors="ignore"), safe=" '/:,")
        fields = (b"grpc-status", b"%d" % status), (b"grpc-message", text.strip().encode())
        self._stream.end(encode_headers(*(() if self._opened else _OPENING_FIELDS), *fields, *more))

    def _drop_messages(self) -> None:
        self._messages.clear()
        self._buffer, self._backlog_bytes = bytearray(), 0
        self._reservation.resize(0)

    def _close(self) -> None:
        self._over = True
        self._drop_messages()
        if self._deadline:
            self._deadline.cancel()


@asynccontextmanager
async def serve_grpc(
    methods: Mapping[bytes, Method],
    public_paths: Collection[bytes],
    port: Port,
    settings: ApiSettings,
    draining: asyncio.Event,
) -> AsyncIterator[None]:
    """`methods` are by path, and the `public_paths` need no API key."""
    connections: set[Connection] = set()
    tasks: set[asyncio.Task[None]] = set()

    def accept(stream: Stream, headers: Headers) -> Receiver:
        if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
            return _NotGrpc(stream)
        method = methods.get(path := headers.get(b":path", b""), _unknown_method)
        try:
            if settings.api_key and path not in public_paths:
                settings.check_key(headers.get(b"authorization", b"").decode("latin-1"))
        except DespinaError as error:
            method = partial(_refuse, error)
        call = Call(stream, headers, method, settings)
        tasks.add(call.task)
        call.task.add_done_callback(tasks.discard)
        return call

    connect = partial(Connection, accept, connections, settings.client_timeout_s)
    server = await asyncio.get_running_loop().create_server(
        connect, sock=port.listen(), backlog=BACKLOG, ssl=settings.grpc_tls
    )

    async def send_clients_away() -> None:
        await draining.wait()
        server.close()
        for connection in connections:
            connection.go_away()

    watcher = asyncio.create_task(send_clients_away())
    try:
        yield
    finally:
        watcher.cancel()
        server.close()
        if tasks:
            await asyncio.wait(tasks, timeout=SHUTDOWN_GRACE_S)
        for connection in list(connections):
            connection.close()
        await asyncio.gather(*tasks, return_exceptions=True)


class _NotGrpc:
    """Answers any other HTTP/2 request with a 415, as gRPC's specification asks."""

    has_half_a_message = True

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def on_data(self, data: bytes) -> None: ...

    def on_reset(self) -> None: ...

    def on_end(self) -> None:
        self._stream.send_headers(encode_headers((b":status", b"415")))
        self._stream.send_data(b"This port takes gRPC. HTTP has a port of its own.")
        self._stream.end(b"")


async def _refuse(error: DespinaError, _: Call) -> None:
    raise error


async def _unknown_method(call: Call) -> None:
    path = call.headers.get(b":path", b"").decode(errors="replace")
    raise Unsupported(f"The method {path} is not supported.")
