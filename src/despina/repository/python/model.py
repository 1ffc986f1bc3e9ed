"""A Python model: a queue, and instances that take batches from it."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

from despina.errors import DespinaError, Unavailable
from despina.python_backend.transfer import in_file, is_slow_to_send
from despina.repository.config import parameters_of, plain
from despina.repository.files.sources import Source, python_file
from despina.repository.files.validation import execute_timeout_s
from despina.repository.model import LONE_FINAL, InferRequest, InferResponse, Model, Responses
from despina.repository.python.batching import BatchQueue, Job
from despina.repository.python.forks import ForkServer
from despina.repository.python.instance import Host, Instance
from despina.repository.python.placement import placements
from despina.repository.registry import Repository

Result = TypeVar("Result")

_SENT_AHEAD = 64  # Requests sent ahead to a lone instance, so that it never waits.


class PythonModel(Model):
    def __init__(self, source: Source, version: int, forks: ForkServer, repository: Repository):
        self._source, self._version, self.config = source, version, source.config
        self._queue = BatchQueue(self.config)
        self._timer: asyncio.TimerHandle | None = None
        self._unloaded: Unavailable | None = None
        file = python_file(source, version).absolute()
        host = Host(file, forks, repository, execute_timeout_s(self.config), self._on_change)
        self._places = placements(self.config)
        self._instances = [Instance(place.name, host) for place in self._places]
        forced = parameters_of(self.config).get("FORCE_CPU_ONLY_INPUT_TENSORS", "yes")
        self.takes_device_tensors = forced.lower() == "no"

    @asynccontextmanager
    async def running(self, *, auto_complete: bool) -> AsyncIterator["PythonModel"]:
        try:
            first, *_ = await _all(instance.start() for instance in self._instances)
            if auto_complete:
                completed = await first.ask("complete", json.dumps(plain(self.config)))
                self.config = self._source.completed(completed)
                self._queue = BatchQueue(self.config)
            args = {
                "model_config": json.dumps(plain(self.config)),
                "model_name": self.config.name,
                "model_version": str(self._version),
                "model_repository": str(self._source.folder.absolute()),
            }
            await _all(
                instance.initialize(args | place.args)
                for instance, place in zip(self._instances, self._places, strict=True)
            )
            yield self
        finally:
            self._unloaded = Unavailable(f"Model '{self.config.name}' was unloaded.")
            self._queue.fail_all(self._unloaded)
            await asyncio.gather(*(instance.close() for instance in self._instances))

    @property
    def ready(self) -> bool:
        return all(instance.ready for instance in self._instances)

    @property
    def restarts(self) -> int:
        return sum(instance.restarts for instance in self._instances)

    async def infer(self, request: InferRequest) -> Responses:
        job = await self._enqueue(request)
        try:
            while not (response := await job.next_response()).final:
                yield response
            yield response
        finally:
            self._abandon(job)

    async def infer_once(self, request: InferRequest) -> InferResponse:
        if self.needs_stream:
            return await super().infer_once(request)
        job = await self._enqueue(request)
        try:
            response = await job.next_response()
        except BaseException:
            self._abandon(job)
            raise
        if response is LONE_FINAL:
            raise DespinaError(f"Model '{self.config.name}' dropped the request unanswered.")
        if response.error:
            raise response.error
        return response

    async def _enqueue(self, request: InferRequest) -> Job:
        for name, tensor in request.inputs.items():
            if is_slow_to_send(tensor):
                request.inputs = request.inputs | {name: await asyncio.to_thread(in_file, tensor)}
                if self._unloaded:
                    raise self._unloaded
        self._queue.add(job := Job(request))
        self._dispatch()
        return job

    def _abandon(self, job: Job) -> None:
        job.abandon()
        if not (job.cancel or job.request.started_ns):
            self._queue.remove(job)
            self._dispatch()

    def _on_change(self, handed_back: list[Job]) -> None:
        self._queue.put_back(handed_back)
        self._dispatch()

    def _dispatch(self) -> None:
        most = _SENT_AHEAD if len(self._instances) == 1 and self._queue.plain else 1
        while self._queue:
            for instance in self._instances:
                if instance.ready and len(instance.batches) < most:
                    break
            else:
                if all(instance.failure for instance in self._instances):
                    cause = f"could not be restarted: {instance.failure}"
                    self._queue.fail_all(Unavailable(f"Model '{self.config.name}' {cause}"))
                return
            batch = self._queue.take(instance_is_free=not instance.batches)
            if isinstance(batch, float):
                self._dispatch_after(batch)
                return
            instance.run(batch)
            # Round robin, since a decoupled instance looks free while its threads still work.
            self._instances.remove(instance)
            self._instances.append(instance)

    def _dispatch_after(self, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        if delay_s < math.inf:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._dispatch)


async def _all(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Raises the first error, but only when all have ended."""
    results = await asyncio.gather(*work, return_exceptions=True)
    if errors := [each for each in results if isinstance(each, BaseException)]:
        raise errors[0]
    return results  # type: ignore[return-value]
