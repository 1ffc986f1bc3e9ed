"""What a route is given, and what it gives back."""

import asyncio
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from despina.errors import InvalidRequest

MAX_BODY_BYTES = 64 * 2**20  # Before and after decompression.
JSON = {"Content-Type": "application/json"}

_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_ACCEPTED = re.compile(r"\b(gzip|deflate)\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))")
_INLINE_BYTES = 2**16  # More are compressed in a thread.


class TooLarge(InvalidRequest):
    def __init__(self) -> None:
        super().__init__(f"The body is over {MAX_BODY_BYTES} bytes.")


@dataclass(slots=True)
class Response:
    body: bytes = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)  # Never a client's text.


def problem(status: int, message: str, **headers: str) -> Response:
    return Response(msgspec.json.encode({"error": message}), status, JSON | headers)


class EventStream(Protocol):
    """A reply of server-sent events. Its headers go out with the first."""

    begun: bool

    async def write(self, data: bytes) -> None:
        """Waits while the client is slow to read."""

    def finish(self, data: bytes = b"") -> None:
        """Harmless the second time."""


Reply = Response | EventStream


@dataclass(slots=True)
class Request:
    method: str
    path: str  # Still percent-encoded, and without its query.
    headers: dict[str, str]  # By their names in lower case.
    events: EventStream  # A route that writes to this returns it.
    parts: list[bytes] | None  # Of the body. None if it was too large to keep.
    names: Mapping[str, str] = field(default_factory=dict)  # From the path's placeholders.

    async def read(self) -> bytes:
        if self.parts is None:
            raise TooLarge
        body = b"".join(self.parts)
        coding = self.headers.get("content-encoding", "identity").strip().lower()
        return body if coding == "identity" else await asyncio.to_thread(_inflated, body, coding)

    async def compressed(self, response: Response) -> Response:
        """As the client prefers, if it names a coding."""
        if not (accepted := _ACCEPTED.search(self.headers.get("accept-encoding", "").lower())):
            return response
        arguments = response.body, 1, _WINDOW_BITS[accepted[1]]
        large = len(response.body) > _INLINE_BYTES
        body = await asyncio.to_thread(zlib.compress, *arguments) if large else None
        headers = {**response.headers, "Content-Encoding": accepted[1]}
        return Response(body or zlib.compress(*arguments), response.status, headers)


def _inflated(body: bytes, coding: str) -> bytes:
    if coding not in _WINDOW_BITS:
        raise InvalidRequest("must be gzip or deflate.", param="Content-Encoding")
    # Some clients' "deflate" lacks zlib's header.
    bare = coding == "deflate" and body[:1] != b"" and body[0] & 0xF != zlib.DEFLATED
    inflater = zlib.decompressobj(-15 if bare else _WINDOW_BITS[coding])
    try:
        plain = inflater.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error:
        plain = b""
    if len(plain) > MAX_BODY_BYTES:
        raise TooLarge
    if not inflater.eof:
        raise InvalidRequest("The body is cut short, or is not encoded as its headers say.")
    return plain
