"""A task that runs one of a worker's other ranks, for the task that leads the worker."""

import asyncio
import socket
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from despina.cluster.launch import wire
from despina.cluster.launch.placement import with_task_placement
from despina.cluster.launch.processes import run_follower
from despina.cluster.launch.rendezvous import JOIN_TIMEOUT_S
from despina.cluster.launch.tasks import Task
from despina.errors import StartupError
from despina.models.config import read_config
from despina.models.weights.checkpoint import locate
from despina.protocol import peers
from despina.protocol.messages import Address, Failed
from despina.protocol.settings import EngineSettings


async def follow(task: Task, rendezvous: Address, rank: int) -> None:
    """Runs until the leader disconnects. Raises `StartupError` if it is never reached."""
    with await _offer(rendezvous, rank) as leader, suppress(OSError):
        running: asyncio.Task[None] | None = None
        stop = asyncio.Event()
        placed: list[EngineSettings] = []  # The first is kept: the free memory changes later.
        try:
            while True:
                order = await wire.receive(leader, wire.Start | wire.Stop)
                if isinstance(order, wire.Stop):
                    stop.set()
                else:
                    stop = asyncio.Event()
                    work = asyncio.create_task(_run(order, task, rendezvous, placed, leader))
                    running = asyncio.create_task(_report(work, stop, leader))
        finally:
            stop.set()
            if running:
                await running


async def _offer(rendezvous: Address, rank: int) -> socket.socket:
    deadline = asyncio.get_running_loop().time() + JOIN_TIMEOUT_S
    for attempt in count():
        try:
            leader = await wire.dial(rendezvous)
            await wire.send(leader, wire.Offer(rank))
            break
        except OSError as error:
            if asyncio.get_running_loop().time() > deadline:
                raise StartupError(
                    f"The task that leads this worker cannot be reached at {rendezvous}: {error}. "
                    "See its log, and check the firewall."
                ) from None
        await wire.pause(attempt)
    return leader


async def _run(
    order: wire.Start,
    task: Task,
    rendezvous: Address,
    placed: list[EngineSettings],
    leading_task: socket.socket,
) -> str:
    def report(activity: wire.Activity) -> None:
        with suppress(OSError):
            peers.Channel(leading_task).send(activity)  # It is too small to block.

    spec = order.spec
    try:
        folder = await asyncio.to_thread(
            locate,
            spec.checkpoint,
            spec.settings,
            with_weights=spec.settings.load_format != "dummy",
            on_progress=lambda _: None,
        )
        config = read_config(folder, spec.settings.hf_overrides)
        placed[:] = placed or [with_task_placement(spec.settings, config, task)]
        leader = Address(rendezvous.host, order.leader_port)
        spec = replace(spec, checkpoint=str(folder), settings=placed[0], leader=leader)
        return await run_follower(spec, task.bind_host, report)
    except StartupError as error:
        return f"Rank {spec.rank}: {error}"


async def _report(work: asyncio.Task[str], stop: asyncio.Event, leader: socket.socket) -> None:
    """Each start is answered once, when its process is gone."""
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([work, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    work.cancel()
    (outcome,) = await asyncio.gather(work, return_exceptions=True)
    with suppress(OSError):
        await wire.send(leader, Failed(str(outcome)))
