"""Claiming the server's ports before a model loads, so that a busy one is reported at once."""

import errno
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from despina.errors import StartupError

BACKLOG = 8192  # Load tests connect all at once. Linux caps this at net.core.somaxconn.


class Port:
    """A bound socket that refuses connections until `listen`: scripts wait for it to open."""

    def __init__(self, host: str, number: int, flag: str) -> None:
        self._flag = flag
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
            raise _bad_host(host) from None
        self.host: str = str(address[0])
        self.number = number
        try:
            self._bind(address)
        except OSError as error:
            self.close()
            raise self.failure(error) from None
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
            raise self.failure(error) from None
        return self._socket

    def close(self) -> None:
        self._socket.close()

    def failure(self, error: OSError | None = None) -> StartupError:
        if error is not None and error.errno == errno.EADDRNOTAVAIL:
            return _bad_host(self.host)
        if error is None or error.errno == errno.EADDRINUSE:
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


@dataclass(frozen=True)
class Ports:
    http: Port
    grpc: Port
    metrics: Port


@contextmanager
def claim_ports(host: str, *, http: int, grpc: int, metrics: int) -> Iterator[Ports]:
    """Hold the three ports, or raise a `StartupError` that names the flag. 0 picks a free one."""
    numbers = {"--port": http, "--grpc-port": grpc, "--metrics-port": metrics}
    for number in numbers.values():
        flags = [flag for flag, other in numbers.items() if other == number]
        if number and len(flags) > 1:
            raise StartupError(f"{' and '.join(flags)} share port {number}. Give each its own.")
    with ExitStack() as stack:
        ports = []
        for flag, number in numbers.items():
            ports.append(Port(host, number, flag))
            stack.callback(ports[-1].close)
        yield Ports(*ports)


def _bad_host(host: str) -> StartupError:
    return StartupError(
        f"--host {host!r} is not an address of this machine. Use 127.0.0.1 for local clients, or "
        "0.0.0.0 for all."
    )
