"""What an engine and its clients say to each other: length-prefixed MessagePack on a socket.

End of file means that the peer died.
"""

import struct
from typing import Any, Generic, TypeVar

import msgspec

from despina.generation import EngineInfo, EngineStats, FinishReason, GenerateRequest, Logprob


class Submit(msgspec.Struct, tag=True, array_like=True):
    """Sample i of the request becomes sequence `first_id + i`. The client chooses the ids."""

    first_id: int
    request: GenerateRequest


class Cancel(msgspec.Struct, tag=True, array_like=True):
    ids: list[int]


class Progress(msgspec.Struct, tag=True, array_like=True):
    """How far a stage of start-up has come. A `total` of 0 means that its size is unknown."""

    stage: str
    done: int = 0
    total: int = 0


class Ready(msgspec.Struct, tag=True, array_like=True):
    info: EngineInfo


class Failed(msgspec.Struct, tag=True, array_like=True):
    """The engine could not start, and exits."""

    message: str


class StepOutput(msgspec.Struct, tag=True, array_like=True):
    """Sequence `ids[i]` gained `token_ids[i]`. The dictionaries are keyed by sequence id."""

    stats: EngineStats
    ids: list[int] = []
    token_ids: list[int] = []
    finished: dict[int, FinishReason] = {}
    logprobs: dict[int, Logprob] = {}
    # Sent once for a request, no later than its first token.
    prompt_logprobs: dict[int, list[Logprob]] = {}


ToEngine = Submit | Cancel
FromEngine = Progress | Ready | Failed | StepOutput

Message = TypeVar("Message")
_LENGTH = struct.Struct("<I")
_ENCODER = msgspec.msgpack.Encoder()


def encode(message: msgspec.Struct) -> bytes:
    body = _ENCODER.encode(message)
    return _LENGTH.pack(len(body)) + body


class MessageReader(Generic[Message]):
    """Turns bytes, however they are cut, back into messages."""

    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer, messages, at = self._buffer, [], 0
        buffer += data
        while (start := at + _LENGTH.size) <= len(buffer):
            end = start + _LENGTH.unpack_from(buffer, at)[0]
            if end > len(buffer):
                break
            messages.append(self._decoder.decode(buffer[start:end]))
            at = end
        del buffer[:at]
        return messages
