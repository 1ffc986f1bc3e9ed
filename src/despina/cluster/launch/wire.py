"""The messages between supervisors, and sending them without blocking the event loop."""

import asyncio
import socket
from typing import Any

import msgspec

from despina.errors import StartupError
from despina.protocol import peers
from despina.protocol.messages import LENGTH, Address, RankSpec, decode, encode

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class Offer(msgspec.Struct, tag=True):
    """A task will run this rank of a worker, whenever it is sent `Start`."""

    rank: int


class Start(msgspec.Struct, tag=True):
    """-> any number of `Activity`, and then `Failed` once the rank's process has ended.

    `spec.checkpoint` is as the user named it.
    """

    spec: RankSpec
    leader_port: int


class Activity(msgspec.Struct, tag=True, array_like=True):
    """A rank that is starting has stalled, or goes on again."""

    stalled_s: float  # 0 if it goes on.
    stage: str
    num_reports: int  # Of its progress so far.


class Stop(msgspec.Struct, tag=True):
    pass


class Ask(msgspec.Struct, tag=True):
    """-> `WorkerInfo`, once the worker is ready."""

    wants_tokenizer: bool


class WorkerInfo(msgspec.Struct):
    model_name: str
    engine_port: int
    tokenizer_files: dict[str, bytes]


async def send(connection: socket.socket, message: msgspec.Struct) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, encode(message))


async def receive(connection: socket.socket, kind: Any) -> Any:
    (length,) = LENGTH.unpack(await _read(connection, LENGTH.size))
    return decode(await _read(connection, length), kind)


async def dial(address: Address) -> socket.socket:
    """Raises `OSError`, or `StartupError` if the other end is not of this cluster."""
    try:
        channel = await asyncio.to_thread(peers.dial, address)
    except peers.Refused as error:
        raise StartupError(f"The worker at {address.host} is refused: {error}.") from None
    channel.socket.setblocking(False)
    return channel.socket


async def pause(attempt: int) -> None:
    """Wait before retrying a process that may not have started yet."""
    await asyncio.sleep(min(_FIRST_PAUSE_S * 2 ** min(attempt, 10), _LONGEST_PAUSE_S))


async def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise ConnectionResetError("the peer has gone")
        data += more
    return data
