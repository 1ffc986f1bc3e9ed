"""Errors in the shape that OpenAI clients read."""

from typing import Any

from despina.errors import DespinaError, NotFound, Unavailable


def error_body(error: DespinaError, status: int | None = None) -> dict[str, Any]:
    """`trtllm-serve`'s flat fields, and the same under "error", where most SDKs look."""
    if isinstance(error, NotFound):
        kind, code = "NotFoundError", 404
    elif isinstance(error, Unavailable):
        kind, code = "ServiceUnavailableError", 503
    else:
        kind, code = "BadRequestError", 400
    fields = {
        "message": str(error),
        "type": kind,
        "param": getattr(error, "param", None),
        "code": status or code,
    }
    return {"object": "error", **fields, "error": fields}
