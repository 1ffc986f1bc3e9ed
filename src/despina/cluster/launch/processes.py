"""An engine's ranks, as child processes. If one ends, so do they all."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec

from despina.cluster.launch import wire
from despina.cluster.launch.stalls import RankWatch, Report, StartWatchdog
from despina.cluster.routing.client import EngineClient
from despina.errors import StartupError
from despina.protocol import peers
from despina.protocol.messages import Address, Failed, Following, Progress, RankSpec
from despina.system.stacks import ask_for_stacks

_STACKS_S = 0.3

# Given the port of rank 0, runs another rank until it fails, and says why. Cancelling kills it.
Follower = Callable[[int, Report], Coroutine[Any, Any, str]]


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

        def show(progress: Progress) -> None:
            watch.note(progress)
            on_progress(progress)

        def give_up(cause: str) -> None:
            if not client.ready:
                client.give_up(f"{leader.name} hangs while it starts. {cause}")

        watchdog_s = leader.settings.watchdog_seconds
        client = EngineClient(Address(advertised, port), watchdog_s, show)
        watchdog = StartWatchdog(1 + len(followers), give_up)
        watch = RankWatch(process.pid, watchdog_s, partial(watchdog.hear, 0))

        def lose(follower: asyncio.Task[str]) -> None:
            if not follower.cancelled():
                client.close(str(follower.exception() or follower.result()))

        tasks = [
            asyncio.create_task(follow(port, partial(watchdog.hear, rank)))
            for rank, follow in enumerate(followers, 1)
        ]
        for task in tasks:
            task.add_done_callback(lose)
        watching = asyncio.create_task(watch.run())
        try:
            # Keep a copy open, or a hung engine that woke would exit without logging its stacks.
            await client.connect(connection.dup())
            watching.cancel()
            yield client
        finally:
            watching.cancel()
            client.close()
            if client.hung:
                ask_for_stacks(process.pid)
                await asyncio.sleep(_STACKS_S)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def run_follower(spec: RankSpec, host: str, report: Report) -> str:
    async with _spawned(spec, host) as (connection, _, process):
        watch = RankWatch(process.pid, spec.settings.watchdog_seconds, report)
        watching = asyncio.create_task(watch.run())
        try:
            while True:
                match await wire.receive(connection, Progress | Following | Failed):
                    case Progress() as progress:
                        watch.note(progress)
                    case Following():
                        watch.has_started = True
                    case Failed(message):
                        return message
        except OSError:
            return f"The process of rank {spec.rank} ended. It may have run out of memory."
        finally:
            watching.cancel()
            if watch.stalled and not watch.has_started:
                ask_for_stacks(process.pid)
                await asyncio.sleep(_STACKS_S)


def _environment(spec: RankSpec) -> dict[str, str]:
    variables = os.environ | {peers.SECRET_VARIABLE: peers.cluster_secret()}
    if spec.settings.enable_sleep_mode:
        # Trainers ask for expandable segments, which PyTorch's memory pools do not allow.
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            variables.pop(name, None)
        variables["NCCL_GRAPH_REGISTER"] = "0"  # Or NCCL would hold on to the graphs' memory.
    return variables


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
            env=_environment(spec),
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
