"""The server side of HTTP/2 (RFC 9113), as far as gRPC uses it: no push, and no priorities."""

import asyncio
import re
import struct
from collections import deque
from collections.abc import Callable
from typing import Protocol

import hpack

from despina.api.settings import MAX_HEADER_BYTES

Headers = dict[bytes, bytes]

MAX_CONNECTIONS = MAX_STREAMS = 2**14
MAX_RESETS = 2**16  # By one connection, in each period of the client timeout.
MAX_HEADER_FRAMES = 16  # For one block of headers.
_MAX_FRAME_BYTES = 2**14
_PROGRESS_BYTES = 2**12  # A client that sends less in a whole period has stalled.
_WINDOW = 2**21  # On a stream and on the connection. So much may arrive in one turn of the loop.
_FIRST_WINDOW, _LARGEST_WINDOW = 65535, 2**31 - 1
_WRITE_BYTES = 2**15  # A writer gives others a turn after so much.
_BURST_BYTES = 2**20  # Of one stream's data, in one write.

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HEAD = struct.Struct(">IBI")  # Length << 8 | type, flags, stream.
_SETTING = struct.Struct(">HI")
_DATA, _HEADERS, _PRIORITIZE, _RESET, _SETTINGS, _PUSH, _PING, _GOAWAY, _WINDOW_UPDATE, _MORE = (
    range(10)
)
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _PRIORITY = 4, 8, 32
_SET_PUSH, _SET_STREAMS, _SET_WINDOW, _SET_FRAME, _SET_HEADERS = range(2, 7)
_NO_ERROR, _PROTOCOL_ERROR, _FLOW_ERROR, _STREAM_CLOSED, _SIZE_ERROR = 0, 1, 3, 5, 6
_REFUSED_STREAM, _COMPRESSION_ERROR, _ENHANCE_YOUR_CALM = 7, 9, 11
_FIXED_SIZES = {_PRIORITIZE: 5, _RESET: 4, _PING: 8, _WINDOW_UPDATE: 4}
_OF_STREAMS, _OF_CONNECTIONS = {_DATA, _HEADERS, _PRIORITIZE, _RESET}, {_SETTINGS, _PING, _GOAWAY}
_REQUIRED_FIELDS = {b":method", b":scheme", b":path"}
_FIELD_NAME = re.compile(rb"(?!(?:connection|keep-alive|transfer-encoding|upgrade)$)[^\0- A-Z:]+")


class _ProtocolError(Exception):
    """It ends the whole connection, with the error code that is its argument."""


def _require(condition: object, code: int = _PROTOCOL_ERROR) -> None:
    if not condition:
        raise _ProtocolError(code)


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
        self.unacknowledged = self.received = 0
        self.content_length: bytes | None = None
        self.half_closed = False  # The client has sent all.
        self._unsent: deque[bytes | memoryview] = deque()
        self._unsent_bytes = 0
        self._trailers: bytes | None = None
        self._emptied: asyncio.Event | None = None

    def send_headers(self, block: bytes) -> None:
        self._connection.send(_HEADERS, _END_HEADERS, self.number, block)

    def send_data(self, *pieces: bytes | memoryview) -> None:
        self._unsent += filter(None, pieces)
        self._unsent_bytes += sum(map(len, pieces))
        self.pump()

    def drop_unsent(self) -> None:
        self._unsent.clear()
        self._unsent_bytes = 0

    def end(self, trailers: bytes) -> None:
        self._trailers = trailers
        self.pump()

    async def drain(self, spare_bytes: int = 0) -> None:
        """Wait until the client has room for what was sent, but for so many bytes."""
        while self._unsent_bytes > spare_bytes:
            self._emptied = self._emptied or asyncio.Event()
            self._emptied.clear()
            await self._emptied.wait()
        if self._connection.unwritten > _WRITE_BYTES:
            await asyncio.sleep(0)

    def pump(self) -> None:
        """Send what the windows allow."""
        connection, unsent = self._connection, self._unsent
        burst_ends_at = self._unsent_bytes - _BURST_BYTES
        while unsent:
            size = min(len(unsent[0]), self.window, connection.window, connection.max_frame_bytes)
            if size <= 0 or connection.paused or self._unsent_bytes <= burst_ends_at:
                connection.blocked[self] = None
                return
            piece = unsent.popleft()
            if size < len(piece):
                unsent.appendleft(memoryview(piece)[size:])
            connection.send(_DATA, 0, self.number, piece[:size])
            self._unsent_bytes -= size
            self.window -= size
            connection.window -= size
        if self._emptied:
            self._emptied.set()
        if self._trailers is not None and connection.forget(self):
            connection.send(_HEADERS, _END_HEADERS | _END_STREAM, self.number, self._trailers)
            if not self.half_closed:
                connection.send(_RESET, 0, self.number, _NO_ERROR.to_bytes(4))
            connection.flush()


class Connection(asyncio.Protocol):
    """What is sent within one turn of the event loop goes in one write.

    It is cut if it waits for its client for a whole period of `timeout_s`, with no progress.
    """

    def __init__(
        self,
        accept: Callable[[Stream, Headers], Receiver],
        siblings: set["Connection"],
        timeout_s: float,
    ) -> None:
        self._accept, self._siblings, self._timeout_s = accept, siblings, timeout_s
        self._received = self._data_frames = self._resets = self._header_frames = 0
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

    def _watch(self, before: object) -> None:
        halves = (each.receiver.has_half_a_message for each in self._streams.values())
        now, self._resets = None, 0
        is_waiting = self.paused or not self._greeted or self._in or self._unfinished or any(halves)
        if is_waiting or self.transport.is_closing():
            unsent = self.transport.get_write_buffer_size()
            now = self._received // _PROGRESS_BYTES, self._data_frames, unsent
            if now == before:
                self.transport.abort()
        self._timer = self._loop.call_later(self._timeout_s, self._watch, now)

    @property
    def unwritten(self) -> int:
        return len(self._out)

    def send(self, kind: int, flags: int, number: int, payload: bytes | memoryview) -> None:
        if not self._out:
            self._loop.call_soon(self.flush)
        self._out += _HEAD.pack(len(payload) << 8 | kind, flags, number)
        self._out += payload

    def flush(self) -> None:
        out, self._out = self._out, bytearray()
        if out and not self.transport.is_closing():
            self.transport.write(out)
            if len(out) >= _BURST_BYTES:
                self._loop.call_soon(self._unblock)

    def forget(self, stream: Stream) -> bool:
        """Whether it was still open."""
        self.blocked.pop(stream, None)
        return self._streams.pop(stream.number, None) is not None

    def go_away(self) -> None:
        """Asks the client to make its next calls elsewhere. Those on their way are answered."""
        self.send(_GOAWAY, 0, 0, struct.pack(">II", _LARGEST_WINDOW, _NO_ERROR))

    def close(self, code: int = _NO_ERROR) -> None:
        self.send(_GOAWAY, 0, 0, struct.pack(">II", self._newest, code))
        self.flush()
        self.transport.close()
        self._reset_all()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._loop = asyncio.get_running_loop()
        self._siblings.add(self)
        self._watch(None)
        settings = {
            _SET_STREAMS: MAX_STREAMS,
            _SET_WINDOW: _WINDOW,
            _SET_HEADERS: MAX_HEADER_BYTES,
        }
        self.send(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in settings.items()))
        self.send(_WINDOW_UPDATE, 0, 0, (_WINDOW - _FIRST_WINDOW).to_bytes(4))
        if len(self._siblings) > MAX_CONNECTIONS:
            self.close(_ENHANCE_YOUR_CALM)

    def connection_lost(self, exc: Exception | None) -> None:
        self._siblings.discard(self)
        self._timer.cancel()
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
        self._received += len(data)
        try:
            if self._greeted or self._read_preface():
                self._read_frames()
        except _ProtocolError as error:
            self.close(*error.args)
        except hpack.HPACKError:
            self.close(_COMPRESSION_ERROR)
        except (struct.error, IndexError):
            self.close(_SIZE_ERROR)

    def _read_preface(self) -> bool:
        _require(_PREFACE.startswith(self._in[: len(_PREFACE)]))
        if len(self._in) >= len(_PREFACE):
            del self._in[: len(_PREFACE)]
            self._greeted = True
        return self._greeted

    def _read_frames(self) -> None:
        buffer, at = self._in, 0
        while len(buffer) - at >= _HEAD.size:
            word, flags, number = _HEAD.unpack_from(buffer, at)
            size, kind, start = word >> 8, word & 0xFF, at + _HEAD.size
            _require(_FIXED_SIZES.get(kind, size) == size <= _MAX_FRAME_BYTES, _SIZE_ERROR)
            _require((kind == _MORE) == (self._unfinished is not None))
            if start + size > len(buffer):
                break
            at = start + size
            self._on_frame(kind, flags, number & _LARGEST_WINDOW, bytes(buffer[start:at]))
        del buffer[:at]

    def _on_frame(self, kind: int, flags: int, number: int, payload: bytes) -> None:
        _require(kind != _PUSH and kind not in (_OF_CONNECTIONS if number else _OF_STREAMS))
        if number and kind in (_DATA, _RESET, _WINDOW_UPDATE):
            _require(number % 2 and number <= self._newest)  # Or it was never opened.
        if kind == _DATA:
            self._on_data(flags, number, payload)
        elif kind == _HEADERS:
            block, self._header_frames = _unpadded(flags, payload), 0
            _require(not flags & _PRIORITY or _uint31(block) != number)  # The stream's parent.
            self._on_headers(number, flags, block[5:] if flags & _PRIORITY else block)
        elif kind == _MORE and self._unfinished:
            first_number, first_flags, block = self._unfinished
            _require(first_number == number)
            self._on_headers(number, first_flags | flags & _END_HEADERS, block + payload)
        elif kind == _PRIORITIZE:
            _require(_uint31(payload) != number)
        elif kind == _WINDOW_UPDATE:
            self._on_window_update(number, _uint31(payload))
        elif kind == _SETTINGS and flags & _ACK:
            _require(not payload, _SIZE_ERROR)
        elif kind == _SETTINGS:
            self._on_settings(dict(_SETTING.iter_unpack(payload)))
        elif kind == _PING and not flags & _ACK:
            # Clients ping just before a call, which should not wait for this write.
            self._loop.call_soon(self.send, _PING, _ACK, 0, payload)
        elif kind == _RESET:
            self._resets += 1
            _require(self._resets <= MAX_RESETS, _ENHANCE_YOUR_CALM)
            if number in self._streams:
                self._reset(self._streams[number])

    def _on_window_update(self, number: int, increment: int) -> None:
        _require(increment)
        if not number:
            self.window += increment
            _require(self.window <= _LARGEST_WINDOW, _FLOW_ERROR)
        elif stream := self._streams.get(number):
            stream.window += increment
            if stream.window > _LARGEST_WINDOW:
                self.send(_RESET, 0, number, _FLOW_ERROR.to_bytes(4))
                self._reset(stream)
        self._unblock()

    def _on_data(self, flags: int, number: int, payload: bytes) -> None:
        self._unacknowledged = self._acknowledge(0, self._unacknowledged + len(payload))
        if not (stream := self._streams.get(number)):  # It may have ended while this was sent.
            return self.send(_RESET, 0, number, _STREAM_CLOSED.to_bytes(4))
        _require(not stream.half_closed, _STREAM_CLOSED)
        stream.unacknowledged = self._acknowledge(number, stream.unacknowledged + len(payload))
        self._data_frames += 1
        stream.received += len(data := _unpadded(flags, payload))
        stream.receiver.on_data(data)
        if flags & _END_STREAM:
            _require(stream.content_length in (None, b"%d" % stream.received))
            stream.half_closed = True
            stream.receiver.on_end()

    def _acknowledge(self, number: int, received: int) -> int:
        if received < _WINDOW // 2:
            return received
        self.send(_WINDOW_UPDATE, 0, number, received.to_bytes(4))
        return 0

    def _on_headers(self, number: int, flags: int, block: bytes) -> None:
        self._header_frames += 1
        is_within_limits = (
            len(block) <= MAX_HEADER_BYTES and self._header_frames <= MAX_HEADER_FRAMES
        )
        _require(is_within_limits, _ENHANCE_YOUR_CALM)
        _require(number % 2)
        self._unfinished = None if flags & _END_HEADERS else (number, flags, block)
        if self._unfinished:
            return
        headers = self._decode(block)
        if number > self._newest:
            _require(all(map(headers.get, _REQUIRED_FIELDS)))
            self._newest = number
            if len(self._streams) >= MAX_STREAMS:
                self.send(_RESET, 0, number, _REFUSED_STREAM.to_bytes(4))
                return
            stream = self._streams[number] = Stream(self, number, self._stream_window)
            stream.content_length = headers.get(b"content-length")
            stream.receiver = self._accept(stream, headers)
        else:  # These are trailers.
            _require(number in self._streams, _STREAM_CLOSED)
            _require(flags & _END_STREAM and _REQUIRED_FIELDS.isdisjoint(headers))
        if flags & _END_STREAM:
            self._on_data(_END_STREAM, number, b"")

    def _decode(self, block: bytes) -> Headers:
        """A client's later calls usually just point into its table, and leave it as it is."""
        if block in self._decoded:
            return self._decoded[block]
        headers = _checked(list(self._decoder.decode(block, raw=True)))
        if min(block, default=0) < 0x80 or len(self._decoded) > 64:
            self._decoded.clear()
        else:
            self._decoded[block] = headers
        return headers

    def _on_settings(self, settings: dict[int, int]) -> None:
        window = settings.get(_SET_WINDOW, self._stream_window)
        self.max_frame_bytes = settings.get(_SET_FRAME, self.max_frame_bytes)
        _require(window <= _LARGEST_WINDOW, _FLOW_ERROR)
        _require(2**14 <= self.max_frame_bytes < 2**24 and settings.get(_SET_PUSH, 0) < 2)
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
        stream.drop_unsent()
        stream.receiver.on_reset()


def _checked(fields: list[tuple[bytes, bytes]]) -> Headers:
    """The fields whose names start with a colon must come first, and once each."""
    headers = dict(fields)
    num_pseudo = len(headers.keys() & {*_REQUIRED_FIELDS, b":authority"})
    _require(all(_FIELD_NAME.fullmatch(name) for name, _ in fields[num_pseudo:]))
    _require(headers.get(b"te", b"trailers") == b"trailers")
    return headers


def _uint31(payload: bytes) -> int:
    return int.from_bytes(payload[:4]) & _LARGEST_WINDOW


def _unpadded(flags: int, payload: bytes) -> bytes:
    if not flags & _PADDED:
        return payload
    _require(payload[0] < len(payload))
    return payload[1 : len(payload) - payload[0]]
