"""What a route is given, and what it gives back."""

import asyncio
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from despina.api.inflating import WINDOW_BITS, TooLarge, inflated
from despina.api.refusals import headers_for, wording
from despina.errors import DespinaError, InvalidRequest

JSON = {"Content-Type": "application/json"}

_STATUSES = {
    "UNAUTHENTICATED": 401,
    "NOT_FOUND": 404,
    "INTERNAL": 500,
    "UNSUPPORTED": 501,
    "UNAVAILABLE": 503,
}
_ACCEPTED = re.compile(r"\b(gzip|deflate)\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))")
_INLINE_BYTES = 2**16  # More are compressed in a thread.


@dataclass(slots=True)
class Response:
    body: bytes = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)  # Never a client's text.


def problem(status: int, message: str, **headers: str) -> Response:
    return Response(msgspec.json.encode({"error": message}), status, JSON | headers)


def plain_refusal(error: DespinaError) -> Response:
    status = 413 if isinstance(error, TooLarge) else _STATUSES.get(error.code, 400)
    return problem(status, wording(error), **headers_for(error))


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
    max_bytes: int  # Of the body, before and after decompression.
    parts: list[bytes] = field(default_factory=list)  # Of the body, until it is read.
    refusal: DespinaError | None = None  # Found before the body was whole, which is then dropped.
    names: Mapping[str, str] = field(default_factory=dict)  # From the path's placeholders.

    async def read(self) -> bytes:
        body, self.parts = b"".join(self.parts), []
        coding = self.headers.get("content-encoding", "identity").strip().lower()
        if coding == "identity":
            return body
        if coding not in WINDOW_BITS:
            raise InvalidRequest("must be gzip or deflate.", param="Content-Encoding")
        return await asyncio.to_thread(inflated, body, coding, self.max_bytes)

    async def compressed(self, response: Response) -> Response:
        """As the client prefers, if it names a coding."""
        if not (accepted := _ACCEPTED.search(self.headers.get("accept-encoding", "").lower())):
            return response
        arguments = response.body, 1, WINDOW_BITS[accepted[1]]
        large = len(response.body) > _INLINE_BYTES
        body = await asyncio.to_thread(zlib.compress, *arguments) if large else None
        headers = {**response.headers, "Content-Encoding": accepted[1]}
        return Response(body or zlib.compress(*arguments), response.status, headers)
