"""JSON bodies, in and out."""

import json
from typing import Any

import msgspec
import numpy as np

from despina.api.http import JSON, Response
from despina.errors import InvalidRequest

MAX_JSON_DEPTH = 128
MAX_JSON_PARTS = 2**21  # Arrays, objects and strings. Each takes far more memory than its text.

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_FILLING = bytes(set(range(256)) - set(b'[]{}"'))

encode_json = msgspec.json.Encoder().encode


def bounded_json(body: bytes) -> bytes:
    """The same in plain UTF-8, if its structure is within the limits."""
    if body[:2] != b'{"' or body[2:3] == b"\0":  # Windows tools add a byte-order mark.
        try:
            encoding = json.detect_encoding(body)
            body = body if encoding == "utf-8" else body.decode(encoding).encode()
        except UnicodeError as error:
            raise _not_json(error) from None
    if len(body) < MAX_JSON_PARTS and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return body
    frame = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _FILLING)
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


def json_object(body: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(bounded_json(body))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _not_json(error) from None
    if not isinstance(fields, dict):
        raise InvalidRequest('The body must be a JSON object, such as {"name": "value"}.')
    return fields


def json_reply(body: Any, status: int = 200, **headers: str) -> Response:
    return Response(encode_json(body), status, JSON | headers if headers else JSON)


def _not_json(error: Exception) -> InvalidRequest:
    return InvalidRequest(f"The body must be a JSON object in UTF-8: {error}.")
