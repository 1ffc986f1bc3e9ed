"""Beneath NVIDIA Dynamo and behind vLLM's router. Each runs where its package is installed."""

import json
import re
import sys
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import islice
from operator import sub
from types import SimpleNamespace

import openai
import pytest
from clients import openai_client
from repositories import ROOT
from servers import Server, free_ports, refusal, running_server, started_server, wait_until, web

needs_dynamo = pytest.mark.skipif(not find_spec("dynamo"), reason="needs the extra dynamo")
CHAT = [{"role": "user", "content": "Hello!"}]


@contextmanager
def dynamo_fleet(checkpoint, *flags):
    (port,), program = free_ports(1), [sys.executable, ROOT / "examples/dynamo_fleet.py"]
    flags += f"--port={port}", "--device=cpu", "--metrics-port=0", "--served-model-name=tiny"
    quick = {"DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0"}
    with started_server(checkpoint, *flags, command=None, program=program, env=quick) as fleet:
        fleet.http = f"127.0.0.1:{port}"
        wait_until(lambda: fleet.output().count("Metrics are at") == 2, 200)
        fleet.workers = [
            *map(worker_at, re.findall(r"Metrics are at http://(\S+)/", fleet.output()))
        ]
        wait_until(lambda: len(generating_instances(fleet)) == 2 and answers(fleet), 60)
        yield fleet


def worker_at(address):
    worker = Server(None, None)
    worker.metrics = address
    return worker


def process_of(fleet, worker):
    port = int(worker.metrics.rpartition(":")[2])
    return next(x for x in fleet.family() if port in [c.laddr.port for c in x.net_connections()])


def generating_instances(fleet):
    instances = web.get(f"{fleet.url}/health").json().get("instances", [])
    return [each for each in instances if each["endpoint"] == "generate"]


def answers(fleet):
    body = {"model": "tiny", "prompt": [7], "max_tokens": 1}
    return web.post(f"{fleet.url}/v1/completions", json=body).is_success


def chat(server, **options):
    asked = {"model": "tiny", "messages": CHAT, "max_tokens": 8, "temperature": 0} | options
    return openai_client(server).chat.completions.create(**asked)


def text_of(server, prompt, max_tokens=8):
    asked = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    return openai_client(server).completions.create(**asked).choices[0].text


def counts(fleet, name):
    return [each.metric(name) for each in fleet.workers]


def busy_worker(fleet):
    return max(fleet.workers, key=lambda each: each.metric("vllm:num_requests_running"))


@pytest.fixture(scope="module")
def fleet(tiny_checkpoint):
    with dynamo_fleet(tiny_checkpoint) as running:
        yield running


@needs_dynamo
def test_dynamo_gives_a_lone_servers_answers(fleet, tiny_server):
    ours, theirs = (chat(each, logprobs=True, top_logprobs=2) for each in (tiny_server, fleet))
    assert theirs.choices[0].message.content == ours.choices[0].message.content
    assert theirs.usage.total_tokens == ours.usage.total_tokens
    values = [[x.logprob for x in each.choices[0].logprobs.content] for each in (ours, theirs)]
    assert values[1] == pytest.approx(values[0])
    pieces = (
        each.choices[0].delta.content or "" for each in chat(fleet, stream=True) if each.choices
    )
    assert "".join(pieces) == ours.choices[0].message.content
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema |= {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    reply = chat(fleet, response_format=form, max_tokens=200)
    assert json.loads(reply.choices[0].message.content) == {"a": 1}


@needs_dynamo
def test_a_workers_refusal_reaches_the_client(fleet):
    with pytest.raises(openai.BadRequestError, match="99999"):
        chat(fleet, extra_body={"stop_token_ids": [99999]})


@needs_dynamo
def test_a_repeated_prefix_goes_to_the_worker_that_holds_it(fleet):
    def hits():
        return sum(counts(fleet, "vllm:prefix_cache_hits_total"))

    prefixes, before = [[number + 9] * 320 for number in range(6)], hits()
    for prefix in prefixes:
        text_of(fleet, [*prefix, 3], 20)
    for prefix in prefixes:
        text_of(fleet, [*prefix, 4])
    wait_until(lambda: hits() - before == 6 * 320, 5)


@needs_dynamo
def test_a_client_that_leaves_ends_its_request(fleet):
    before = sum(counts(fleet, "vllm:generation_tokens_total"))
    with chat(fleet, stream=True, max_tokens=8000, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    for worker in fleet.workers:
        worker.wait_until_idle()
    assert sum(counts(fleet, "vllm:generation_tokens_total")) - before < 8000


@needs_dynamo
def test_a_killed_workers_stream_moves_to_the_other_which_then_drains(fleet, tiny_server):
    long = {"max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    expected = chat(tiny_server, **long).choices[0].message.content
    for end in ("kill", "terminate"):
        stream = chat(fleet, stream=True, **long)
        pieces = (each.choices[0].delta.content or "" for each in stream if each.choices)
        begun = "".join(islice(pieces, 3))
        fleet.workers.remove(victim := busy_worker(fleet))
        assert victim.metric("vllm:num_requests_running") == 1
        getattr(process_of(fleet, victim), end)()
        assert begun + "".join(pieces) == expected


@needs_dynamo
def test_prefill_and_decode_as_two_roles(tiny_checkpoint, tiny_server):
    with dynamo_fleet(tiny_checkpoint, "--disaggregated") as fleet:
        prompt, before = [*range(100, 400)], counts(fleet, "despina_prompt_tokens_total")
        assert text_of(fleet, prompt) == text_of(tiny_server, prompt)
        assert sorted(map(sub, counts(fleet, "despina_prompt_tokens_total"), before)) == [1, 300]
        for worker in fleet.workers:
            worker.wait_until_idle()


def test_without_the_extra_the_error_names_it():
    hidden = "import sys; sys.modules['dynamo'] = None; from despina.cli import main; main()"
    program = [sys.executable, "-c", hidden, "dynamo"]
    assert "extra dynamo" in refusal("any", command=None, program=program)


@pytest.mark.skipif(not find_spec("vllm_router"), reason="needs vllm-router")
def test_vllms_router_balances_two_servers(tiny_checkpoint, tiny_server):
    port, metrics_port = free_ports(2)
    router = SimpleNamespace(url=f"http://127.0.0.1:{port}")
    with ExitStack() as stack:
        serve = "serve", tiny_checkpoint, "--served-model-name=tiny"
        workers = [stack.enter_context(running_server(*serve, command="vllm")) for _ in range(2)]
        flags = f"--port={port}", f"--prometheus-port={metrics_port}", "--policy=round_robin"
        flags += "--host=127.0.0.1", "--prometheus-host=127.0.0.1", "--worker-urls"
        program = [sys.executable, "-m", "vllm_router.launch_router"]
        urls = [each.url for each in workers]
        running = stack.enter_context(started_server(*flags, *urls, command=None, program=program))
        wait_until(lambda: port in [x.laddr.port for x in running.family()[0].net_connections()])
        texts = {chat(router).choices[0].message.content for _ in range(4)}
        assert texts == {chat(tiny_server).choices[0].message.content}
        assert [each.metric("vllm:request_success_total") for each in workers] == [2, 2]
