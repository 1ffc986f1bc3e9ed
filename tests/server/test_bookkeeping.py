"""What the server keeps about requests is right, and goes when they do."""

import asyncio
import gc
import random
import weakref
from collections import Counter

import numpy as np
import pytest

from despina.api.errors import client_message
from despina.errors import InvalidRequest
from despina.protocol import latency
from despina.repository.model import InferRequest, InferResponse, Model


class Refusing(Model):
    ready = True

    async def infer(self, request):
        yield InferResponse({}, final=True, error=InvalidRequest("No."))


@pytest.mark.parametrize("is_told", [False, True])
def test_a_request_that_is_answered_with_an_error_is_freed(is_told):
    """Once the client has been told, that takes no collection."""

    async def refused_input():
        values = np.zeros(3)
        try:
            await Refusing().infer_once(InferRequest({"x": values}))
        except InvalidRequest as error:
            assert not is_told or client_message(error) == "No."
            return weakref.ref(values)

    gc.disable()
    try:
        reference = asyncio.run(refused_input())
        if not is_told:
            gc.collect()
        assert reference() is None
    finally:
        gc.enable()


def test_each_token_is_timed_from_the_one_before_or_from_its_request(monkeypatch):
    chance, latencies, since, totals = random.Random(0), latency.Latencies(), {}, Counter()
    for now in range(1, 300):
        monkeypatch.setattr(latency.time, "monotonic", lambda now=now: now)
        gained = [each for each in since if chance.random() < 0.8]
        latencies.arrived([*gained, -1])  # The last was never submitted, and is not timed.
        for each in gained:
            kind, then = since[each]
            totals.update({(kind, "tokens"): 1, (kind, "seconds"): now - then})
            since[each] = "between_tokens", now
        ended = [each for each in since if chance.random() < 0.1]
        latencies.ended(ended)
        latencies.submitted([now], now)
        since = {x: state for x, state in since.items() if x not in ended}
        since[now] = "first_token", now
    for kind in ("first_token", "between_tokens"):
        histogram = getattr(latencies, kind)
        assert sum(histogram.counts) == totals[kind, "tokens"] > 0
        assert histogram.total == totals[kind, "seconds"]
