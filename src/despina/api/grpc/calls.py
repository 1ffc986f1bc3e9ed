"""gRPC's messages, statuses and deadlines, on HTTP/2 streams."""

import asyncio
import logging
import re
import socket
import struct
import zlib
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from urllib.parse import quote

from despina.api.grpc.http2 import Connection, Headers, Stream, encode_headers
from despina.api.listening import accepting
from despina.errors import DespinaError, InvalidRequest, Unsupported

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 2**31 - 1  # Before and after decompression.

_PREFIX = struct.Struct(">BI")  # Compressed or not, and length.
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNITS_S = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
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
}
_OPENING_FIELDS = (b":status", b"200"), (b"content-type", b"application/grpc")
_OPENING, _OK = encode_headers(*_OPENING_FIELDS), encode_headers((b"grpc-status", b"0"))

Method = Callable[["Call"], Awaitable[None]]  # Raises `DespinaError` to end the call with it.


class Call:
    def __init__(self, stream: Stream, headers: Headers, method: Method) -> None:
        self.headers, self._stream = headers, stream
        self._buffer = bytearray()
        self._messages: deque[tuple[int, bytes]] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._oversized = self._opened = self._over = False
        self.task = asyncio.create_task(self._run(method))
        self._deadline = None
        if found := _TIMEOUT.fullmatch(headers.get(b"grpc-timeout", b"")):
            seconds = int(found[1]) * _UNITS_S[found[2]]
            self._deadline = asyncio.get_running_loop().call_later(seconds, self._expire)

    async def read(self) -> bytes | None:
        """The next message, or None when the client has sent all."""
        while not self._messages:
            if self._oversized:
                raise InvalidRequest(f"A message is over {MAX_MESSAGE_BYTES} bytes.")
            if self._stream.half_closed:
                if self._buffer:
                    raise InvalidRequest("The last message is cut short.")
                return None
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        compressed, message = self._messages.popleft()
        if compressed:
            return await asyncio.to_thread(_inflated, message, self.headers.get(b"grpc-encoding"))
        return message

    def send(self, message: bytes) -> None:
        if not self._over:
            if not self._opened:
                self._opened = True
                self._stream.send_headers(_OPENING)
            self._stream.send_data(_PREFIX.pack(False, len(message)) + message)

    def drain(self) -> Awaitable[None]:
        return self._stream.drain()

    def on_data(self, data: bytes) -> None:
        if self._oversized or self._over:
            return
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _PREFIX.size:
            compressed, size = _PREFIX.unpack_from(buffer)
            self._oversized, end = size > MAX_MESSAGE_BYTES, _PREFIX.size + size
            if len(buffer) < end:
                break
            self._messages.append((compressed, bytes(memoryview(buffer)[_PREFIX.size : end])))
            del buffer[:end]
        if self._messages or self._oversized:
            self.on_end()

    def on_end(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def on_reset(self) -> None:
        self._close()
        self.task.cancel()

    async def _run(self, method: Method) -> None:
        try:
            await method(self)
        except DespinaError as error:
            self._end(_STATUSES[error.code], str(error))
        except Exception:
            logger.exception("A gRPC call failed.")
            self._end(_STATUSES["INTERNAL"], "The call failed. The server's log has the cause.")
        else:
            self._end(0, "")

    def _expire(self) -> None:
        self._end(_DEADLINE_EXCEEDED, "Deadline Exceeded")
        self.task.cancel()

    def _end(self, status: int, message: str) -> None:
        if self._over:
            return
        self._close()
        if self._opened and not status:
            self._stream.end(_OK)
            return
        # Clients refuse large headers.
        text = quote(message.encode(errors="replace")[:1500].decode(errors="ignore"), safe=" '/:,")
        fields = (b"grpc-status", b"%d" % status), (b"grpc-message", text.strip().encode())
        self._stream.end(encode_headers(*(() if self._opened else _OPENING_FIELDS), *fields))

    def _close(self) -> None:
        self._over = True
        if self._deadline:
            self._deadline.cancel()


def serve_grpc(
    methods: Mapping[bytes, Method], listener: socket.socket
) -> AbstractAsyncContextManager[None]:
    """`methods` are by path."""
    connections: set[Connection] = set()
    tasks: set[asyncio.Task[None]] = set()

    def accept(stream: Stream, headers: Headers) -> Call:
        call = Call(stream, headers, methods.get(headers.get(b":path", b""), _unknown_method))
        tasks.add(call.task)
        call.task.add_done_callback(tasks.discard)
        return call

    return accepting(listener, lambda: Connection(accept, connections), connections, lambda: tasks)


async def _unknown_method(call: Call) -> None:
    path = call.headers.get(b":path", b"").decode(errors="replace")
    raise Unsupported(f"The method {path} is not supported.")


def _inflated(message: bytes, encoding: bytes | None) -> bytes:
    if encoding not in _WINDOW_BITS:
        raise Unsupported("A message may be compressed with gzip or deflate, and no other way.")
    decoder = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        inflated = decoder.decompress(message, MAX_MESSAGE_BYTES)
    except zlib.error as error:
        raise InvalidRequest(f"A message cannot be decompressed: {error}.") from None
    if not decoder.eof:
        raise InvalidRequest(
            f"A message is cut short, or inflates to over {MAX_MESSAGE_BYTES} bytes."
        )
    return inflated
