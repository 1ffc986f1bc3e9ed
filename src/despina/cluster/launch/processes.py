"""An engine's ranks, as child processes. If one ends, so do they all."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec

from despina.cluster.launch import wire
from despina.cluster.routing.client import EngineClient
from despina.errors import StartupError
from despina.protocol import peers
from despina.protocol.messages import Address, Failed, Progress, RankSpec
from despina.system.stacks import ask_for_stacks

_STACKS_S = 0.3

# Given the port of rank 0, runs another rank until it fails, and says why. Cancelling kills it.
Follower = Callable[[int], Coroutine[Any, Any, str]]


@asynccontextmanager
async def local_engine(
    leader: RankSpec,
    followers: Sequence[Follower],
    host: str,
    advertised: str,
    on_progress: Callable[[Progress], None],
) -> AsyncIterator[EngineClient]:
    """Raises `StartupError`. It listens on `host`, and its tickets say `advertised`."""
    async with _spawned(leader, host) as (connection, port, process):
        client = EngineClient(
            Address(advertised, port), leader.settings.watchdog_seconds, on_progress
        )

        def lose(follower: asyncio.Task[str]) -> None:
            if not follower.cancelled():
                client.close(str(follower.exception() or follower.result()))

        tasks = [asyncio.create_task(follow(port)) for follow in followers]
        for task in tasks:
            task.add_done_callback(lose)
        try:
            # Keep a copy open, or a hung engine that woke would exit without logging its stacks.
            await client.connect(connection.dup())
            yield client
        finally:
            client.close()
            if client.hung:
                ask_for_stacks(process.pid)
                await asyncio.sleep(_STACKS_S)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def run_follower(spec: RankSpec, host: str) -> str:
    async with _spawned(spec, host) as (connection, _, _):
        try:
            failed: Failed = await wire.receive(connection, Failed)
        except OSError:
            return f"The process of rank {spec.rank} ended. It may have run out of memory."
        return failed.message


@asynccontextmanager
async def _spawned(
    spec: RankSpec, host: str
) -> AsyncIterator[tuple[socket.socket, int, "subprocess.Popen[bytes]"]]:
    """Gives a connection to the process, and the port on which it admits peers.

    It exits when its standard input closes, so it cannot outlive this process, even on SIGKILL.
    It has its own process group, so that a terminal's Ctrl-C reaches only this process.
    """
    try:
        listener = peers.listen(host)
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"{spec.name} cannot listen on {host}: {error}. Check that it names this machine."
        ) from None
    ours, theirs = socket.socketpair()
    with listener, theirs:
        port, descriptors = listener.getsockname()[1], [theirs.fileno(), listener.fileno()]
        arguments = [msgspec.json.encode(spec).decode(), *map(str, descriptors)]
        process = subprocess.Popen(  # noqa: ASYNC220  It returns at once.
            [sys.executable, "-P", "-m", "despina.engine", *arguments],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            process_group=0,
            env=os.environ | {peers.SECRET_VARIABLE: peers.cluster_secret()},
        )
    assert process.stdin
    try:
        ours.setblocking(False)
        yield ours, port, process
    finally:
        process.kill()  # An engine holds nothing that needs saving.
        process.stdin.close()
        ours.close()
        await asyncio.to_thread(process.wait)  # Freeing a GPU's memory takes a while.
