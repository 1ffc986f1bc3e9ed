"""The server side of HTTP/2 (RFC 9113), as far as gRPC uses it: no push, and no priorities."""

import asyncio
import struct
from collections.abc import Callable
from typing import Protocol

import hpack

from despina.api.listening import Link

Headers = dict[bytes, bytes]

MAX_STREAMS = 2**14
MAX_HEADER_BYTES = 2**16
_MAX_FRAME_BYTES = 2**20
_WINDOW = 2**24  # What we allow, on a stream and on the connection.
_FIRST_WINDOW, _LARGEST_WINDOW = 65535, 2**31 - 1
_WRITE_BYTES = 2**15  # A writer gives others a turn after so much.

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEAD = struct.Struct(">IBI")  # Length << 8 | type, flags, stream.
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _, _RESET, _SETTINGS, _PUSH, _PING, _GOAWAY, _WINDOW_UPDATE, _MORE = range(10)
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _PRIORITY = 4, 8, 32
_SET_STREAMS, _SET_WINDOW, _SET_FRAME, _SET_HEADERS = 3, 4, 5, 6
_NO_ERROR, _PROTOCOL_ERROR, _REFUSED_STREAM = 0, 1, 7


class _ProtocolError(Exception):
    pass


class Receiver(Protocol):
    @property
    def has_half_a_message(self) -> bool: ...

    def on_data(self, data: bytes) -> None: ...

    def on_end(self) -> None:
        """The client has sent all."""

    def on_reset(self) -> None:
        """The client has cancelled the stream, or has left."""


def encode_headers(*fields: tuple[bytes, bytes]) -> bytes:
    """They refer to no table, so they can be sent on any connection."""
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([hpack.NeverIndexedHeaderTuple(*each) for each in fields], huffman=False)


class Stream:
    receiver: Receiver

    def __init__(self, connection: "Connection", number: int, window: int) -> None:
        self._connection, self.number, self.window = connection, number, window
        self.unacknowledged = 0
        self.half_closed = False  # The client has sent all.
        self._unsent = bytearray()
        self._trailers: bytes | None = None
        self._emptied: asyncio.Event | None = None

    def send_headers(self, block: bytes) -> None:
        self._connection.send(_HEADERS, _END_HEADERS, self.number, block)

    def send_data(self, data: bytes) -> None:
        self._unsent += data
        self.pump()

    def end(self, trailers: bytes) -> None:
        self._trailers = trailers
        self.pump()

    async def drain(self, spare_bytes: int = 0) -> None:
        """Wait until the client has room for what was sent, but for so many bytes."""
        while len(self._unsent) > spare_bytes:
            self._emptied = self._emptied or asyncio.Event()
            self._emptied.clear()
            await self._emptied.wait()
        if self._connection.unwritten > _WRITE_BYTES:
            await asyncio.sleep(0)

    def pump(self) -> None:
        """Send what the windows allow."""
        connection, unsent = self._connection, self._unsent
        while unsent:
            size = min(len(unsent), self.window, connection.window, connection.max_frame_bytes)
            if size <= 0 or connection.paused:
                connection.blocked[self] = None
                return
            connection.send(_DATA, 0, self.number, unsent[:size])
            del unsent[:size]
            self.window -= size
            connection.window -= size
        if self._emptied:
            self._emptied.set()
        if self._trailers is not None and connection.forget(self):
            connection.send(_HEADERS, _END_HEADERS | _END_STREAM, self.number, self._trailers)
            if not self.half_closed:
                connection.send(_RESET, 0, self.number, _NO_ERROR.to_bytes(4))
            connection.flush()


class Connection(Link):
    """What is sent within one turn of the event loop goes in one write."""

    def __init__(
        self,
        accept: Callable[[Stream, Headers], Receiver],
        siblings: set["Connection"],
        timeout_s: float,
    ) -> None:
        super().__init__(siblings, timeout_s)
        self._accept = accept
        self.window = self._stream_window = _FIRST_WINDOW
        self.max_frame_bytes = 2**14
        self.paused = False
        self.blocked: dict[Stream, None] = {}
        self._streams: dict[int, Stream] = {}
        self._newest = self._unacknowledged = 0
        self._in, self._out, self._greeted = bytearray(), bytearray(), False
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._decoded: dict[bytes, Headers] = {}  # Valid until the decoder's table changes.
        self._unfinished: tuple[int, int, bytes] | None = None  # Headers: stream, flags, block.

    @property
    def awaits_client(self) -> bool:
        halves = (each.receiver.has_half_a_message for each in self._streams.values())
        return self.paused or not self._greeted or bool(self._in) or any(halves)

    @property
    def unwritten(self) -> int:
        return len(self._out)

    def send(self, kind: int, flags: int, number: int, payload: bytes | bytearray) -> None:
        if not self._out:
            self._loop.call_soon(self.flush)
        self._out += _HEAD.pack(len(payload) << 8 | kind, flags, number)
        self._out += payload

    def flush(self) -> None:
        out, self._out = self._out, bytearray()
        if out and not self.transport.is_closing():
            self.transport.write(out)

    def forget(self, stream: Stream) -> bool:
        """Whether it was still open."""
        self.blocked.pop(stream, None)
        return self._streams.pop(stream.number, None) is not None

    def close(self, code: int = _NO_ERROR) -> None:
        self.send(_GOAWAY, 0, 0, struct.pack(">II", self._newest, code))
        self.flush()
        self.transport.close()
        self._reset_all()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._loop = asyncio.get_running_loop()
        settings = {
            _SET_STREAMS: MAX_STREAMS,
            _SET_WINDOW: _WINDOW,
            _SET_FRAME: _MAX_FRAME_BYTES,
            _SET_HEADERS: MAX_HEADER_BYTES,
        }
        self.send(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings.items()))
        self.send(_WINDOW_UPDATE, 0, 0, (_WINDOW - _FIRST_WINDOW).to_bytes(4))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._reset_all()

    def _reset_all(self) -> None:
        for stream in list(self._streams.values()):
            self._reset(stream)

    def pause_writing(self) -> None:
        self.paused = True
        self.transport.pause_reading()  # Or the answers to a peer that never reads would pile up.

    def resume_writing(self) -> None:
        self.paused = False
        self.transport.resume_reading()
        self._unblock()

    def data_received(self, data: bytes) -> None:
        self._in += data
        self.received += len(data)
        try:
            if self._greeted or self._read_preface():
                self._read_frames()
        except (_ProtocolError, hpack.HPACKError, struct.error, IndexError):
            self.close(_PROTOCOL_ERROR)

    def _read_preface(self) -> bool:
        if not _PREFACE.startswith(self._in[: len(_PREFACE)]):
            raise _ProtocolError
        if len(self._in) >= len(_PREFACE):
            del self._in[: len(_PREFACE)]
            self._greeted = True
        return self._greeted

    def _read_frames(self) -> None:
        buffer, at = self._in, 0
        while len(buffer) - at >= _HEAD.size:
            word, flags, number = _HEAD.unpack_from(buffer, at)
            size, kind, start = word >> 8, word & 0xFF, at + _HEAD.size
            if size > _MAX_FRAME_BYTES or (kind == _MORE) != (self._unfinished is not None):
                raise _ProtocolError
            if start + size > len(buffer):
                break
            at = start + size
            self._on_frame(kind, flags, number & _LARGEST_WINDOW, bytes(buffer[start:at]))
        del buffer[:at]

    def _on_frame(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        if kind == _DATA:
            self._on_data(flags, number, payload)
        elif kind == _HEADERS:
            self._on_headers(
                number, flags, _unpadded(flags, payload)[5 * bool(flags & _PRIORITY) :]
            )
        elif kind == _MORE and self._unfinished and self._unfinished[0] == number:
            _, first_flags, block = self._unfinished
            self._on_headers(number, first_flags | flags & _END_HEADERS, block + payload)
        elif kind == _WINDOW_UPDATE:
            if holder := self._streams.get(number) if number else self:
                holder.window += struct.unpack(">I", payload)[0] & _LARGEST_WINDOW
                self._unblock()
        elif kind == _SETTINGS and not flags & _ACK:
            self._on_settings(dict(_SETTING.iter_unpack(payload)))
        elif kind == _PING and not flags & _ACK:
            # Clients ping just before a call, which should not wait for this write.
            self._loop.call_soon(self.send, _PING, _ACK, 0, payload[:8])
        elif kind == _RESET and number in self._streams:
            self._reset(self._streams[number])
        elif kind in (_PUSH, _MORE):
            raise _ProtocolError

    def _on_data(self, flags: int, number: int, payload: bytes) -> None:
        self._unacknowledged = self._acknowledge(0, self._unacknowledged + len(payload))
        if (stream := self._streams.get(number)) and not stream.half_closed:
            stream.unacknowledged = self._acknowledge(number, stream.unacknowledged + len(payload))
            self.completed += 1
            stream.receiver.on_data(_unpadded(flags, payload))
            if flags & _END_STREAM:
                stream.half_closed = True
                stream.receiver.on_end()

    def _acknowledge(self, number: int, received: int) -> int:
        if received < _WINDOW // 2:
            return received
        self.send(_WINDOW_UPDATE, 0, number, received.to_bytes(4))
        return 0

    def _on_headers(self, number: int, flags: int, block: bytes) -> None:
        if len(block) > MAX_HEADER_BYTES or number % 2 == 0:
            raise _ProtocolError
        self._unfinished = None if flags & _END_HEADERS else (number, flags, block)
        if self._unfinished:
            return
        headers = self._decode(block)
        if number > self._newest:
            self._newest = number
            if len(self._streams) >= MAX_STREAMS:
                self.send(_RESET, 0, number, _REFUSED_STREAM.to_bytes(4))
                return
            stream = self._streams[number] = Stream(self, number, self._stream_window)
            stream.receiver = self._accept(stream, headers)
        if flags & _END_STREAM:
            self._on_data(_END_STREAM, number, b"")

    def _decode(self, block: bytes) -> Headers:
        """A client's later calls usually just point into its table, and leave it as it is."""
        if block in self._decoded:
            return self._decoded[block]
        headers = dict(self._decoder.decode(block, raw=True))
        if min(block, default=0) < 0x80 or len(self._decoded) > 64:
            self._decoded.clear()
        else:
            self._decoded[block] = headers
        return headers

    def _on_settings(self, settings: dict[int, int]) -> None:
        window = settings.get(_SET_WINDOW, self._stream_window)
        self.max_frame_bytes = settings.get(_SET_FRAME, self.max_frame_bytes)
        if window > _LARGEST_WINDOW or not 2**14 <= self.max_frame_bytes < 2**24:
            raise _ProtocolError
        for stream in self._streams.values():
            stream.window += window - self._stream_window
        self._stream_window = window
        self.send(_SETTINGS, _ACK, 0, b"")
        self._unblock()

    def _unblock(self) -> None:
        blocked, self.blocked = self.blocked, {}
        for stream in blocked:
            stream.pump()

    def _reset(self, stream: Stream) -> None:
        self.forget(stream)
        stream.receiver.on_reset()


def _unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & _PADDED:
        return payload
    if payload[0] >= len(payload):
        raise _ProtocolError
    return payload[1 : len(payload) - payload[0]]
