"""The latest responses, kept in memory so that later requests can refer to them."""

import re
import secrets
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from despina.errors import NotFound
from despina.system.spelling import quoted
from despina.text.chat.conversation import Message

MAX_STORED_BYTES = 2**28
MAX_STORED_RESPONSES = 2**16

_ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{32})(?P<index>[0-9a-f]{1,8})")


class _Stored(NamedTuple):
    """Encoded, so that its size is known and the garbage collector has nothing to walk."""

    response: bytes
    conversation: bytes  # With the response's own output, and without its instructions.


class _Output(msgspec.Struct):
    output: list[dict[str, Any]]


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:04x}"


class Store:
    """The least recently used are dropped first. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._num_bytes = 0

    def put(self, response: dict[str, Any], conversation: Sequence[Message]) -> None:
        stored = _Stored(msgspec.json.encode(response), msgspec.msgpack.encode(conversation))
        self._stored[response["id"]] = stored
        self._num_bytes += sum(map(len, stored))
        while self._num_bytes > MAX_STORED_BYTES or len(self._stored) > MAX_STORED_RESPONSES:
            self.delete(next(iter(self._stored)))

    def delete(self, response_id: str) -> None:
        self._num_bytes -= sum(map(len, self._find(response_id)))
        del self._stored[response_id]

    def response(self, response_id: str) -> msgspec.Raw:
        return msgspec.Raw(self._find(response_id).response)

    def conversation(self, response_id: str) -> list[Message]:
        return msgspec.msgpack.decode(self._find(response_id).conversation, type=list[Message])

    def item(self, wanted_id: str) -> dict[str, Any]:
        found = _ITEM_ID.fullmatch(wanted_id)
        if found and (response_id := f"resp_{found['response']}") in self._stored:
            output = msgspec.json.decode(self._find(response_id).response, type=_Output).output
            if (index := int(found["index"], 16)) < len(output):
                return output[index]
        raise _not_found("item", wanted_id)

    def _find(self, response_id: str) -> _Stored:
        if response_id not in self._stored:
            raise _not_found("response", response_id)
        self._stored.move_to_end(response_id)
        return self._stored[response_id]


def _not_found(kind: str, wanted_id: str) -> NotFound:
    return NotFound(
        f"The {kind} {quoted(wanted_id)} is not found. A server keeps only its own latest "
        "responses, in memory. Send the whole conversation as input."
    )
