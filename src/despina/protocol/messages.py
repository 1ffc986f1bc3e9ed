"""What an engine and its clients say to each other: length-prefixed MessagePack on a socket.

End of file means that the peer died.
"""

import struct
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import numpy as np

from despina.protocol.attachments import Attachment
from despina.protocol.control import Aborted, Command, ControlState, Done
from despina.protocol.generation import (
    EngineInfo,
    EngineStats,
    FinishReason,
    GenerateRequest,
    Logprob,
    Measures,
    Ticket,
)
from despina.protocol.settings import EngineSettings
from despina.system.logs import Logging


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class RankSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What a rank's process is started with."""

    name: str
    checkpoint: str
    settings: EngineSettings
    logging: Logging
    rank: int = 0
    worker_index: int = 0  # In its plan.
    leader: Address | None = None  # Where rank 0 listens.


class Attach(msgspec.Struct, tag=True):
    """The first words of a client that comes by the network."""


class Submit(msgspec.Struct, tag=True, array_like=True):
    """Sample i of the request becomes sequence `first_id + i`. The client chooses the ids."""

    first_id: int
    request: GenerateRequest


class Keep(msgspec.Struct, tag=True, array_like=True):
    """The client's later requests give only the attachment's digest."""

    attachment: Attachment
    instead_of: list[bytes]


class Cancel(msgspec.Struct, tag=True, array_like=True):
    ids: list[int]


class Revoke(msgspec.Struct, tag=True, array_like=True):
    """End the lease of a context-only request, unless it has been claimed."""

    first_id: int


class Control(msgspec.Struct, tag=True, array_like=True):
    command: Command


class Progress(msgspec.Struct, tag=True, array_like=True):
    """How far a stage of start-up has come. A `total` of 0 means that its size is unknown."""

    stage: str
    done: int = 0
    total: int = 0


class Ready(msgspec.Struct, tag=True, array_like=True):
    info: EngineInfo


class Following(msgspec.Struct, tag=True, array_like=True):
    """A rank other than the first has started."""


class Failed(msgspec.Struct, tag=True, array_like=True):
    """The engine could not start, and exits."""

    message: str


class StepOutput(msgspec.Struct, tag=True, array_like=True):
    """Sequence `ids[i]` gained `token_ids[i]`. The dictionaries are keyed by sequence id."""

    stats: EngineStats
    ids: list[int] = []
    token_ids: list[int] = []
    finished: dict[int, FinishReason] = {}
    logprobs: dict[int, list[Logprob]] = {}
    # Sent once for a request, no later than its first token.
    prompt_logprobs: dict[int, list[Logprob]] = {}
    tickets: dict[int, Ticket] = {}
    measures: dict[int, Measures] = {}
    failed: dict[int, str] = {}  # Why each could not follow its grammar.
    cached_tokens: dict[int, int] = {}  # Once for a request that has any, before its first token.
    pooled: dict[int, bytes] = {}


ForIntake = Submit | Keep | Cancel | Revoke
ToEngine = ForIntake | Control
FromEngine = Progress | Ready | Failed | StepOutput | ControlState | Done | Aborted

Message = TypeVar("Message")
LENGTH = struct.Struct("<I")


def _flatten(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, range):
        return value.start, value.stop
    raise TypeError(f"{type(value).__name__} cannot be sent")


def _restore(kind: type, value: Any) -> Any:
    return range(*value) if kind is range else np.ndarray(*value).copy()


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_flatten)


def encode(message: msgspec.Struct) -> bytes:
    """Its arrays must have one dimension."""
    body = _ENCODER.encode(message)
    return LENGTH.pack(len(body)) + body


def decode(body: bytes | bytearray, kind: Any) -> Any:
    return _decoder(kind).decode(body)


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, dec_hook=_restore)


class MessageReader(Generic[Message]):
    """Turns bytes, however they are cut, back into messages."""

    def __init__(self, kind: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = _decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer, messages, at = self._buffer, [], 0
        buffer += data
        while (start := at + LENGTH.size) <= len(buffer):
            end = start + LENGTH.unpack_from(buffer, at)[0]
            if end > len(buffer):
                break
            messages.append(self._decoder.decode(buffer[start:end]))
            at = end
        del buffer[:at]
        return messages
