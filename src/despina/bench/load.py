"""Sends the requests on time, and records what became of each."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from despina.bench.plan import Load
from despina.bench.target import Prompt, Reply, RequestFailed, Target

_TICK_S = 0.25


@dataclass(frozen=True, slots=True)
class Success:
    start: float  # When the request was due, even if the client sent it late.
    end: float
    reply: Reply
    asked_tokens: int


@dataclass
class Record:
    """A run so far. Times are those of `perf_counter`."""

    start: float = 0.0
    end: float = 0.0  # Of the latest request to succeed or fail.
    successes: list[Success] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)  # By cause.
    in_flight: int = 0
    peak_in_flight: int = 0
    interrupted: bool = False
    client_cpu_cores: float = 0.0


def arrival_offsets(rate: float, seed: int) -> Iterator[float]:
    """Seconds from the start to each arrival of a Poisson process. The first is at 0."""
    seeded = random.Random(f"arrivals {seed}")
    gaps = (seeded.expovariate(rate) for _ in itertools.count())
    return itertools.accumulate(gaps, initial=0.0)


async def apply_load(
    target: Target,
    requests: Iterator[tuple[Prompt, int]],
    load: Load,
    record: Record,
    on_tick: Callable[[Record], None],
) -> None:
    """Fill `record`, which stays valid if this is cancelled."""

    async def request(prompt: Prompt, output_tokens: int, start: float) -> None:
        record.in_flight += 1
        record.peak_in_flight = max(record.peak_in_flight, record.in_flight)
        try:
            async with asyncio.timeout(load.timeout_s):
                reply = await target.generate(prompt, output_tokens)
            record.successes.append(Success(start, time.perf_counter(), reply, output_tokens))
        except RequestFailed as failure:
            record.failures[str(failure)] += 1
        except TimeoutError:
            record.failures[f"not finished within {load.timeout_s:g} s (--timeout)"] += 1
        record.in_flight -= 1
        record.end = time.perf_counter()

    async def user() -> None:
        for each in unsent:
            await request(*each, time.perf_counter())

    async def tick() -> None:
        while True:
            on_tick(record)
            await asyncio.sleep(_TICK_S)

    unsent = itertools.islice(requests, load.requests)
    record.start = record.end = time.perf_counter()
    cpu_start = time.process_time()
    ticker = asyncio.create_task(tick())
    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(load.concurrency or 0):
                tasks.create_task(user())
            if load.rate is not None:
                offsets = arrival_offsets(load.rate, load.seed)
                for each, offset in zip(unsent, offsets, strict=False):
                    due = record.start + offset
                    await asyncio.sleep(due - time.perf_counter())
                    # Timers round to a millisecond, so this may also be a little early.
                    tasks.create_task(request(*each, min(due, time.perf_counter())))
    finally:
        ticker.cancel()
        elapsed = time.perf_counter() - record.start
        record.client_cpu_cores = (time.process_time() - cpu_start) / elapsed
