"""JSON bodies, in and out."""

import json
from typing import Any

import msgspec
from aiohttp import web

from despina.errors import DespinaError, InvalidRequest

encode_json = msgspec.json.Encoder().encode

BODY_ERRORS = web.HTTPRequestEntityTooLarge, web.RequestPayloadError  # From reading one.
EVENT_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # Or nginx holds the events back.
}


def json_object(body: bytes) -> dict[str, Any]:
    try:
        encoding = json.detect_encoding(body)  # Windows tools add a byte-order mark.
        fields = msgspec.json.decode(body if encoding == "utf-8" else body.decode(encoding))
    except RecursionError:
        raise InvalidRequest("The body's JSON is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"The body must be a JSON object in UTF-8: {error}.") from None
    if not isinstance(fields, dict):
        raise InvalidRequest('The body must be a JSON object, such as {"name": "value"}.')
    return fields


def json_reply(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode_json(body), status=status, content_type="application/json")


def as_error(raised: Exception, request: web.Request) -> tuple[DespinaError, int | None]:
    """For one of `BODY_ERRORS` or of despina's own. It may call for a status of its own."""
    if isinstance(raised, DespinaError):
        return raised, None
    if isinstance(raised, web.HTTPRequestEntityTooLarge):
        return InvalidRequest(f"The body is over {request.client_max_size} bytes."), raised.status
    return InvalidRequest("The body is cut short, or is not encoded as its headers say."), None
