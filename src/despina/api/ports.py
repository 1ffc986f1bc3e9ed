"""Claiming the server's ports before a model loads, so that a busy one is reported at once."""

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from despina.errors import StartupError

BACKLOG = 8192  # Load tests connect all at once. Linux caps this at net.core.somaxconn.


@dataclass(frozen=True)
class Endpoint:
    """Where to listen, and the flags that say so."""

    host: str
    port: int
    host_flag: str = "--host"
    port_flag: str = "--port"
    moved_from: int | None = None  # Its default, which something else has taken.


class Endpoints(NamedTuple):
    """None turns a service off."""

    http: Endpoint | None = None
    grpc: Endpoint | None = None
    metrics: Endpoint | None = None


class Port:
    """A bound socket that refuses connections until `listen`: scripts wait for it to open."""

    def __init__(self, endpoint: Endpoint) -> None:
        host, number, flag = endpoint.host, endpoint.port, endpoint.port_flag
        self._endpoint, self._flag = endpoint, flag
        if not 0 <= number <= 65535:
            raise StartupError(f"{flag} must be from 0 (any free port) to 65535, not {number}.")
        try:
            found = socket.getaddrinfo(
                host or None, number, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
            )
            # "localhost" has an address in each family, and more clients try IPv4.
            family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            self._socket = socket.socket(family, socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise _bad_host(endpoint) from None
        self.host: str = str(address[0])
        self.number, self.moved_from = number, endpoint.moved_from
        try:
            self._bind(address)
        except OSError as error:
            self.close()
            raise self._failure(error) from None
        self.number = self._socket.getsockname()[1]

    @property
    def address(self) -> str:
        """HOST:PORT, as it stands in a URL."""
        return f"[{self.host}]:{self.number}" if ":" in self.host else f"{self.host}:{self.number}"

    def listen(self) -> socket.socket:
        # Connections inherit the option, so those that linger closed will not block a restart.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._socket.listen(BACKLOG)
        except OSError as error:
            raise self._failure(error) from None
        return self._socket

    def close(self) -> None:
        self._socket.close()

    def _failure(self, error: OSError) -> StartupError:
        if error.errno == errno.EADDRNOTAVAIL:
            return _bad_host(self._endpoint)
        if error.errno == errno.EADDRINUSE:
            return StartupError(
                f"Port {self.number} on {self.host} is already in use. Stop the program that has "
                f"it, or choose another with {self._flag}."
            )
        return StartupError(
            f"Cannot listen on port {self.number}: {error.strerror}. "
            f"Choose another with {self._flag}."
        )

    def _bind(self, address: tuple[object, ...]) -> None:
        # Until it listens, a socket with SO_REUSEADDR would share its port with a second server
        # that is also loading. So it is set only to get past an earlier server's old connections.
        try:
            self._socket.bind(address)
        except OSError:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind(address)


class Ports(NamedTuple):
    http: Port | None
    grpc: Port | None
    metrics: Port | None


@contextmanager
def claim_ports(endpoints: Endpoints) -> Iterator[Ports]:
    """Hold the ports, or raise a `StartupError` that names the flag. 0 picks a free one."""
    for one, other in combinations(filter(None, endpoints), 2):
        if one.port and (one.host, one.port) == (other.host, other.port):
            raise StartupError(
                f"{one.port_flag} and {other.port_flag} share port {one.port}. Give each its own."
            )
    with ExitStack() as stack:
        yield Ports(*(stack.enter_context(closing(Port(e))) if e else None for e in endpoints))


def _bad_host(endpoint: Endpoint) -> StartupError:
    return StartupError(
        f"{endpoint.host_flag} {endpoint.host!r} is not an address of this machine. Use 127.0.0.1 "
        "for local clients, or 0.0.0.0 for all."
    )
