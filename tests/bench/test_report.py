"""The arithmetic, on invented timings."""

import itertools
import json
from array import array
from collections import Counter
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from scipy import stats

from despina.bench.load import Record, Success, arrival_offsets
from despina.bench.plan import Load
from despina.bench.report import Spread, summarise
from despina.bench.target import Reply

LOAD = Load(
    concurrency=2,
    rate=None,
    requests=3,
    prompt_tokens=10,
    output_tokens=5,
    timeout_s=60,
    seed=0,
)
TARGET = SimpleNamespace(route="chat", model="m", streaming=True, counted_by="usage", warnings=[])


def success(start, chunk_times, end, output_tokens=5, prompt_tokens=10):
    return Success(
        start, end, Reply(array("d", chunk_times), prompt_tokens, output_tokens), LOAD.output_tokens
    )


def report_of(*successes, **fields):
    record = Record(start=100, end=102, successes=list(successes), **fields)
    return summarise("http://host", TARGET, LOAD, record)


def test_figures_come_from_tokens_and_not_from_chunks():
    report = report_of(
        success(100, [100.1, 100.2, 100.5], 100.5),
        success(101, [101.3, 101.5], 102.1),
        failures=Counter({"rare": 1, "common": 2}),
    )
    assert (report.succeeded, report.failed) == (2, 3)
    assert (report.prompt_tokens, report.output_tokens) == (20, 10)
    assert (report.requests_per_s, report.output_tokens_per_s) == (1, 5)
    assert report.tokens_per_chunk == 2
    assert report.latency_ms.first_token == Spread(mean=200, p50=200, p90=280, p99=298, max=300)
    assert report.latency_ms.between_chunks == Spread(mean=200, p50=200, p90=280, p99=298, max=300)
    assert report.latency_ms.per_output_token == Spread(150, 150, 190, 199, 200)
    assert report.latency_ms.request == Spread(800, 800, 1040, 1094, 1100)
    assert [(each.cause, each.count) for each in report.failures] == [("common", 2), ("rare", 1)]
    assert report.warnings == []


def test_a_reply_in_one_chunk_shows_no_pace():
    latency = report_of(success(100, [100.5], 100.5)).latency_ms
    assert latency.first_token.max == 500
    assert latency.between_chunks is None
    assert latency.per_output_token is None


def test_one_unknown_prompt_length_makes_the_total_unknown():
    known, unknown = success(100, [101], 101), success(100, [101], 101, prompt_tokens=None)
    assert report_of(known, unknown).prompt_tokens is None


@pytest.mark.parametrize(
    ("reply", "client", "warning"),
    [
        (success(100, [101], 101, output_tokens=3), {}, "1 of 1 replies were shorter"),
        (success(100, [], 101), {}, "1 of 1 replies held no text"),
        (success(100, [101], 101), {"client_cpu_cores": 0.93}, "used 93% of a core"),
    ],
)
def test_warns_of_what_distorts_the_figures(reply, client, warning):
    (only,) = report_of(reply, **client).warnings
    assert warning in only


def test_json_format_1_keeps_its_fields_even_for_an_empty_run():
    document = json.loads(msgspec.json.encode(summarise("http://host", TARGET, LOAD, Record())))
    assert document.pop("despina_version")
    assert document == {
        "format_version": 1,
        "url": "http://host",
        "route": "chat",
        "model": "m",
        "streaming": True,
        "load": {
            "concurrency": 2,
            "rate": None,
            "requests": 3,
            "prompt_tokens": 10,
            "output_tokens": 5,
            "timeout_s": 60,
            "seed": 0,
            "spread": 0,
            "shared_prefix_tokens": 0,
            "prompts": None,
        },
        "interrupted": False,
        "duration_s": 0,
        "succeeded": 0,
        "failed": 0,
        "unfinished": 0,
        "peak_in_flight": 0,
        "prompt_tokens": 0,
        "output_tokens": 0,
        "counted_by": "usage",
        "requests_per_s": 0,
        "output_tokens_per_s": 0,
        "tokens_per_chunk": None,
        "latency_ms": dict.fromkeys(
            ["first_token", "between_chunks", "per_output_token", "request"]
        ),
        "client_cpu_cores": 0,
        "failures": [],
        "warnings": [],
    }


def test_arrivals_are_a_seeded_poisson_process():
    def arrivals(seed):
        return list(itertools.islice(arrival_offsets(50, seed), 5000))

    assert arrivals(1) == arrivals(1) != arrivals(2)
    assert stats.kstest(np.diff(arrivals(1)), stats.expon(scale=1 / 50).cdf).pvalue > 0.01
