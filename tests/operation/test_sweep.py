"""`despina bench --sweep`."""

import asyncio
import json

from servers import despina, running_server

from despina.bench.load import Record, Success, arrival_offsets
from despina.bench.plan import Load
from despina.bench.report import summarise
from despina.bench.sweep import Limits, sweep
from despina.bench.target import Reply

LOAD = Load(
    concurrency=1, rate=None, requests=1, prompt_tokens=1, output_tokens=2, timeout_s=9, seed=0
)


class TenAtOnce:
    """A server with ten places, each of which takes a second: it can do ten requests a second."""

    route, model, streaming, counted_by, warnings = "completions", "queue", True, "usage", ()

    async def measure(self, load):
        record, free = Record(), [0.0] * 10
        arrivals = arrival_offsets(load.rate, load.seed) if load.rate else range(load.requests)
        for _, arrival in zip(range(load.requests), arrivals, strict=False):
            start = max(arrival, free.pop(0))
            free.append(start + 1)
            reply = Reply(chunk_times=[start + 0.1, start + 1], output_tokens=2, prompt_tokens=1)
            record.successes.append(Success(arrival, start + 1, reply, 2))
        record.end = free[-1]
        return summarise("", self, load, record)


def test_it_finds_the_capacity_of_a_known_queue():
    def highest(first_token_ms, token_ms):
        limits = Limits(first_token_ms, token_ms, seconds=60)
        return asyncio.run(sweep(TenAtOnce().measure, LOAD, limits)).highest_rate

    assert 4 <= highest(500, None) < highest(5000, None) <= 10 <= highest(None, None) <= 12
    assert highest(None, 800) is None


def test_against_a_server(endless):
    with running_server(endless, "--max-batch-size=1") as server:
        flags = "--sweep-seconds=0.3 --max-first-token-ms=400 --prompt-tokens=4 --output-tokens=64"
        done = despina("bench", server.url, *flags.split(), "--json=-")
    report = json.loads(done.stdout)
    passed = [each["rate"] for each in report["points"] if not each["miss"]]
    assert (
        done.returncode == 0
        and report["highest_rate"] == max(passed) < report["points"][-1]["rate"]
    )
    assert "Whole request, p99 ms" in done.stderr and f"{max(passed):g} requests/s." in done.stderr
    assert "sets --concurrency" in despina("bench", server.url, "--sweep", "--rate=1").stderr
