"""JSON bodies, in and out."""

import json
from typing import Any

import msgspec

from despina.api.http import JSON, Response
from despina.errors import InvalidRequest

encode_json = msgspec.json.Encoder().encode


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


def json_reply(body: Any, status: int = 200) -> Response:
    return Response(encode_json(body), status, JSON)
