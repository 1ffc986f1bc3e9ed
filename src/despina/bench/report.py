"""A run's figures. `Report` is the JSON format: fields may be added, and never changed."""

from collections.abc import Sequence

import msgspec
import numpy as np
import numpy.typing as npt

from despina.bench.load import Record, Success
from despina.bench.plan import Load
from despina.bench.target import CountedBy, Route, Target
from despina.version import __version__

_BUSY_CPU_CORES = 0.8


class Spread(msgspec.Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Latencies(msgspec.Struct):
    """None stands for what no reply showed: a whole reply has no first token, for instance."""

    first_token: Spread | None
    between_chunks: Spread | None
    per_output_token: Spread | None
    request: Spread | None


class Failure(msgspec.Struct):
    cause: str
    count: int


class Report(msgspec.Struct, kw_only=True):
    """Totals, throughputs and latencies are those of the requests that succeeded."""

    format_version: int = 1
    despina_version: str = __version__
    url: str
    route: Route
    model: str
    streaming: bool
    load: Load
    interrupted: bool
    duration_s: float
    succeeded: int
    failed: int
    unfinished: int
    peak_in_flight: int
    prompt_tokens: int | None
    output_tokens: int
    counted_by: CountedBy
    requests_per_s: float
    output_tokens_per_s: float
    tokens_per_chunk: float | None
    latency_ms: Latencies
    client_cpu_cores: float
    failures: list[Failure]
    warnings: list[str]


def summarise(url: str, target: Target, load: Load, record: Record) -> Report:
    replies = [success.reply for success in record.successes]
    duration_s = record.end - record.start
    output_tokens = sum(reply.output_tokens for reply in replies)
    prompt_lengths = [reply.prompt_tokens for reply in replies if reply.prompt_tokens is not None]
    num_chunks = sum(len(reply.chunk_times) for reply in replies)
    report = Report(
        url=url,
        route=target.route,
        model=target.model,
        streaming=target.streaming,
        load=load,
        interrupted=record.interrupted,
        duration_s=duration_s,
        succeeded=len(replies),
        failed=record.failures.total(),
        unfinished=record.in_flight,
        peak_in_flight=record.peak_in_flight,
        prompt_tokens=sum(prompt_lengths) if len(prompt_lengths) == len(replies) else None,
        output_tokens=output_tokens,
        counted_by=target.counted_by,
        requests_per_s=len(replies) / duration_s if replies else 0.0,
        output_tokens_per_s=output_tokens / duration_s if replies else 0.0,
        tokens_per_chunk=output_tokens / num_chunks if num_chunks else None,
        latency_ms=_latencies(record.successes),
        client_cpu_cores=round(record.client_cpu_cores, 3),
        failures=[Failure(*each) for each in record.failures.most_common()],
        warnings=list(target.warnings),
    )
    if short := sum(x.reply.output_tokens < x.asked_tokens for x in record.successes):
        report.warnings.append(
            f"{short} of {len(replies)} replies were shorter than --output-tokens: they met the "
            "model's maximum length, or the server cannot ignore EOS. Their real lengths count."
        )
    if target.streaming and (silent := sum(not reply.chunk_times for reply in replies)):
        report.warnings.append(
            f"{silent} of {len(replies)} replies held no text, so they show no token times."
        )
    if record.client_cpu_cores >= _BUSY_CPU_CORES:
        report.warnings.append(
            f"The client used {record.client_cpu_cores:.0%} of a core, and can use only one, so "
            "the server may be faster than this shows. Divide the load among several clients."
        )
    return report


def _latencies(successes: list[Success]) -> Latencies:
    streamed = [(each, each.reply.chunk_times) for each in successes if each.reply.chunk_times]
    return Latencies(
        first_token=_spread_ms([times[0] - each.start for each, times in streamed]),
        between_chunks=_spread_ms(np.concatenate([[], *(np.diff(times) for _, times in streamed)])),
        # To the end of the reply rather than to its last chunk: the last tokens may have no text.
        per_output_token=_spread_ms(
            [
                (each.end - times[0]) / (each.reply.output_tokens - 1)
                for each, times in streamed
                if len(times) > 1 and each.reply.output_tokens > 1
            ]
        ),
        request=_spread_ms([each.end - each.start for each in successes]),
    )


def _spread_ms(seconds: Sequence[float] | npt.NDArray[np.float64]) -> Spread | None:
    if not len(seconds):
        return None
    values = 1000 * np.asarray(seconds)
    figures = (values.mean(), *np.percentile(values, (50, 90, 99, 100)))
    return Spread(*(round(float(figure), 3) for figure in figures))
