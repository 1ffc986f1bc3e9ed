"""One instance of a Python model: a process that is watched, and started again when it dies."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from despina.cluster.routing.watchdog import Backoff, Watchdog
from despina.errors import DespinaError
from despina.python_backend import wire
from despina.repository.python.calls import Calls
from despina.repository.python.forks import ForkServer
from despina.repository.python.jobs import Job
from despina.repository.python.process import Process
from despina.repository.python.warmup import WarmupSample
from despina.repository.registry import Repository
from despina.system.logs import current_logging
from despina.system.stacks import ask_for_stacks

logger = logging.getLogger(__name__)

_FINALIZE_S = 10.0


class Code(NamedTuple):
    path: str  # The model's own Python file, or else the version's folder.
    built_in: str  # The module that runs it, if it has no code of its own.


@dataclass(frozen=True)
class Host:
    """What the instances of one model share."""

    code: Code
    forks: ForkServer
    repository: Repository
    execute_timeout_s: float
    on_change: Callable[[list[Job]], None]  # Also receives the jobs that an instance returns unrun.


class Instance:
    def __init__(self, name: str, host: Host) -> None:
        self.name, self._host = name, host
        self.ready, self.restarts = False, 0
        self.failure: str | None = None  # Why it could not be restarted.
        self.batches: deque[dict[int, Job]] = deque()  # Sent, by number. The first is running.
        self._process: Process | None = None
        self._restart: asyncio.Task[None] | None = None
        self._backoff = Backoff()

    async def start(self) -> Process:
        """Start the process, and import the model's code."""
        process = self._process = await Process.start(self.name, self._host.forks)
        self._calls = Calls(process, self._host.repository)
        process.watchdog = Watchdog(
            self._host.execute_timeout_s,
            is_busy=lambda: bool(self.batches),
            on_hang=partial(self._on_silence, process),
        )
        process.on_message, process.on_lost = self._on_message, self._on_lost
        await process.ask("import", *self._host.code, self.name, *current_logging())
        return process

    async def initialize(self, args: dict[str, str], warmup: Sequence[WarmupSample]) -> None:
        assert self._process
        self._args, self._warmup = args, warmup
        await self._process.ask("initialize", args)
        for sample in warmup:
            await sample.run(self.name, self.run)
            await self._process.raise_if_ended()
        self.ready, self.failure = True, None

    async def close(self) -> None:
        was_ready, self.ready = self.ready, False
        if self._restart:
            self._restart.cancel()
        if self._process is None:
            return
        try:
            if was_ready:
                # An `execute` that has not returned by now would keep `finalize` from running.
                with suppress(DespinaError, TimeoutError):
                    async with asyncio.timeout(1.0 if self.batches else _FINALIZE_S):
                        await self._process.ask("finalize")
        finally:
            await self._process.end("was stopped, because its model was unloaded")

    def run(self, jobs: list[Job]) -> None:
        process = self._process
        assert process
        batch, requests = {}, []
        for job in jobs:
            number, request = process.listen(job.deliver), job.request
            batch[number] = job
            job.cancel = partial(process.control.send, wire.Cancel(number))
            inputs, outputs = process.work.pack(job.inputs), list(job.outputs)
            requests.append(wire.Request(number, request.id, inputs, outputs, request.parameters))
            request.executed_rows = 0
        process.work.send(wire.Execute(requests), at_once=not self.batches)
        counted = next(job for job in jobs if job.request.rows)  # Padding has no rows.
        counted.request.executed_rows = sum(job.request.rows for job in jobs)
        self.batches.append(batch)
        if len(self.batches) == 1:
            process.watchdog.heard = True  # Its time counts from now.
            self._mark_started()

    def _on_message(self, message: wire.FromModel) -> None:
        if not isinstance(message, wire.Executed):
            self._calls.handle(message)
            return
        self.batches.popleft()
        self._backoff.reset()
        if self.batches:
            self._mark_started()
        self._host.on_change([])

    def _mark_started(self) -> None:
        for job in self.batches[0].values():
            job.request.mark_started()
        assert self._process
        self._process.watchdog.wake()

    def _on_silence(self, process: Process) -> None:
        """A process hangs if it is in `execute`, waits for no call, and says nothing."""
        if self._calls.waiting:
            return process.watchdog.wake()
        ask_for_stacks(process.pid)
        timeout_s = self._host.execute_timeout_s
        cause = (
            f"was killed, having been silent in execute() for {timeout_s:g} s (execute_timeout_s)"
        )
        asyncio.get_running_loop().call_later(0.2, process.end, cause)

    def _on_lost(self) -> None:
        process = self._process
        assert process
        self._calls.cancel_all()
        innocent = []
        for batch in list(self.batches)[1:]:
            for number, job in batch.items():
                del process.listeners[number]
                job.cancel = None
                innocent.append(job)
        self.batches.clear()
        if self.ready:
            self.ready, self.restarts = False, self.restarts + 1
            self._restart = asyncio.create_task(self._start_again(process))
        self._host.on_change(innocent)

    async def _start_again(self, dead: Process) -> None:
        logger.error("%s It is being restarted.", await asyncio.shield(dead.end()))
        while not self.ready:
            await self._backoff.pause()
            try:
                await self.start()
                await self.initialize(self._args, self._warmup)
            except Exception as error:  # Descriptors or memory may have run out, for now.
                self.failure = str(error) if isinstance(error, DespinaError) else repr(error)
                logger.error("'%s' did not start again: %s", self.name, self.failure)
                self._host.on_change([])
                assert self._process
                await asyncio.shield(self._process.end())
        self._host.on_change([])
