"""Accepting connections, and ending them in good order, for HTTP and gRPC alike."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Protocol

from despina.api.ports import BACKLOG

SHUTDOWN_GRACE_S = 0.25  # Enough to send what is already answered. The rest is cancelled.


class Closable(Protocol):
    def close(self) -> None: ...


@asynccontextmanager
async def accepting(
    listener: socket.socket,
    connect: Callable[[], asyncio.Protocol],
    connections: Collection[Closable],
    running: Callable[[], Collection[asyncio.Task[None]]],
) -> AsyncIterator[None]:
    """`connections` is kept up to date by them. Closing one cancels its requests' tasks."""
    server = await asyncio.get_running_loop().create_server(connect, sock=listener, backlog=BACKLOG)
    try:
        yield
    finally:
        server.close()
        if tasks := running():
            await asyncio.wait(tasks, timeout=SHUTDOWN_GRACE_S)
        for connection in list(connections):
            connection.close()
        await asyncio.gather(*running(), return_exceptions=True)
