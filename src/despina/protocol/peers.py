"""Connections between the processes of a cluster. Both ends first prove that they hold its secret.

Nothing is encrypted. Whatever goes wrong is an `OSError`.
"""

import errno
import hmac
import logging
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from despina.protocol.messages import LENGTH, Address, decode, encode
from despina.version import __version__

logger = logging.getLogger(__name__)

SECRET_VARIABLE = "DESPINA_CLUSTER_SECRET"

_GREETING = f"despina {__version__}".encode().ljust(32)
_NONCE_BYTES = 32
_HANDSHAKE_S = 10.0
# A machine that vanishes is noticed after 25 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3}


class Refused(ConnectionError):
    """The other end is not a member of this cluster."""


@cache
def cluster_secret() -> str:
    """From the environment, or else from the user's file, which is made at first use."""
    if given := os.environ.get(SECRET_VARIABLE, "").strip():
        return given
    fresh = secrets.token_hex(32)
    try:
        path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "despina/secret")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # The user's alone.
                print(fresh, file=draft, flush=True)
                with suppress(FileExistsError):  # Tasks that start together agree on the first.
                    os.link(draft.name, path)
        return path.read_text("utf-8-sig").strip() or fresh
    except (OSError, RuntimeError, UnicodeError):
        return fresh  # It still serves this process and its children.


def sign(*parts: bytes) -> bytes:
    return hmac.digest(os.fsencode(cluster_secret()), msgspec.msgpack.encode(parts), "sha256")


class Channel:
    """A blocking socket. It never reads ahead, so raw bytes may follow a message."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected

    def send(self, message: msgspec.Struct) -> None:
        self.socket.sendall(encode(message))

    def receive(self, kind: Any) -> Any:
        (length,) = LENGTH.unpack(self.read(LENGTH.size))
        try:
            return decode(self.read(length), kind)
        except msgspec.DecodeError as error:
            raise ConnectionError(f"the peer sent nonsense ({error})") from None

    def read(self, size: int) -> bytearray:
        self.read_into(memoryview(data := bytearray(size)))
        return data

    def read_into(self, room: memoryview) -> None:
        while room:
            if not (size := self.socket.recv_into(room)):
                raise ConnectionResetError("the peer has gone")
            room = room[size:]

    def close(self) -> None:
        self.socket.close()


def dial(address: Address) -> Channel:
    channel = Channel(socket.create_connection(address, _HANDSHAKE_S))
    try:
        _shake_hands(channel, b"caller", b"listener")
    except BaseException:
        channel.close()
        raise
    return channel


def listen(host: str, port: int = 0) -> socket.socket:
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return socket.create_server(address, family=family, backlog=1024)


def admit_peers(listener: socket.socket, serve: Callable[[Channel], object]) -> None:
    """Until the listener is shut down, serve each peer in a thread. `serve` owns its channel."""

    def greet(channel: Channel) -> None:
        try:
            _shake_hands(channel, b"listener", b"caller")
        except OSError as error:
            logger.debug("A connection was turned away: %s.", error)
            channel.close()
        else:
            serve(channel)

    def accept() -> None:
        while True:
            try:
                channel = Channel(listener.accept()[0])
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):
                    return
                time.sleep(0.1)  # Perhaps it is out of descriptors for now.
                continue
            try:
                threading.Thread(target=greet, args=[channel], daemon=True).start()
            except RuntimeError:  # It is out of threads for now.
                channel.close()

    threading.Thread(target=accept, name="peers", daemon=True).start()


def _shake_hands(channel: Channel, our_role: bytes, their_role: bytes) -> None:
    connection, ours = channel.socket, secrets.token_bytes(_NONCE_BYTES)
    connection.settimeout(_HANDSHAKE_S)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ({socket.TCP_NODELAY: 1} | _KEEPALIVE).items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    connection.sendall(_GREETING + ours)
    if channel.read(len(_GREETING)) != _GREETING:
        raise Refused(f"it is not despina {__version__}. Run the same version everywhere")
    theirs = bytes(channel.read(_NONCE_BYTES))
    connection.sendall(proof := sign(our_role, ours, theirs))
    if not hmac.compare_digest(channel.read(len(proof)), sign(their_role, theirs, ours)):
        raise Refused(f"it holds another secret. Set {SECRET_VARIABLE} to the same everywhere")
    connection.settimeout(None)
