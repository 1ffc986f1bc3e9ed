"""A Python model: a scheduler, and the instances that it gives batches to."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

from despina.errors import DespinaError, Unavailable
from despina.python_backend.transfer import in_file, is_slow_to_send
from despina.repository.config import parameters_of, plain
from despina.repository.files.backends import RUNTIMES
from despina.repository.files.runtime_validation import execute_timeout_s
from despina.repository.files.sources import Source, model_file
from despina.repository.model import LONE_FINAL, InferRequest, InferResponse, Model, Responses
from despina.repository.python.batching import DynamicBatcher, Scheduler
from despina.repository.python.forks import ForkServer
from despina.repository.python.instance import Code, Host, Instance
from despina.repository.python.jobs import Job
from despina.repository.python.placement import placements
from despina.repository.python.sequences import SequenceBatcher
from despina.repository.python.stateful import SequenceTensors
from despina.repository.python.warmup import warmup_samples
from despina.repository.registry import Repository

Result = TypeVar("Result")


class PythonModel(Model):
    def __init__(self, source: Source, version: int, forks: ForkServer, repository: Repository):
        self._source, self._version, self.config = source, version, source.config
        self._timer: asyncio.TimerHandle | None = None
        self._unloaded: Unavailable | None = None
        file, module = model_file(source, version).absolute(), RUNTIMES[source.kind].module
        code = Code(str(source.folder.absolute() / str(version) if module else file), module)
        host = Host(code, forks, repository, execute_timeout_s(self.config), self._on_change)
        self._places = placements(self.config)
        self._instances = [Instance(place.name, host) for place in self._places]
        self._scheduler = self._make_scheduler()
        forced = parameters_of(self.config).get("FORCE_CPU_ONLY_INPUT_TENSORS", "yes")
        self.takes_device_tensors = forced.lower() == "no" and not module

    @asynccontextmanager
    async def running(self, *, auto_complete: bool) -> AsyncIterator["PythonModel"]:
        try:
            first, *_ = await _all(instance.start() for instance in self._instances)
            if auto_complete:
                completed = await first.ask("complete", json.dumps(plain(self.config)))
                self.config = self._source.completed(completed)
                self._scheduler = self._make_scheduler()
            args = {
                "model_config": json.dumps(plain(self.config)),
                "model_name": self.config.name,
                "model_version": str(self._version),
                "model_repository": str(self._source.folder.absolute()),
            }
            warmup = await asyncio.to_thread(warmup_samples, self.config, self._source.folder)
            await _all(
                instance.initialize(args | place.args, warmup)
                for instance, place in zip(self._instances, self._places, strict=True)
            )
            yield self
        finally:
            self._unloaded = Unavailable(f"Model '{self.config.name}' was unloaded.")
            self._scheduler.fail_all(self._unloaded)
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

    def _make_scheduler(self) -> Scheduler:
        if not self.config.HasField("sequence_batching"):
            return DynamicBatcher(self.config, self._instances)
        tensors = SequenceTensors(self.config, self._source.folder)
        return SequenceBatcher(self.config, self._instances, tensors, self._dispatch)

    async def _enqueue(self, request: InferRequest) -> Job:
        for name, tensor in request.inputs.items():
            # A later request would overtake this one while it waits for the thread.
            if is_slow_to_send(tensor) and not self._scheduler.keeps_order:
                request.inputs = request.inputs | {name: await asyncio.to_thread(in_file, tensor)}
                if self._unloaded:
                    raise self._unloaded
        job = self._scheduler.add(request)
        self._dispatch()
        return job

    def _abandon(self, job: Job) -> None:
        job.abandon()
        if not job.answered:
            self._scheduler.withdraw(job)
            self._dispatch()

    def _on_change(self, handed_back: list[Job]) -> None:
        self._scheduler.put_back(handed_back)
        self._dispatch()

    def _dispatch(self) -> None:
        if all(instance.failure for instance in self._instances):
            cause = f"could not be restarted: {self._instances[-1].failure}"
            self._scheduler.fail_all(Unavailable(f"Model '{self.config.name}' {cause}"))
        delay_s = self._scheduler.dispatch()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if delay_s < math.inf:
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._dispatch)


async def _all(work: Iterable[Awaitable[Result]]) -> list[Result]:
    """Raises the first error, but only when all have ended."""
    results = await asyncio.gather(*work, return_exceptions=True)
    if errors := [each for each in results if isinstance(each, BaseException)]:
        raise errors[0]
    return results  # type: ignore[return-value]
