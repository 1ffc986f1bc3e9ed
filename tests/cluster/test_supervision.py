"""A worker's restart loop, and the engine's way of sending, each without a model."""

import asyncio
import socket
from contextlib import asynccontextmanager

from despina.cluster.config.plan import WorkerPlan
from despina.cluster.routing.worker import Worker
from despina.engine.rank.outbox import Outbox
from despina.protocol.latency import Latencies
from despina.protocol.peers import Channel
from despina.protocol.settings import EngineSettings


def test_restarts_go_on_after_any_error():
    faults = [None, RuntimeError("can't start new thread"), MemoryError(), None]

    class Client:
        cause = ""

        async def wait_closed(self):
            if not faults:
                recovered.set()
                await asyncio.Event().wait()

        def close(self):
            pass

    @asynccontextmanager
    async def connect():
        if fault := faults.pop(0):
            raise fault
        yield Client()

    async def supervise():
        plan = WorkerPlan(name="worker", model=None, settings=EngineSettings())
        async with Worker(plan, connect, Latencies()).running(), asyncio.timeout(30):
            await recovered.wait()

    recovered = asyncio.Event()
    asyncio.run(supervise())
    assert not faults


def test_the_engine_does_not_wait_for_a_client_that_reads_nothing():
    ours, theirs = socket.socketpair()
    outbox, messages = Outbox(ours), [bytes([n]) * size for n, size in enumerate([9, 2**22, 9] * 3)]
    for message in messages:  # Far more than the socket holds.
        outbox.send(message)
    with theirs:
        assert Channel(theirs).read(sum(map(len, messages))) == b"".join(messages)
        outbox.send(bytes(2**22))
        outbox.close()
