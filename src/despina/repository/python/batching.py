"""A Python model's request queue, and dynamic batching."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from itertools import islice

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelQueuePolicy

from despina.errors import Cancelled, DespinaError, Overloaded, Unavailable
from despina.repository.model import InferRequest, InferResponse

MAX_QUEUE_SIZE = 16384  # Unless the config has one.
MAX_UNREAD_BYTES = 2**28  # Of one request's responses, beside the latest.

_RESPONSE_BYTES = 1024  # What one costs beside its tensors.
_LOOK_AHEAD = 256  # Requests that are searched for those that fit a batch.


class Job:
    """A request, from its arrival to its last response."""

    __slots__ = (
        "_reader",
        "_unread",
        "_unread_bytes",
        "abandoned",
        "arrived_s",
        "cancel",
        "expiry",
        "request",
    )

    def __init__(self, request: InferRequest) -> None:
        self.request, self.arrived_s = request, time.monotonic()
        self._unread: deque[InferResponse] = deque()
        self._unread_bytes = 0  # Of all but the first.
        self._reader: asyncio.Future[None] | None = None
        self.cancel: Callable[[], None] | None = None  # Set while an instance has it.
        self.expiry: asyncio.TimerHandle | None = None
        self.abandoned = False

    def deliver(self, response: InferResponse) -> None:
        if response.final:
            self.cancel = None
        if self.abandoned:
            return
        if self._unread_bytes > MAX_UNREAD_BYTES and not response.final:
            cause = f"Over {MAX_UNREAD_BYTES} bytes of responses were left unread. Read faster."
            response = InferResponse({}, final=True, error=Cancelled(cause))
            self.abandon()
        if self._unread:
            self._unread_bytes += _size(response)
        self._unread.append(response)
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def abandon(self) -> None:
        if self.cancel and not self.abandoned:
            self.cancel()
        self.abandoned = True

    async def next_response(self) -> InferResponse:
        if not self._unread:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if len(self._unread) > 1:
            self._unread_bytes -= _size(self._unread[1])
        return self._unread.popleft()

    def fail(self, error: DespinaError) -> None:
        self.deliver(InferResponse({}, final=True, error=error))


def _size(response: InferResponse) -> int:
    size = _RESPONSE_BYTES
    for tensor in response.outputs.values():
        is_text = tensor.dtype.kind == "O"
        size += (
            sum(map(len, tensor.flat))
            if is_text
            else math.prod(tensor.shape) * tensor.dtype.itemsize
        )
    return size


class BatchQueue:
    def __init__(self, config: ModelConfig) -> None:
        self._name, batching = config.name, config.dynamic_batching
        self._max_rows = config.max_batch_size if config.HasField("dynamic_batching") else 0
        self._preferred = set(batching.preferred_batch_size)
        self._delay_s: float = batching.max_queue_delay_microseconds / 1e6
        self._policy = batching.default_queue_policy
        self._max_size: int = self._policy.max_queue_size
        self._default_timeout_us: int = self._policy.default_timeout_microseconds
        self._ragged = {each.name for each in config.input if each.allow_ragged_batch}
        self._jobs: deque[Job] = deque()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    @property
    def plain(self) -> bool:
        """Whether it makes no difference where a request waits, here or at an instance."""
        return not (self._max_rows > 1 or self._max_size)

    def add(self, job: Job) -> None:
        if len(self._jobs) >= (most := self._max_size or MAX_QUEUE_SIZE):
            raise Overloaded(
                f"Exceeds maximum queue size: {most} requests wait for model "
                f"'{self._name}' already. Try again later."
            )
        self._jobs.append(job)
        if timeout_us := self._timeout_us(job.request):
            job.expiry = asyncio.get_running_loop().call_later(timeout_us / 1e6, self._expire, job)

    def put_back(self, jobs: list[Job]) -> None:
        self._jobs.extendleft(job for job in reversed(jobs) if not job.abandoned)

    def remove(self, job: Job) -> None:
        if job.expiry:
            job.expiry.cancel()
        if job in self._jobs:
            self._jobs.remove(job)

    def fail_all(self, error: DespinaError) -> None:
        while self._jobs:
            self._jobs.popleft().fail(error)

    def take(self, *, instance_is_free: bool) -> list[Job] | float:
        """The next batch, or else the seconds after which to ask again."""
        first = self._jobs[0]
        if first.expiry and not instance_is_free:
            return math.inf  # It could not expire at the instance.
        batch = [first]
        if self._max_rows > 1:
            batch, full = self._fitting(first)
            wait_s = first.arrived_s + self._delay_s - time.monotonic()
            if not full and wait_s > 0:
                return wait_s
        for job in batch:
            self.remove(job)
        return batch

    def _fitting(self, first: Job) -> tuple[list[Job], bool]:
        """The jobs that can be batched with the first, and whether the batch can grow no more."""
        shapes, rows, preferred = self._shapes(first), 0, 0
        batch: list[Job] = []
        full = False
        for job in islice(self._jobs, _LOOK_AHEAD):
            if job is first or self._shapes(job) == shapes:
                if full := rows + job.request.rows > self._max_rows:
                    break
                batch.append(job)
                rows += job.request.rows
                preferred = len(batch) if rows in self._preferred else preferred
        if preferred:
            return batch[:preferred], True
        return batch, full or rows == self._max_rows

    def _shapes(self, job: Job) -> dict[str, tuple[int, ...] | None]:
        inputs = job.request.inputs.items()
        return {name: None if name in self._ragged else each.shape[1:] for name, each in inputs}

    def _timeout_us(self, request: InferRequest) -> int:
        asked, default = request.parameters.get("timeout"), self._default_timeout_us
        if not (asked or default) or self._policy.timeout_action == ModelQueuePolicy.DELAY:
            return 0
        if type(asked) is not int or asked <= 0:
            return default
        if not default:
            return asked
        return min(asked, default) if self._policy.allow_timeout_override else default

    def _expire(self, job: Job) -> None:
        self.remove(job)
        job.fail(Unavailable(f"Request timeout expired in the queue of model '{self._name}'."))
