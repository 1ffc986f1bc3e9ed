"""Two ranks on each side: idle, abandoned, and killed."""

import asyncio
import itertools
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from clients import openai_client
from clusters import SMALL_PROMPT, assert_same_as_single, cluster_file, complete, tp
from servers import alive, assert_all_sleep, running_server, wait_until


@pytest.fixture(scope="module")
def cluster(qwen, tmp_path_factory):
    path = cluster_file(tmp_path_factory.mktemp("tp"), qwen, tp(2), tp(2), kv_cache_tokens=4096)
    with running_server(path) as server:
        yield server
        family = server.family()
        server.process.kill()
        wait_until(lambda: not any(map(alive, family)))
        assert "Traceback" not in server.output()


def test_it_answers_as_one_engine_does_and_then_sleeps(cluster, single):
    assert_same_as_single(cluster, single, SMALL_PROMPT[:5], SMALL_PROMPT)
    assert len(cluster.family()) == 5
    assert_all_sleep(cluster.family())
    assert complete(cluster, [4] * 50) == complete(single, [4] * 50)


def test_abandoned_streams_leave_no_block_behind(cluster, single):
    prompts = (random.Random(n).choices(range(3, 300), k=500) for n in itertools.count())

    async def abandon(client, after_s):
        body = {"prompt": next(prompts), "max_tokens": 500, "ignore_eos": True, "stream": True}
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.post(f"{cluster.url}/v1/completions", json=body), after_s)

    async def rounds():
        async with httpx.AsyncClient(timeout=60) as client:
            for number in range(5):
                kept = next(prompts)
                got, *_ = await asyncio.gather(
                    asyncio.to_thread(complete, cluster, kept),
                    *(abandon(client, 0.2 + 0.1 * number) for _ in range(32)),
                )
                assert got == complete(single, kept)

    asyncio.run(rounds())
    cluster.wait_until_idle()


def test_a_stranger_is_turned_away(cluster, single):
    ports = [each.laddr for each in cluster.rank("context-0").net_connections() if not each.raddr]
    greeted = 0
    for address in ports:
        with socket.create_connection(address, timeout=0.5) as stranger:
            try:
                greeting = stranger.recv(64)
            except TimeoutError:
                continue  # It is one of torch.distributed's.
            greeted += 1
            stranger.sendall(greeting + bytes(32))
            stranger.settimeout(20)
            assert len(b"".join(iter(lambda: stranger.recv(99), b""))) == 32
    assert greeted == 1
    assert complete(cluster, [5] * 50) == complete(single, [5] * 50)


@contextmanager
def under_load(server, single):
    """Gives the errors. Every answer that does come must be right."""
    prompts = [random.Random(n).choices(range(3, 300), k=200) for n in range(24)]
    wanted = [complete(single, prompt, 20) for prompt in prompts]
    over, errors, answers = threading.Event(), [], []

    def ask(first):
        for index in itertools.cycle(range(first, len(prompts), 3)):
            if over.wait(0.05):
                return
            try:
                answers.append(complete(server, prompts[index], 20, stream=True) == wanted[index])
            except openai.APIError as error:
                errors.append(error.message)
                over.wait(0.5)

    with ThreadPoolExecutor() as threads:
        users = [threads.submit(ask, first) for first in range(3)]
        try:
            wait_until(lambda: len(answers) > 2)
            yield errors
        finally:
            over.set()
    assert [each.result() for each in users] and all(answers)


@pytest.mark.parametrize(
    "victim", ["context-0", "context-0 rank 1", "generation-0", "generation-0 rank 1"]
)
def test_a_killed_rank_is_brought_back(cluster, single, victim):
    worker = victim.split()[0]
    with under_load(cluster, single) as errors:
        cluster.rank(victim).kill()
        wait_until(lambda: not cluster.metric("despina_worker_ready", worker=worker), 5)
        assert not cluster.is_ready()
    assert all("engine has stopped" in each for each in errors)
    assert not (errors and worker == "context-0")  # The decode side reads the prompts meanwhile.
    wait_until(cluster.is_ready, 120)
    cluster.wait_until_idle()
    before, prompt = cluster.metric("despina_worker_handoffs_total"), [len(victim)] * 90
    assert complete(cluster, prompt) == complete(single, prompt)
    assert cluster.metric("despina_worker_handoffs_total") == before + 1
    assert len(cluster.family()) == 5
    mapped = [each.path for each in cluster.rank("generation-0").memory_maps()]
    assert sum("despina-kv" in path for path in mapped) == 2  # The dead one's memory is let go.


def test_replicas_share_prompts_by_prefix_and_cover_for_each_other(qwen, single):
    def computed():
        name = "despina_worker_prompt_tokens_total"
        return sorted(server.metric(name, worker=f"engine-{index}") for index in range(2))

    with running_server(qwen, "--replicas", 2) as server:
        for prompt in ([3] * 65, [4] * 65, [4] * 64 + [5], [4] * 64 + [6]):
            complete(server, prompt)
        assert computed() == [65, 67]
        stopped = server.rank("engine-1")
        stopped.suspend()
        with ThreadPoolExecutor() as threads:
            moved = threads.submit(complete, server, [4] * 65)
            stream = openai_client(server).completions.create(
                model="", prompt=[3] * 65, stream=True
            )
            next(stream), stream.close()
            assert not moved.done()
            stopped.kill()
            assert moved.result() == complete(single, [4] * 65)
        assert server.is_ready()
