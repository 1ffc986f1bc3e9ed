"""Triton's and TensorRT-LLM's metrics, and despina's own, which have the same labels."""

from collections.abc import Callable, Iterator
from itertools import starmap

from prometheus_client import Metric

from despina.api.metrics.families import buckets, histogram, labelled, merged, single
from despina.protocol.generation import TokenGenerator, WorkerState
from despina.repository.custom_metrics import Family
from despina.repository.registry import Repository
from despina.repository.served import ServedModel
from despina.system import nvml

# The library would add "_total" to a counter's name, and Triton's dashboards know them without.
_TRITON_COUNTER = "untyped"
_BY_WORKER: dict[str, tuple[str, Callable[[WorkerState], float]]] = {
    "ready": ("1 if it can take requests", lambda worker: worker.ready),
    "restarts_total": ("Times that it was lost", lambda worker: worker.restarts),
    "running": ("Sequences in its batch", lambda worker: worker.stats.running),
    "waiting": ("Sequences that wait for a place, or for KV", lambda worker: worker.stats.waiting),
    "used_blocks": ("KV blocks held", lambda worker: worker.stats.used_blocks),
    "prompt_tokens_total": ("Prompt tokens computed", lambda worker: worker.stats.prompt_tokens),
    "generated_tokens_total": ("Tokens generated", lambda worker: worker.stats.generated_tokens),
    "handoffs_total": ("Hand-offs received", lambda worker: worker.stats.fetches),
}


def collect(repository: Repository, readings: dict[str, dict[str, float]]) -> Iterator[Metric]:
    """`readings` are the GPUs'."""
    yield from merged(
        ({"model": served.name, "version": served.version}, _of_model(served))
        for served in repository
    )
    for name, by_gpu in readings.items():
        kind = _TRITON_COUNTER if name == "nv_energy_consumption" else "gauge"
        yield labelled(name, nvml.READINGS[name][0], kind, "gpu_uuid", by_gpu)
    yield from starmap(_custom, repository.custom_metrics.families.items())


def _custom(name: str, family: Family) -> Metric:
    kind = _TRITON_COUNTER if family.kind == "counter" else family.kind
    metric = Metric(name, family.description, kind)
    for pairs, series in family.series.items():
        labels = dict(pairs)
        if kind != "histogram":
            metric.add_sample(name, labels, series.value)
            continue
        for bound, count in buckets(series.bounds, series.counts):
            metric.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
        metric.add_sample(f"{name}_count", labels, sum(series.counts))
        metric.add_sample(f"{name}_sum", labels, series.value)
    return metric


def _of_model(served: ServedModel) -> Iterator[Metric]:
    counted = served.statistics
    counters = {
        "request_success": ("Requests that succeeded", counted.success.count),
        "count": ("Rows in those requests", counted.rows),
        "exec_count": ("Executions of the model", counted.execution_count),
    }
    durations = {
        "request": counted.success,
        "queue": counted.queue,
        "compute_input": counted.compute.compute_input,
        "compute_infer": counted.compute.compute_infer,
        "compute_output": counted.compute.compute_output,
    }
    for part, duration in durations.items():
        counters[f"{part}_duration_us"] = f"Microseconds in all: {part}", duration.ns // 1000
    for name, (meaning, value) in counters.items():
        yield single(f"nv_inference_{name}", meaning, _TRITON_COUNTER, value)
    failures = {str(reason): count for reason, count in counted.failures.items()}
    yield labelled(
        "nv_inference_request_failure", "Requests that failed", _TRITON_COUNTER, "reason", failures
    )
    pending = served.pending_requests
    yield single("nv_inference_pending_request_count", "Requests not yet begun", "gauge", pending)
    if served.model.engine:
        yield from _of_engine(served.model.engine)


def _of_engine(engine: TokenGenerator) -> Iterator[Metric]:
    info, stats = engine.info, engine.stats
    gauges: dict[tuple[str, str, str], dict[str, float]] = {
        ("request", "request_type", "Sequences in the engine"): {
            "active": stats.running + stats.paused,
            "max": info.max_batch_size,
            "scheduled": stats.scheduled,
            "context": stats.prefilling,
            "waiting": stats.waiting - stats.paused,
        },
        ("kv_cache_block", "kv_cache_block_type", "KV blocks"): {
            "max": info.num_blocks,
            "free": info.num_blocks - stats.used_blocks,
            "used": stats.used_blocks,
            "tokens_per": info.block_size,
            "reused": stats.reused_blocks,
            "fraction": stats.used_blocks / info.num_blocks,
        },
        ("inflight_batcher", "inflight_batcher_specific_metric", "The latest step"): {
            "generation_requests": stats.scheduled - stats.prefilling,
            "paused_requests": stats.paused,
        },
        ("disaggregated_serving", "disaggregated_serving_type", "Hand-offs received"): {
            "request_count": stats.fetches,
            "kv_cache_transfer_ms": stats.fetch_s * 1000,
        },
        ("general", "general_type", "Steps since the start"): {"iteration_counter": stats.steps},
    }
    for (name, label, meaning), values in gauges.items():
        yield labelled(f"nv_trt_llm_{name}_metrics", meaning, "gauge", label, values)
    for name, meaning, value in (
        ("prompt_tokens", "Prompt tokens computed, so not found in the cache", stats.prompt_tokens),
        ("generated_tokens", "Tokens generated", stats.generated_tokens),
        ("preemptions", "Sequences paused for lack of KV blocks", stats.preemptions),
        ("draft_tokens", "Tokens guessed", stats.draft_tokens),
        ("accepted_draft_tokens", "Guesses that were right", stats.accepted_draft_tokens),
        ("handoff_blocks", "KV blocks received from other engines", stats.fetched_blocks),
        ("handoff_failures", "Prompts computed again for want of their KV", stats.failed_fetches),
    ):
        yield single(f"despina_{name}", meaning, "counter", value)
    yield from _of_workers(engine.workers)
    for name, meaning, counted in (
        ("time_to_first_token", "From tokenised to first token", engine.latencies.first_token),
        ("time_between_tokens", "From one token to the next", engine.latencies.between_tokens),
    ):
        yield histogram(f"despina_{name}_seconds", meaning, counted)


def _of_workers(workers: list[WorkerState]) -> Iterator[Metric]:
    for name, (meaning, read) in _BY_WORKER.items():
        kind = _TRITON_COUNTER if name.endswith("_total") else "gauge"
        values = {each.name: read(each) for each in workers}
        yield labelled(f"despina_worker_{name}", meaning, kind, "worker", values)
