"""Errors in the shape that OpenAI clients read."""

from typing import Any

from despina.api.bodies import json_reply
from despina.api.http import Response
from despina.api.inflating import TooLarge
from despina.api.refusals import headers_for, wording
from despina.errors import DespinaError, NotFound, Overloaded, Unauthenticated, Unavailable


def error_reply(error: DespinaError) -> Response:
    body = error_body(error)
    return json_reply(body, body["code"], **headers_for(error))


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
        kind, code = "BadRequestError", 413 if isinstance(error, TooLarge) else 400
    fields = {
        "message": wording(error),
        "type": kind,
        "param": getattr(error, "param", None),
        "code": code,
    }
    return {"object": "error", **fields, "error": fields}
