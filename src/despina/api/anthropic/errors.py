"""Errors in the shape that Anthropic's clients read."""

from typing import Any

from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.errors import client_message, error_headers
from despina.api.llms.errors import status_of
from despina.errors import DespinaError, PromptTooLong
from despina.system.logs import request_id

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def error_reply(error: DespinaError) -> web.Response:
    body = {"type": "error", "error": error_object(error), "request_id": request_id.get()}
    return json_reply(body, status_of(error), **error_headers(error))


def error_object(error: DespinaError) -> dict[str, Any]:
    message = client_message(error)
    if isinstance(error, PromptTooLong):  # Agents find the two numbers by these words.
        limit = error.max_seq_len - 1
        message = f"prompt is too long: {error.num_tokens} tokens > {limit} maximum. {message}"
    return {"type": _TYPES.get(status_of(error), "api_error"), "message": message}
