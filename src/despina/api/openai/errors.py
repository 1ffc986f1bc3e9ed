"""Errors in the shape that OpenAI clients read."""

from typing import Any

from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.errors import client_message, error_headers
from despina.api.llms.errors import status_of
from despina.errors import DespinaError, PromptTooLong

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}


def error_reply(error: DespinaError) -> web.Response:
    return json_reply(error_body(error), status_of(error), **error_headers(error))


def error_body(error: DespinaError) -> dict[str, Any]:
    """`trtllm-serve`'s flat fields, and the same under "error", where most SDKs look."""
    status, message = status_of(error), client_message(error)
    code: int | str = status
    if isinstance(error, PromptTooLong):
        # LiteLLM looks for the first phrase, and LangChain for the second.
        limit = f"This model's maximum context length is {error.max_seq_len} tokens"
        message = f"{limit}, so the prompt is too long: {message}"
        code = "context_length_exceeded"
    kind, param = _TYPES.get(status, "BadRequestError"), getattr(error, "param", None)
    fields = {"message": message, "type": kind, "param": param}
    return {"object": "error", **fields, "code": status, "error": fields | {"code": code}}
