"""A worker's restart loop, its watchdog at start, and its way of sending, each without a model."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager
from functools import partial

import pytest

from despina.cluster.config.plan import WorkerPlan
from despina.cluster.launch import follower, stalls
from despina.cluster.launch.processes import local_engine, run_follower
from despina.cluster.launch.rendezvous import Rendezvous
from despina.cluster.launch.tasks import Task
from despina.cluster.routing.worker import Worker
from despina.engine.rank.outbox import Outbox
from despina.errors import StartupError
from despina.protocol.latency import Latencies
from despina.protocol.messages import Address, RankSpec
from despina.protocol.peers import Channel
from despina.protocol.settings import EngineSettings
from despina.system.logs import current_logging


def test_restarts_go_on_after_any_error():
    faults = [None, RuntimeError("can't start new thread"), MemoryError(), None]

    class Client:
        cause, control = "", None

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


# A rank's process, whose name is what it does. It is run in Python's place.
RANK = """
import json, os, signal, sys, time
import msgspec

def tell(*message):
    body = msgspec.msgpack.encode(message)
    os.write(int(sys.argv[-2]), len(body).to_bytes(4, "little") + body)

def read_slowly():
    for _ in range(20):
        open("/dev/zero", "rb").read(2**20)
        time.sleep(0.1)

def spin():  # As in a collective of NCCL's.
    while True:
        sum(range(1000)), time.sleep(0.001)

signal.signal(signal.SIGUSR1, signal.SIG_IGN)
tell("Progress", "Loading weights", 1, 2)
exec(json.loads(sys.argv[-3])["name"])
"""
LOADED = "tell('Progress', 'Loading weights', 2, 2); spin()"


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([LOADED, "time.sleep(99)", LOADED], 'Rank 1 made no .* 1 s, .*"Loading weights, 1 of 2"'),
        ([LOADED, LOADED], "Ranks 0, 1 made no progress .* NCCL_DEBUG"),
        ([LOADED, "read_slowly(); tell('Failed', 'It got to its end.')"], "It got to its end"),
    ],
)
def test_a_start_that_hangs_names_the_rank(monkeypatch, tmp_path, ranks, message):
    """Rank 1 is run by another task, and any others by the leader's."""
    (program := tmp_path / "rank").write_text(f"#!{sys.executable}{RANK}")
    program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(stalls, "LEAST_TIMEOUT_S", 0)
    monkeypatch.setattr(follower, "locate", lambda *_, **__: tmp_path)
    monkeypatch.setattr(follower, "read_config", lambda *_: None)
    monkeypatch.setattr(follower, "with_task_placement", lambda settings, *_: settings)
    settings, host = EngineSettings(watchdog_seconds=1), "127.0.0.1"
    leader, remote, *local = (
        RankSpec(name=name, checkpoint="", settings=settings, logging=current_logging(), rank=rank)
        for rank, name in enumerate(ranks)
    )

    async def start():
        rendezvous = Rendezvous(host, 0)
        followers = [partial(rendezvous.run_follower, remote)]
        followers += [lambda _, report, x=x: run_follower(x, host, report) for x in local]
        task = Task(rank=1, size=2, local_rank=1, local_size=2, job="")
        other_task = asyncio.create_task(follower.follow(task, Address(host, rendezvous.port), 1))
        try:
            with rendezvous.open():
                async with asyncio.timeout(30), local_engine(leader, followers, host, host, print):
                    pass
        finally:
            await other_task

    with pytest.raises(StartupError, match=message):
        asyncio.run(start())
