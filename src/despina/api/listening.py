"""Accepting connections, watching them and ending them in good order, for HTTP and gRPC alike."""

import asyncio
import gc
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any

from despina.api.ports import BACKLOG
from despina.errors import Overloaded

SHUTDOWN_GRACE_S = 0.25  # Enough to send what is already answered. The rest is cancelled.
MAX_HELD_BYTES = 2**32  # Of all requests that are still arriving, or wait to be read.

_SMALL_BYTES = 2**20  # A request of up to this size is never refused for want of room.
_PROGRESS_BYTES = 2**12
# A cancelled request stays in memory until a collection, which counts objects and not their size.
_COLLECTED_BYTES = 2**26


class Allowance:
    """The memory of one request, as a share of what all may hold."""

    __slots__ = ("size",)
    _held = _uncollected = 0

    def __init__(self) -> None:
        self.size = 0

    def resize(self, size: int) -> None:
        """Raises `Overloaded`, and then holds nothing."""
        Allowance._held -= self.size
        Allowance._uncollected += max(self.size - size, 0)
        if Allowance._uncollected > _COLLECTED_BYTES:
            Allowance._uncollected = 0
            gc.collect()
        grows, self.size = size > max(self.size, _SMALL_BYTES), 0
        if grows and Allowance._held + size > MAX_HELD_BYTES:
            raise Overloaded("Too many large requests are arriving at once. Try again later.")
        Allowance._held += size
        self.size = size


class Link(asyncio.Protocol, ABC):
    """A connection. It is cut if it waits for its client for a whole period, to no avail."""

    def __init__(self, siblings: set[Any], timeout_s: float) -> None:
        self._siblings, self._timeout_s = siblings, timeout_s
        self.received = self.completed = 0  # Bytes of bodies; and steps, such as a whole head.

    @property
    @abstractmethod
    def awaits_client(self) -> bool:
        """Whether it has half a request, or data that the client does not take."""

    def close(self) -> None:
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport: asyncio.Transport = transport  # type: ignore[assignment]
        self._siblings.add(self)
        self._watch(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._siblings.discard(self)
        self._timer.cancel()

    def _watch(self, before: object) -> None:
        now = None
        if self.awaits_client or self.transport.is_closing():
            unsent = self.transport.get_write_buffer_size()
            now = self.received // _PROGRESS_BYTES, self.completed, unsent
        if now is not None and now == before:
            self.transport.abort()
        self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._watch, now)


@asynccontextmanager
async def accepting(
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    connect: Callable[[], Link],
    connections: Collection[Link],
    running: Callable[[], Collection[asyncio.Task[None]]],
) -> AsyncIterator[None]:
    """`connections` is kept up to date by them. Closing one cancels its requests' tasks."""
    loop = asyncio.get_running_loop()
    server = await loop.create_server(connect, sock=listener, backlog=BACKLOG, ssl=tls)
    try:
        yield
    finally:
        server.close()
        if tasks := running():
            await asyncio.wait(tasks, timeout=SHUTDOWN_GRACE_S)
        for connection in list(connections):
            connection.close()
        await asyncio.gather(*running(), return_exceptions=True)
