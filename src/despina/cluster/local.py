"""An engine in a child process on this machine."""

import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from despina.cluster.client import EngineClient
from despina.messages import Progress
from despina.settings import EngineSettings


@asynccontextmanager
async def local_engine(
    checkpoint: Path,
    settings: EngineSettings,
    on_progress: Callable[[Progress], None] = lambda _: None,
) -> AsyncIterator[EngineClient]:
    """Start an engine, wait until it is ready, and end its process on the way out."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = spawn_engine(checkpoint, settings, [theirs])
    try:
        client = await EngineClient.connect(ours, on_progress)
        try:
            yield client
        finally:
            client.close()
    finally:
        process.kill()  # An engine holds nothing that needs saving.
        process.communicate()


def spawn_engine(
    checkpoint: Path, settings: EngineSettings, clients: list[socket.socket]
) -> subprocess.Popen[bytes]:
    """Start an engine that serves each of `clients`, the far ends of connected sockets.

    It exits when its standard input closes, so it cannot outlive this process, even on SIGKILL.
    It has its own process group, so that a terminal's Ctrl-C reaches only this process.
    """
    descriptors = [client.fileno() for client in clients]
    arguments = [str(checkpoint), msgspec.json.encode(settings).decode(), *map(str, descriptors)]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "despina.engine", *arguments],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        process_group=0,
    )
