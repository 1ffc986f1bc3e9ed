"""Errors in the shape that OpenAI clients read."""

from typing import Any

from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.errors import BodyTooLarge, client_message, error_headers
from despina.errors import DespinaError, NotFound, Overloaded, Unauthenticated, Unavailable


def error_reply(error: DespinaError) -> web.Response:
    body = error_body(error)
    return json_reply(body, body["code"], **error_headers(error))


def error_body(error: DespinaError) -> dict[str, Any]:
    """`trtllm-serve`'s flat fields, and the same under "error", where most SDKs look."""
    if isinstance(error, NotFound):
        kind, code = "NotFoundError", 404
    elif isinstance(error, Unauthenticated):
        kind, code = "AuthenticationError", 401
    elif isinstance(error, Overloaded):
        kind, code = "RateLimitError", 429
    elif isinstance(error, Unavailable):
        kind, code = "ServiceUnavailableError", 503
    else:
        kind, code = "BadRequestError", 413 if isinstance(error, BodyTooLarge) else 400
    fields = {
        "message": client_message(error),
        "type": kind,
        "param": getattr(error, "param", None),
        "code": code,
    }
    return {"object": "error", **fields, "error": fields}
