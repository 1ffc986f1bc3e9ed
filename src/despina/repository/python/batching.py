"""What a Python model's schedulers share, and dynamic batching with priorities."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable
from itertools import chain, islice

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelQueuePolicy

from despina.errors import DespinaError, Overloaded, Unavailable
from despina.repository.model import InferRequest, InferResponse
from despina.repository.python.instance import Instance
from despina.repository.python.jobs import Job

MAX_QUEUE_SIZE = 16384  # Unless the config has one.

_LOOK_AHEAD = 256  # Requests that are searched for those that fit a batch.
_SENT_AHEAD = 64  # Requests sent ahead to a lone instance, so that it never waits.


class Scheduler(ABC):
    """Holds a model's requests, and decides which instance runs them, and when."""

    keeps_order: bool  # The order in which requests are added affects their responses.

    def __init__(self, config: ModelConfig, instances: Iterable[Instance]) -> None:
        self._name, self._instances = config.name, list(instances)

    @abstractmethod
    def add(self, request: InferRequest) -> Job:
        """Raises `DespinaError` if the request is refused."""

    @abstractmethod
    def withdraw(self, job: Job) -> None:
        """Its caller has left before the last response."""

    @abstractmethod
    def put_back(self, jobs: list[Job]) -> None:
        """An instance has changed its state, and may have returned these unrun."""

    @abstractmethod
    def fail_all(self, error: DespinaError) -> None:
        """Of those that wait."""

    @abstractmethod
    def dispatch(self) -> float:
        """Start the batches that are due. Gives the seconds after which to call it again."""

    def _check_room(self, num_waiting: int, policy: ModelQueuePolicy) -> None:
        if num_waiting >= (most := policy.max_queue_size or MAX_QUEUE_SIZE):
            raise Overloaded(
                f"Exceeds maximum queue size: {most} requests wait for model "
                f"'{self._name}' already. Try again later."
            )

    def _set_expiry(self, job: Job, policy: ModelQueuePolicy) -> None:
        if timeout_us := _timeout_us(job.request, policy):
            job.expiry = asyncio.get_running_loop().call_later(timeout_us / 1e6, self._expire, job)

    def _expire(self, job: Job) -> None:
        job.fail(Unavailable(f"Request timeout expired in the queue of model '{self._name}'."))
        self.withdraw(job)


class BatchRule:
    """Which requests may share a batch, and how long it waits for more."""

    def __init__(
        self, config: ModelConfig, max_rows: int, preferred: Collection[int], delay_us: int
    ) -> None:
        self.max_rows, self._preferred, self._delay_s = max_rows, preferred, delay_us / 1e6
        self._ragged = {each.name for each in config.input if each.allow_ragged_batch}

    def choose(self, first: Job, others: Iterable[Job]) -> list[Job] | float:
        """A batch that begins with `first`, or else the seconds after which to ask again."""
        if self.max_rows <= 1:
            return [first]
        batch, full = self._fitting(first, others)
        wait_s = min(job.arrived_s for job in batch) + self._delay_s - time.monotonic()
        return batch if full or wait_s <= 0 else wait_s

    def _fitting(self, first: Job, others: Iterable[Job]) -> tuple[list[Job], bool]:
        """The jobs that can be batched with the first, and whether the batch can grow no more."""
        shapes, rows, preferred = self._shapes(first), 0, 0
        batch: list[Job] = []
        full = False
        for job in chain([first], others):
            if job is first or self._shapes(job) == shapes:
                if full := rows + job.request.rows > self.max_rows:
                    break
                batch.append(job)
                rows += job.request.rows
                preferred = len(batch) if rows in self._preferred else preferred
        if preferred:
            return batch[:preferred], True
        return batch, full or rows == self.max_rows

    def _shapes(self, job: Job) -> dict[str, tuple[int, ...] | None]:
        inputs = job.inputs.items()
        return {name: None if name in self._ragged else each.shape[1:] for name, each in inputs}


class DynamicBatcher(Scheduler):
    """Without `dynamic_batching` in the config, each batch is one request."""

    def __init__(self, config: ModelConfig, instances: Iterable[Instance]) -> None:
        super().__init__(config, instances)
        self._batching = batching = config.dynamic_batching
        self._rule = BatchRule(
            config,
            config.max_batch_size if config.HasField("dynamic_batching") else 0,
            set(batching.preferred_batch_size),
            batching.max_queue_delay_microseconds,
        )
        self.keeps_order = batching.preserve_ordering
        self._queues: dict[int, deque[Job]] = {}  # By priority level. None is empty.
        self._unreleased: deque[Job] = deque()  # With `preserve_ordering`, in order of arrival.
        limited = batching.priority_levels or batching.default_queue_policy.max_queue_size
        # Then it makes no difference where a request waits, here or at the instance.
        may_send_ahead = len(self._instances) == 1 and not (limited or self._rule.max_rows > 1)
        self._most_batches = _SENT_AHEAD if may_send_ahead else 1

    def add(self, request: InferRequest) -> Job:
        level, policies = self._level(request), self._batching.priority_queue_policy
        policy = policies.get(level, self._batching.default_queue_policy)
        self._check_room(len(self._queues.get(level, ())), policy)
        if len(self._queues) > 1:
            most = max(policy.max_queue_size, MAX_QUEUE_SIZE)
            total = sum(map(len, self._queues.values()))
            self._check_room(total, ModelQueuePolicy(max_queue_size=most))
        job = _OrderedJob(request, self._release) if self.keeps_order else Job(request)
        self._queues.setdefault(level, deque()).append(job)
        self._set_expiry(job, policy)
        if self.keeps_order:
            self._unreleased.append(job)
            self._release()
        return job

    def withdraw(self, job: Job) -> None:
        if not job.cancel:  # Or else an instance has it.
            self._remove(job)
        self._release()

    def put_back(self, jobs: list[Job]) -> None:
        for job in reversed(jobs):
            if not job.abandoned:
                self._queues.setdefault(self._level(job.request), deque()).appendleft(job)

    def fail_all(self, error: DespinaError) -> None:
        for job in list(chain(*self._queues.values())):
            self._remove(job)
            job.fail(error)

    def dispatch(self) -> float:
        while self._queues:
            for instance in self._instances:
                if instance.ready and len(instance.batches) < self._most_batches:
                    break
            else:
                break
            waiting = chain(*map(self._queues.__getitem__, sorted(self._queues)))
            first = next(waiting)
            if first.expiry and instance.batches:
                break  # It could not expire at the instance.
            batch = self._rule.choose(first, islice(waiting, _LOOK_AHEAD))
            if isinstance(batch, float):
                return batch
            for job in batch:
                self._remove(job)
            instance.run(batch)
            # Round robin, since a decoupled instance looks free while its threads still work.
            self._instances.remove(instance)
            self._instances.append(instance)
        return math.inf

    def _level(self, request: InferRequest) -> int:
        """1 is the highest. A priority that is out of range means the default."""
        asked = request.parameters.get("priority")
        if type(asked) is int and 1 <= asked <= self._batching.priority_levels:
            return asked
        return int(self._batching.default_priority_level or self._batching.priority_levels)

    def _remove(self, job: Job) -> None:
        if job.expiry:
            job.expiry.cancel()
        if job in (queue := self._queues.get(level := self._level(job.request), deque())):
            queue.remove(job)
            if not queue:
                del self._queues[level]

    def _release(self) -> None:
        """Let through the responses of every request before which all have ended."""
        while self._unreleased:
            (first := self._unreleased[0]).release()
            if not (first.answered or first.abandoned):
                return
            self._unreleased.popleft()


class _OrderedJob(Job):
    def __init__(self, request: InferRequest, on_answered: Callable[[], None]) -> None:
        super().__init__(request)
        self.held, self._on_answered = True, on_answered

    def deliver(self, response: InferResponse) -> None:
        super().deliver(response)
        if response.final:
            self._on_answered()


def _timeout_us(request: InferRequest, policy: ModelQueuePolicy) -> int:
    asked, default = request.parameters.get("timeout"), int(policy.default_timeout_microseconds)
    if not (asked or default) or policy.timeout_action == ModelQueuePolicy.DELAY:
        return 0
    if type(asked) is not int or asked <= 0:
        return default
    if not default:
        return asked
    return min(asked, default) if policy.allow_timeout_override else default
