"""HTTP bodies, in and out: bytes, JSON and server-sent events."""

import asyncio
import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError

from despina.api.errors import BodyTooLarge
from despina.api.limits import Reservation
from despina.api.settings import ApiSettings
from despina.errors import InvalidRequest

MAX_JSON_DEPTH = 128
MAX_JSON_PARTS = 2**21  # Arrays, objects and strings. Each takes far more memory than its text.
MAX_JSON_VALUES = 2**22  # Decoded at once. The numbers of KServe's tensors never are.
MAX_FORM_PARTS = 32

SETTINGS = web.AppKey("settings", ApiSettings)
RESERVATION = web.RequestKey("reservation", Reservation)

_EVENT_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}
_WRITE_BYTES = 2**20
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_FILLING = bytes(set(range(256)) - set(b'[]{}"'))
_NOT_COMMA_OR_QUOTE = bytes(set(range(256)) - set(b',"'))

encode_json = msgspec.json.Encoder().encode


async def read_body(request: web.Request) -> bytes:
    """Decompressed, and within the limits of size and time, which `request.read` would not keep."""
    settings, reservation, body = request.app[SETTINGS], request[RESERVATION], bytearray()
    limit, timeout_s = settings.max_body_bytes, settings.client_timeout_s
    try:
        while not request.content.at_eof():
            if not (part := request.content.read_nowait()):  # Most bodies are here already.
                async with asyncio.timeout(timeout_s):
                    part = await request.content.readany()
            if len(body) + len(part) > limit:
                raise BodyTooLarge(limit)
            reservation.add(len(part))
            body += part
    except TimeoutError:
        request.protocol.force_close()
        raise
    except web.RequestPayloadError:
        raise InvalidRequest("The body's chunks are not valid HTTP/1.1.") from None
    if (coding := request.headers.get("Content-Encoding", "identity").lower()) == "identity":
        return bytes(body)
    plain = await asyncio.to_thread(decompress, body, coding, limit)
    reservation.add(len(plain))
    return plain


async def read_form(request: web.Request) -> list[tuple[str, bytes]]:
    """The names and values of multipart/form-data."""
    if request.content_type != "multipart/form-data":
        raise InvalidRequest("must be multipart/form-data, as `curl -F` sends.", param="The body")
    body, parts = await read_body(request), list[tuple[str, bytes]]()
    stream = aiohttp.StreamReader(request.protocol, len(body) + 1, loop=asyncio.get_running_loop())
    stream.feed_data(body)
    stream.feed_eof()
    try:
        async for part in aiohttp.MultipartReader(request.headers, stream):
            if not isinstance(part, aiohttp.BodyPartReader) or len(parts) == MAX_FORM_PARTS:
                raise ValueError(f"it may have {MAX_FORM_PARTS} parts, with none inside another")
            value = bytearray()
            while not part.at_eof():
                value += await part.read_chunk(_WRITE_BYTES)
                await asyncio.sleep(0)
            parts.append((part.name or "", bytes(value)))
    except (ValueError, HttpProcessingError) as error:
        raise InvalidRequest(f"The form cannot be read: {str(error)[:200]}.") from None
    return parts


def decompress(body: bytes | bytearray, coding: str, limit: int) -> bytes:
    if coding not in ("gzip", "deflate"):
        raise InvalidRequest("must be gzip or deflate.", param="Content-Encoding")
    has_header = body and body[0] & 0xF == zlib.DEFLATED  # Some clients' "deflate" has none.
    inflater = zlib.decompressobj(31 if coding == "gzip" else 15 if has_header else -15)
    with suppress(zlib.error):
        if len(plain := inflater.decompress(body, limit + 1)) > limit:
            raise BodyTooLarge(limit, "The request inflates to")
        if inflater.eof:
            return plain
    raise InvalidRequest("The request is cut short, or is not encoded as its headers say.")


def bounded_json(body: bytes) -> bytes:
    """The same in plain UTF-8, if its structure is within the limits."""
    if body[:2] != b'{"' or body[2:3] == b"\0":  # Windows tools add a byte-order mark.
        try:
            encoding = json.detect_encoding(body)
            body = body if encoding == "utf-8" else body.decode(encoding).encode()
        except UnicodeError as error:
            raise not_json(error) from None
    if len(body) < MAX_JSON_PARTS and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return body
    frame = _without_escapes(body).translate(None, _FILLING)
    if len(frame) > 2 * MAX_JSON_PARTS:
        raise InvalidRequest(
            f"The body has over {MAX_JSON_PARTS} arrays, objects and strings. Send flat arrays, "
            "or binary tensors."
        )
    marks = np.frombuffer(frame, np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    if _STEPS[marks[~in_string]].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise InvalidRequest(
            f"The body's JSON is nested too deeply: the limit is {MAX_JSON_DEPTH}."
        )
    return body


def decode_json(text: bytes | msgspec.Raw) -> Any:
    """`text` is within the limits of `bounded_json`."""
    if len(text) > 2 * MAX_JSON_VALUES:
        marks = _without_escapes(bytes(text)).translate(None, _NOT_COMMA_OR_QUOTE)
        if sum(map(len, marks.split(b'"')[::2])) >= MAX_JSON_VALUES:  # Commas outside strings.
            raise InvalidRequest(
                f"The body has over {MAX_JSON_VALUES} values. Split it into several requests."
            )
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise not_json(error) from None


def json_object(body: bytes) -> dict[str, Any]:
    fields = decode_json(bounded_json(body))
    if not isinstance(fields, dict):
        raise InvalidRequest('The body must be a JSON object, such as {"name": "value"}.')
    return fields


def json_reply(body: Any, status: int = 200, **headers: str) -> web.Response:
    return web.Response(
        body=encode_json(body), status=status, headers=headers, content_type="application/json"
    )


async def reply_in_pieces(
    request: web.Request,
    pieces: Sequence[bytes | memoryview],
    headers: Mapping[str, str],
    *,
    compress: bool,
) -> web.StreamResponse:
    """A large body is never joined. It is compressed only if the client accepts that."""
    is_large = (size := sum(map(len, pieces))) > _WRITE_BYTES
    reply = web.StreamResponse() if is_large else web.Response(body=b"".join(pieces))
    reply.headers.update(headers)
    if compress:
        reply.enable_compression()
    if is_large:
        reply.content_length = size
        await reply.prepare(request)
        await write_pieces(reply, pieces)
    return reply


async def write_pieces(reply: web.StreamResponse, pieces: Sequence[bytes | memoryview]) -> None:
    if sum(map(len, pieces)) <= _WRITE_BYTES:
        return await reply.write(b"".join(pieces))
    for piece in pieces:
        for at in range(0, len(piece), _WRITE_BYTES):
            await reply.write(memoryview(piece)[at : at + _WRITE_BYTES])
            await asyncio.sleep(0)


def event_stream() -> web.StreamResponse:
    """A reply of server-sent events. Until it is prepared, an error can still set the status."""
    return web.StreamResponse(headers=_EVENT_HEADERS)


def _without_escapes(text: bytes) -> bytes:
    """Every quote that is left begins or ends a string."""
    return text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text


def not_json(error: Exception) -> InvalidRequest:
    return InvalidRequest(f"The body must be a JSON object in UTF-8: {error}.")
