"""A supervised engine, local or remote, which is restarted when it fails."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from msgspec.structs import replace

from despina.cluster.config.plan import WorkerPlan
from despina.cluster.routing.client import EngineClient
from despina.cluster.routing.spans import TracedGeneration
from despina.cluster.routing.watchdog import Backoff
from despina.protocol.control import Restore
from despina.protocol.generation import EngineStats, GenerateRequest, Generation, WorkerState
from despina.protocol.latency import Latencies
from despina.system import tracing

logger = logging.getLogger(__name__)

Connect = Callable[[], AbstractAsyncContextManager[EngineClient]]  # Raises `StartupError`.


class Worker:
    client: EngineClient  # The latest, ready or not.

    def __init__(
        self, plan: WorkerPlan, connect: Connect, latencies: Latencies, *, is_remote: bool = False
    ) -> None:
        self.plan, self.name, self.restarts = plan, plan.name, 0
        self._connect, self._latencies = connect, latencies
        self._is_remote = is_remote
        self._up = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None

    @property
    def ready(self) -> bool:
        """Asking also wakes the watchdog, so that an idle engine cannot hang unnoticed."""
        if ready := self._up.is_set() and self.client.ready:
            self.client.watchdog.wake()
        return ready

    @property
    def state(self) -> WorkerState:
        stats = self.client.stats if self.ready else EngineStats()
        place = self.plan.settings.num_ranks, "generation" in self.plan.roles
        return WorkerState(self.name, *place, self.ready, self.restarts, stats)

    def generate(self, request: GenerateRequest, since: float | None = None) -> Generation:
        """See `EngineClient.generate`."""
        attributes = {"despina.worker": self.name}
        parent = tracing.current_span.get()
        if not (span := tracing.child_span("llm_request", parent, attributes=attributes)):
            return self.client.generate(request, since)
        measured = replace(request, sampling=replace(request.sampling, measure=True))
        return TracedGeneration(self.client.generate(measured, since), request, span)

    async def wait_until_ready(self) -> None:
        if not self.ready:
            await self._up.wait()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Only a failure of the first start is raised."""
        keeper = self._keeper = asyncio.create_task(self._supervise())
        up = asyncio.create_task(self._up.wait())
        try:
            await asyncio.wait([keeper, up], return_when=asyncio.FIRST_COMPLETED)
            if keeper.done():
                keeper.result()
            yield
        finally:
            up.cancel()
            self.close()
            await asyncio.gather(keeper, return_exceptions=True)

    def close(self) -> None:
        """Stop for good. A second cancellation would interrupt the shutdown of its processes."""
        if self._keeper:
            self._keeper.cancel()
        self._keeper = None
        if self._up.is_set():
            self.client.close()

    async def _supervise(self) -> None:
        backoff = Backoff()
        while True:
            try:
                await self._run_once()
            except Exception as error:  # Descriptors, threads or memory may have run out, for now.
                if not self.restarts:
                    raise
                logger.error("%s did not start again: %s", self.name, str(error) or repr(error))
            await backoff.pause()

    async def _run_once(self) -> None:
        async with self._connect() as client:
            # Whoever restarts an engine also brings it back to where a trainer had left it.
            if self.restarts and not self._is_remote and self.client.control != client.control:
                await client.command(Restore(self.client.control))
            self.client, client.latencies = client, self._latencies
            self._up.set()
            if self.restarts:
                logger.info("%s is ready again.", self.name)
            try:
                await client.wait_closed()
            finally:
                self._up.clear()
            self.restarts += 1
            cause = client.cause or "A process ended, or the connection was lost."
            logger.error("%s is down, and will be restarted. %s", self.name, cause)
