"""Sequence batching: the requests with one correlation id run in order, on one instance.

Each instance has slots, and a sequence holds one from its first request to its last. With the
direct strategy, a slot is a position in the batch. With the oldest, slots only limit how many
sequences an instance has, and their oldest requests form the batch.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelQueuePolicy

from despina.errors import Cancelled, DespinaError, InvalidRequest, Unavailable
from despina.protocol.tensors import Array
from despina.repository.model import InferRequest, InferResponse
from despina.repository.python.batching import BatchRule, Scheduler
from despina.repository.python.instance import Instance
from despina.repository.python.jobs import Job
from despina.repository.python.stateful import CorrelationId, SequenceTensors
from despina.system.spelling import quoted

_DEFAULT_IDLE_US = 1_000_000
_NO_POLICY = ModelQueuePolicy()


@dataclass(eq=False)
class _Sequence:
    id: CorrelationId
    waiting: deque["_SequenceJob"] = field(default_factory=deque)
    open: bool = True  # Its last request has not arrived.
    place: tuple[Instance, int] | None = None  # With the slot. None while it is in the backlog.
    running: Job | None = None  # Its next request waits for this one.
    state: dict[str, Array] = field(default_factory=dict)  # Implicit state, by input.
    idle_timer: asyncio.TimerHandle | None = None

    def stop_idle_timer(self) -> None:
        if self.idle_timer:
            self.idle_timer.cancel()
            self.idle_timer = None


class _SequenceJob(Job):
    def __init__(
        self,
        request: InferRequest,
        sequence: _Sequence,
        on_response: Callable[["_SequenceJob", InferResponse], InferResponse],
    ) -> None:
        super().__init__(request)
        self.sequence, self._on_response = sequence, on_response
        self.starts = bool(request.parameters.get("sequence_start"))
        self.ends = bool(request.parameters.get("sequence_end"))
        self.is_prepared = False  # It has its control inputs and its state.

    def deliver(self, response: InferResponse) -> None:
        super().deliver(self._on_response(self, response))


class SequenceBatcher(Scheduler):
    keeps_order = True

    def __init__(
        self,
        config: ModelConfig,
        instances: Iterable[Instance],
        tensors: SequenceTensors,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(config, instances)
        batching, rows = config.sequence_batching, max(config.max_batch_size, 1)
        self._tensors, self._on_change = tensors, on_change
        self._idle_s = (batching.max_sequence_idle_microseconds or _DEFAULT_IDLE_US) / 1e6
        self._is_direct = not batching.HasField("oldest")
        self._num_slots = batching.oldest.max_candidate_sequences or rows
        if self._is_direct:
            enough = range(math.ceil(batching.direct.minimum_slot_utilization * rows), rows + 1)
            self._rule = BatchRule(
                config, rows, enough, batching.direct.max_queue_delay_microseconds
            )
        else:
            preferred = set(batching.oldest.preferred_batch_size)
            self._rule = BatchRule(
                config, rows, preferred, batching.oldest.max_queue_delay_microseconds
            )
        # A decoupled model may leave a request open until later ones of its sequence arrive.
        self._awaits_answer = bool(batching.state) or not config.model_transaction_policy.decoupled
        self._sequences: dict[CorrelationId, _Sequence] = {}
        self._backlog: deque[_Sequence] = deque()
        self._slots: dict[Instance, dict[int, _Sequence]] = {x: {} for x in self._instances}
        self._num_waiting = 0

    def add(self, request: InferRequest) -> Job:
        id = self._correlation_id(request)
        sequence = self._sequences.get(id) or _Sequence(id, open=False)
        job = _SequenceJob(request, sequence, self._on_response)
        if not (job.starts or sequence.open):
            raise InvalidRequest(
                f"inference request for sequence {quoted(id)} to model '{self._name}' must specify "
                "the START flag on the first request of the sequence. A sequence also ends when a "
                f"request of it is cancelled, or after {self._idle_s:g} s without one "
                "(max_sequence_idle_microseconds)."
            )
        self._check_room(self._num_waiting, _NO_POLICY)
        if id not in self._sequences:
            self._sequences[id] = sequence
            self._backlog.append(sequence)
        sequence.stop_idle_timer()
        sequence.open = not job.ends
        sequence.waiting.append(job)
        self._num_waiting += 1
        self._set_expiry(job, _NO_POLICY)
        return job

    def withdraw(self, job: Job) -> None:
        """The later requests of its sequence would be answered as if it had never been sent."""
        assert isinstance(job, _SequenceJob)
        if job is job.sequence.running or job in job.sequence.waiting:
            cause = "another of its requests was cancelled, or timed out"
            self._end(job.sequence, Cancelled(self._lost(job.sequence, cause)))
            asyncio.get_running_loop().call_soon(self._on_change)

    def put_back(self, jobs: list[Job]) -> None:
        """An instance has one batch at a time, so it returns none."""
        for instance, slots in self._slots.items():
            for sequence in [] if instance.ready else list(slots.values()):
                cause = "the process that held its state has ended"
                self._end(sequence, Unavailable(self._lost(sequence, cause)))

    def fail_all(self, error: DespinaError) -> None:
        for sequence in list(self._sequences.values()):
            self._end(sequence, error)

    def dispatch(self) -> float:
        free = [each for each in self._instances if each.ready and not each.batches]
        for instance in free:
            for sequence in list(self._slots[instance].values()):
                self._settle(sequence)
        self._assign_slots()
        return min(map(self._run_next, free), default=math.inf)

    def _correlation_id(self, request: InferRequest) -> CorrelationId:
        id, subject = request.parameters.get("sequence_id"), "inference request to model"
        if not id or isinstance(id, bool | float) or (isinstance(id, int) and id < 0):
            raise InvalidRequest(
                f"{subject} '{self._name}' must specify a non-zero or non-empty correlation ID. "
                "Set the parameter sequence_id to a positive whole number or a string."
            )
        if request.rows != 1:
            raise InvalidRequest(
                f"{subject} '{self._name}' must specify batch-size 1, since it is in a sequence."
            )
        self._tensors.check_id(id)
        return id

    def _settle(self, sequence: _Sequence) -> None:
        """Its instance is between batches. If it has no more to run, it ends or goes idle."""
        if sequence.running and self._awaits_answer and not sequence.running.answered:
            return
        sequence.running = None
        if sequence.waiting or sequence.idle_timer:
            return
        if sequence.open:
            loop = asyncio.get_running_loop()
            sequence.idle_timer = loop.call_later(self._idle_s, self._on_idle, sequence)
        else:
            self._free(sequence)

    def _assign_slots(self) -> None:
        """The lowest slot of the instance that has the fewest sequences."""
        while self._backlog and (ready := [each for each in self._instances if each.ready]):
            instance = min(ready, key=lambda each: len(self._slots[each]))
            if len(slots := self._slots[instance]) >= self._num_slots:
                return
            slot, sequence = next(n for n in count() if n not in slots), self._backlog.popleft()
            slots[slot], sequence.place = sequence, (instance, slot)

    def _run_next(self, instance: Instance) -> float:
        slots = self._slots[instance]
        due = {x.waiting[0]: slot for slot, x in slots.items() if x.waiting and not x.running}
        if not due:
            return math.inf
        for job in due:
            self._prepare(job)
        first, *others = sorted(due, key=lambda job: job.arrived_s)
        if isinstance(batch := self._rule.choose(first, others), float):
            return batch
        by_slot: dict[int, Job] = {slot: job for job, slot in due.items() if job in batch}
        for slot in by_slot:
            slots[slot].running = self._pop(slots[slot])
        if self._is_direct:
            batch = [by_slot.get(slot) or self._padding(first) for slot in range(max(by_slot) + 1)]
        instance.run(batch)
        return math.inf

    def _prepare(self, job: _SequenceJob) -> None:
        if not job.is_prepared:
            sequence, tensors = job.sequence, self._tensors
            if job.starts:
                sequence.state = tensors.initial_state
            controls = tensors.controls(sequence.id, starts=job.starts, ends=job.ends)
            job.inputs = job.inputs | controls | sequence.state
            job.outputs, job.is_prepared = tensors.with_state_outputs(job.outputs), True

    def _padding(self, like: Job) -> Job:
        """For a slot with no request. It is marked as not ready, and its response is dropped."""
        job = Job(InferRequest(self._tensors.padding(like.inputs), like.outputs, rows=0))
        job.abandon()
        return job

    def _on_response(self, job: _SequenceJob, response: InferResponse) -> InferResponse:
        if job is job.sequence.running:
            response, state = self._tensors.split_state(response)
            job.sequence.state = job.sequence.state | state
            if response.final:  # It may come from a thread, after `execute` has returned.
                asyncio.get_running_loop().call_soon(self._on_change)
        return response

    def _on_idle(self, sequence: _Sequence) -> None:
        self._free(sequence)
        self._on_change()

    def _pop(self, sequence: _Sequence) -> Job:
        job, self._num_waiting = sequence.waiting.popleft(), self._num_waiting - 1
        if job.expiry:
            job.expiry.cancel()
        return job

    def _end(self, sequence: _Sequence, error: DespinaError) -> None:
        while sequence.waiting:
            if not (job := self._pop(sequence)).answered:
                job.fail(error)
        self._free(sequence)

    def _free(self, sequence: _Sequence) -> None:
        if self._sequences.get(sequence.id) is not sequence:
            return
        del self._sequences[sequence.id]
        sequence.stop_idle_timer()
        if sequence.place:
            instance, slot = sequence.place
            del self._slots[instance][slot]
        else:
            self._backlog.remove(sequence)

    def _lost(self, sequence: _Sequence, cause: str) -> str:
        return (
            f"Sequence {quoted(sequence.id)} of model '{self._name}' was lost, because {cause}. "
            "Start it again."
        )
