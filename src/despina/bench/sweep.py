"""Raising the rate of requests until the server falls behind, or misses a latency limit."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from itertools import islice

import msgspec

from despina.bench.load import arrival_offsets
from despina.bench.plan import BenchError, Load
from despina.bench.report import Report

_LEAST_REQUESTS = 16
_MOST_DOUBLINGS = 16
_MOST_HALVINGS = 2
_BISECTIONS = 2
# A server keeps up if its last reply ends this soon after the last arrival: as a share of the run,
# or in multiples of one request's latency on the idle server.
_LAG_SHARE, _LAG_REQUESTS = 0.2, 3


@dataclass(frozen=True)
class Limits:
    """Each is for the 99th percentile."""

    first_token_ms: float | None
    token_ms: float | None
    seconds: float  # Of arrivals, at each rate.

    def __post_init__(self) -> None:
        flags = "--max-first-token-ms", "--max-token-ms", "--sweep-seconds"
        for flag, value in zip(flags, vars(self).values(), strict=True):
            if value is not None and not 0 < value < math.inf:
                raise BenchError(f"{flag} must be a finite number above 0, not {value}.")


class Point(msgspec.Struct):
    rate: float
    miss: str | None  # Why the rate does not count.
    report: Report


class Sweep(msgspec.Struct, kw_only=True):
    """The JSON format: fields may be added, and never changed."""

    format_version: int = 1
    limits: Limits
    highest_rate: float | None
    interrupted: bool
    points: list[Point]  # By rising rate.


async def sweep(measure: Callable[[Load], Awaitable[Report]], load: Load, limits: Limits) -> Sweep:
    """Start at half of one user's request rate, double it until it fails, then bisect."""
    alone = await measure(replace(load, concurrency=1, rate=None, requests=3))
    if not (alone.latency_ms.request or alone.interrupted):
        raise BenchError(f"Requests fail even one at a time: {alone.failures[0].cause}")
    points: list[Point] = []
    good, bad, interrupted = 0.0, math.inf, alone.interrupted
    rate, bisections = alone.requests_per_s / 2, 0
    while not interrupted and bisections <= _BISECTIONS:
        rate = float(f"{rate:.3g}")
        requests = max(_LEAST_REQUESTS, math.ceil(rate * limits.seconds))
        report = await measure(replace(load, concurrency=None, rate=rate, requests=requests))
        if interrupted := report.interrupted:
            break
        points.append(Point(rate, _miss(report, limits, 1 / alone.requests_per_s), report))
        good, bad = (good, rate) if points[-1].miss else (rate, bad)
        if good and bad < math.inf:
            rate, bisections = math.sqrt(good * bad), bisections + 1
        elif len(points) > (_MOST_DOUBLINGS if good else _MOST_HALVINGS):
            break
        else:
            rate *= 2 if good else 0.5
    points.sort(key=lambda each: each.rate)
    return Sweep(limits=limits, highest_rate=good or None, interrupted=interrupted, points=points)


def _miss(report: Report, limits: Limits, alone_s: float) -> str | None:
    load, latency = report.load, report.latency_ms
    if report.failed:
        return f"{report.failed} failed"
    for name, spread, limit in (
        ("first token", latency.first_token or latency.request, limits.first_token_ms),
        ("per token", latency.per_output_token, limits.token_ms),
    ):
        if limit and not (spread and spread.p99 <= limit):
            return name if spread else "no token times"
    assert load.rate
    *_, span_s = islice(arrival_offsets(load.rate, load.seed), load.requests)
    keeps_up = report.duration_s - span_s <= max(_LAG_SHARE * span_s, _LAG_REQUESTS * alone_s)
    return None if keeps_up else "falls behind"
