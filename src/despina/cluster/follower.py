"""A task that runs one of a worker's other ranks, for the task that leads the worker."""

import asyncio
import socket
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from despina.cluster import wire
from despina.cluster.gate import JOIN_TIMEOUT_S
from despina.cluster.launch import Task
from despina.cluster.placement import seated_as_task
from despina.cluster.processes import run_follower
from despina.errors import StartupError
from despina.messages import Address, Failed
from despina.models.checkpoint import locate
from despina.models.config import read_config
from despina.settings import EngineSettings


async def follow(task: Task, gate: Address, rank: int) -> None:
    """Until the leader has gone. Raises `StartupError` if it never comes."""
    with await _offer(gate, rank) as leader, suppress(OSError):
        running: asyncio.Task[None] | None = None
        stop = asyncio.Event()
        seats: list[EngineSettings] = []  # The first is kept: the free memory changes later.
        try:
            while True:
                order = await wire.receive(leader, wire.Start | wire.Stop)
                if isinstance(order, wire.Stop):
                    stop.set()
                else:
                    stop = asyncio.Event()
                    work = asyncio.create_task(_run(order, task, gate, seats))
                    running = asyncio.create_task(_report(work, stop, leader))
        finally:
            stop.set()
            if running:
                await running


async def _offer(gate: Address, rank: int) -> socket.socket:
    deadline = asyncio.get_running_loop().time() + JOIN_TIMEOUT_S
    for attempt in count():
        try:
            leader = await wire.dial(gate)
            await wire.send(leader, wire.Offer(rank))
            break
        except OSError as error:
            if asyncio.get_running_loop().time() > deadline:
                raise StartupError(
                    f"The task that leads this worker cannot be reached at {gate}: {error}. See "
                    "its log, and check the firewall."
                ) from None
        await wire.pause(attempt)
    return leader


async def _run(order: wire.Start, task: Task, gate: Address, seats: list[EngineSettings]) -> str:
    spec = order.spec
    try:
        folder = await asyncio.to_thread(
            locate,
            spec.checkpoint,
            with_weights=spec.settings.load_format != "dummy",
            on_progress=lambda _: None,
        )
        seats[:] = seats or [seated_as_task(spec.settings, read_config(folder), task)]
        leader = Address(gate.host, order.leader_port)
        spec = replace(spec, checkpoint=str(folder), settings=seats[0], leader=leader)
        return await run_follower(spec, task.bind_host)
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
