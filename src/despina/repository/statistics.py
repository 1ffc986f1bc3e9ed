"""What one version of a model has done, as Triton's statistics and metrics count it."""

import time
from collections import defaultdict
from typing import Literal, get_args

import msgspec

# REJECTED: the server could not take the request. CANCELED: the client left. BACKEND: the model
# gave an error. OTHER: the request did not fit the config.
FailureReason = Literal["REJECTED", "CANCELED", "BACKEND", "OTHER"]


class Duration(msgspec.Struct):
    count: int = 0
    ns: int = 0

    def add(self, ns: int) -> None:
        self.count += 1
        self.ns += ns or 1  # A zero would vanish from gRPC's JSON, where clients index it.


class ComputeDurations(msgspec.Struct):
    compute_input: Duration = msgspec.field(default_factory=Duration)
    compute_infer: Duration = msgspec.field(default_factory=Duration)
    compute_output: Duration = msgspec.field(default_factory=Duration)

    def add(self, input_ns: int, infer_ns: int, output_ns: int) -> None:
        self.compute_input.add(input_ns)
        self.compute_infer.add(infer_ns)
        self.compute_output.add(output_ns)


class Statistics:
    """A request counts once, when it ends, however many responses it had."""

    def __init__(self) -> None:
        self.last_inference_ms = 0  # Since the epoch.
        self.rows = 0
        self.success = Duration()
        self.client_success = Duration()  # Without ensembles' steps and models' calls.
        self.fail = Duration()
        self.queue = Duration()
        self.compute = ComputeDurations()
        self.executions: defaultdict[int, ComputeDurations] = defaultdict(ComputeDurations)
        self.failures: dict[FailureReason, int] = dict.fromkeys(get_args(FailureReason), 0)

    @property
    def execution_count(self) -> int:
        return sum(durations.compute_infer.count for durations in self.executions.values())

    def record_success(
        self,
        rows: int,
        executed_rows: int,
        *,
        input_ns: int,
        queue_ns: int,
        infer_ns: int,
        output_ns: int,
    ) -> None:
        self.last_inference_ms = time.time_ns() // 1_000_000
        self.rows += rows
        self.success.add(input_ns + queue_ns + infer_ns + output_ns)
        self.queue.add(queue_ns)
        self.compute.add(input_ns, infer_ns, output_ns)
        if executed_rows:
            self.executions[executed_rows].add(input_ns, infer_ns, output_ns)

    def record_failure(self, reason: FailureReason, ns: int) -> None:
        self.fail.add(ns)
        self.failures[reason] += 1
