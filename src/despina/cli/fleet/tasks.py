"""What a process does, when it is one of several that a launcher has started."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from despina.api.ports import Endpoints
from despina.cli.lifecycle import ServerSettings
from despina.cli.servables import Workers
from despina.cluster.config.plan import Plan
from despina.cluster.deployment import Part
from despina.cluster.launch.follower import follow
from despina.cluster.launch.tasks import LAUNCHERS_PREFIXES, TASK_VARIABLE, Task, current_task
from despina.errors import StartupError
from despina.protocol.messages import Address

_STOPS = {signal.SIGINT, signal.SIGTERM}


def server_for(
    plan: Plan, endpoints: Endpoints | None, names: Sequence[str] = ()
) -> ServerSettings:
    """The first task serves the plan at `endpoints`. A task that leads no worker never returns."""
    if task := current_task():
        task.check_fits(plan)
        index, rank = plan.locate_rank(task.rank)
        if rank:
            _follow(task, task.rendezvous(index, task.rank - rank, plan.workers[index].url), rank)
    host = endpoints.http.host if endpoints and endpoints.http else Part.host
    routes = endpoints is not None and not (task and task.rank)
    part = Part(task=task, routes=routes, has_rendezvous=True, host=host)
    return ServerSettings(
        servable=Workers(plan, part, names),
        endpoints=endpoints if endpoints and routes else Endpoints(),
    )


def run_on_first_task(command: list[str]) -> NoReturn:
    """The other tasks become the ranks of the engine that the command starts."""
    if not command:
        raise StartupError("Give the command to run, such as: trtllm-serve MODEL --tp_size 2")
    environment = dict(os.environ)
    if task := current_task():
        if task.rank:
            _follow(task, task.rendezvous(0, 0, None), task.rank)
        environment = {k: v for k, v in environment.items() if not k.startswith(LAUNCHERS_PREFIXES)}
        environment[TASK_VARIABLE] = msgspec.json.encode(task).decode()
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise StartupError(f"{command[0]} cannot be run: {error.strerror}.") from None


def sleep_unless_first() -> None:
    """A repository is served by the first task alone, which starts all ranks itself."""
    if (task := current_task()) and task.rank:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        signal.sigwait(_STOPS)
        raise SystemExit


def _follow(task: Task, rendezvous: Address, rank: int) -> NoReturn:
    async def until_stopped() -> None:
        work = asyncio.create_task(follow(task, rendezvous, rank))
        for number in _STOPS:
            asyncio.get_running_loop().add_signal_handler(number, work.cancel)
        with suppress(asyncio.CancelledError):
            await work

    asyncio.run(until_stopped())
    raise SystemExit
