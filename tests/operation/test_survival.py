"""Overload, limits, stalled clients, hangs and shutting down."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import time
import zlib
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import AsyncMock

import numpy as np
import openai
import psutil
import pytest
import tritonclient.grpc as grpc
from clients import RefusedError, grpc_stream, inputs, openai_client, text
from repositories import DECOUPLED, ROOT, python_model
from servers import alive, despina, running_server, wait_until, web

from despina.api.limits import MAX_BYTES_IN_FLIGHT, SMALL_REQUEST_BYTES, Reservation
from despina.cluster.routing.watchdog import Backoff
from despina.errors import Overloaded

LIMITS = "--max-batch-size=2 --max-queue-size=1 --max-body-bytes=20000000 --client-timeout=1"


@pytest.fixture(scope="module")
def limited(endless):
    with running_server(endless, *LIMITS.split(), "--watchdog-seconds=1.5") as running:
        yield running


def endless_stream(server, **options):
    create = openai_client(server).completions.create
    return create(
        model="any", prompt=" ab", stream=True, extra_body={"ignore_eos": True}, **options
    )


def connect(address):
    return socket.create_connection(tuple(address.rsplit(":", 1)), timeout=20)


def test_a_full_queue_refuses_at_once(limited):
    with ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(endless_stream(limited))
        with pytest.raises(openai.RateLimitError, match="Maximum queue size of 1") as refused:
            endless_stream(limited)
        assert refused.value.response.headers["retry-after"] == "1"
        reply = web.post(f"{limited.url}/v2/models/ensemble/generate", json={"text_input": " ab"})
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        with pytest.raises(RefusedError, match="Maximum queue size"):
            text(limited, "grpc stream", " ab", 2)
        assert limited.is_ready()
    limited.wait_until_idle()
    assert text(limited, "openai", " ab", 2)


TENSOR = {"name": "text_input", "datatype": "BYTES", "data": ["a"]}
IDS, LONG = {"input_ids": [1], "request_output_len": 1}, [1] * (2**20 + 1)


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("v1/completions", b'{"prompt":' + b"[" * 129 + b"]" * 129 + b"}", "the limit is 128"),
        ("v2/models/ensemble/infer", b'{"inputs":' + b"[" * 10**6, "the limit is 128"),
        ("v1/completions", b'{"prompt":[' + b"[]," * 2**21 + b"[]]}", "over 2097152 arrays"),
        ("v1/completions", bytes(20000001), "over 20000000 bytes"),
        ("v1/completions", {"prompt": "a", "n": 1025}, "n must be from 1 to 1024"),
        ("v1/completions", {"prompt": "a", "n": 4}, "n is over 3"),
        ("v1/completions", {"prompt": "a", "stop": ["a"] * 257}, "the limit is 256"),
        ("v1/completions", b'{"prompt":[' + b"1," * 2**22 + b"1]}", "over 4194304 values"),
        ("v1/completions", {"prompt": [[1]] * 4000, "stop_token_ids": [1] * 300}, "is 1048576"),
        ("v2/models/tensorrt_llm/generate", IDS | {"draft_input_ids": LONG}, "is 1048576"),
        ("v2/models/tensorrt_llm/generate", IDS | {"input_ids": LONG}, "input_ids has 1048577"),
        ("v2/models/ensemble/infer", {"inputs": [TENSOR | {"shape": [2**20] * 2}]}, "below 2**31"),
        ("v2/models/ensemble/infer", {"inputs": [TENSOR | {"shape": [1] * 33}]}, "the limit is 32"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_each_limit_is_named(limited, route, body, message):
    content = body if isinstance(body, bytes) else json.dumps(body)
    reply = web.post(f"{limited.url}/{route}", content=content)
    assert reply.status_code in (400, 413) and message in reply.text


def test_brackets_in_strings_are_not_nesting(limited):
    body = {"prompt": '[{\\"\\' * 200 + " ab", "max_tokens": 1}
    assert web.post(f"{limited.url}/v1/completions", json=body).status_code == 200


def test_decompression_is_limited(limited):
    packed, headers = zlib.compress(bytes(10**8)), {"Content-Encoding": "deflate"}
    assert (
        web.post(f"{limited.url}/v1/completions", content=packed, headers=headers).status_code
        == 413
    )
    given = inputs(grpc, input_ids=np.zeros((1, 10**7), np.int32))
    client = grpc.InferenceServerClient(limited.grpc)
    with client, pytest.raises(grpc.InferenceServerException, match="inflates to over 20000000"):
        client.infer("tensorrt_llm", given, compression_algorithm="gzip")


def test_large_requests_leave_room_for_small_ones():
    with Reservation() as large, Reservation() as other:
        large.add(MAX_BYTES_IN_FLIGHT // 8 * 7)
        other.add(SMALL_REQUEST_BYTES)
        with pytest.raises(Overloaded, match="Unanswered requests would hold over"):
            other.add(1)
    with Reservation() as later:
        later.add(MAX_BYTES_IN_FLIGHT // 8 * 7)  # So the others hold nothing now.


def test_restarts_pause_for_ever_longer(monkeypatch):
    async def restart_often():
        backoff = Backoff()
        for _ in range(9):
            await backoff.pause()
        backoff.reset()
        await backoff.pause()

    monkeypatch.setattr(asyncio, "sleep", sleep := AsyncMock())
    asyncio.run(restart_often())
    pauses = [call.args[0] for call in sleep.await_args_list]
    assert pauses == [0, 0.25, 0.75, 1.75, 3.75, 7.75, 15.75, 30, 30, 0]


def test_stalled_clients_are_cut_and_idle_ones_are_not(limited):
    beginnings = [
        b"",
        b"POST /v1/comp",
        b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{",
    ]
    stalled = [connect(limited.http) for _ in beginnings] + [connect(limited.grpc)]
    for each, beginning in zip(stalled, beginnings, strict=False):
        each.sendall(beginning)
    with connect(limited.http) as idle, grpc_stream(limited) as stream:
        for turn in range(2):
            idle.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
            assert idle.recv(999).startswith(b"HTTP/1.1 200")
            stream.send("ensemble", text_input=" ab", max_tokens=1)
            assert stream.until_final()
            for each in stalled * (not turn):
                with each:
                    while each.recv(999):
                        pass
            time.sleep(1.2 * (not turn))


def test_a_client_that_never_reads_harms_nobody(limited):
    body = json.dumps({"prompt": " ab", "stream": True, "logprobs": 20, "ignore_eos": True})
    with connect(limited.http) as deaf:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        deaf.sendall((head + body).encode())
        assert text(limited, "openai stream", " ab", 20)
        wait_until(lambda: not limited.metric("despina_worker_running"), 90)
        assert limited.metric("despina_generated_tokens_total") < 90000  # It was cut short.


@pytest.mark.parametrize("busy", [True, False])
def test_a_hung_engine_is_reported_and_restarted(limited, busy):
    before, logged = text(limited, "openai", " ab", 8), len(limited.output())
    stream = endless_stream(limited) if busy else None
    (engine := limited.rank("engine-0")).suspend()
    if stream:
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(stream)
    else:
        wait_until(lambda: not limited.is_ready())
    wait_until(limited.is_ready, 60)
    assert not alive(engine) and text(limited, "openai", " ab", 8) == before
    log = limited.output()[logged:]
    assert "no progress for 1.5 s" in log and "service.py" in log


SETTINGS, GOAWAY = 4, 7
HTTP2_OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, SETTINGS, 0, 0, 0, 0, 0])


def http2_frame_kinds(connection):
    with connection.makefile("rb") as incoming:
        while head := incoming.read(9):
            incoming.read(int.from_bytes(head[:3]))
            yield head[3]


def test_sigterm_lets_streams_finish_and_takes_no_more(endless):
    with running_server(endless) as server, grpc_stream(server) as triton:
        stream = endless_stream(server, max_tokens=2000, stream_options={"include_usage": True})
        triton.send("tensorrt_llm", input_ids=[5], request_output_len=2000, streaming=True)
        next(stream), triton.receive()
        (engine := server.rank("engine-0")).suspend()
        with connect(server.grpc) as pooled:
            pooled.sendall(HTTP2_OPENING)
            kinds = http2_frame_kinds(pooled)
            assert next(kinds) == SETTINGS
            server.process.terminate()
            assert GOAWAY in kinds
        with connect(server.http) as pooled:
            pooled.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
            reply = pooled.makefile("rb").read()  # Until the server closes the connection.
        assert reply.startswith(b"HTTP/1.1 503") and b"\r\nConnection: close\r\n" in reply
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            endless_stream(server)
        engine.resume()
        assert list(stream)[-1].usage.completion_tokens == 2000 and triton.until_final()
        assert server.process.wait(20) == 0


FLOOD = """
def execute(self, requests):
    sender = requests[0].get_response_sender()
    while not sender.is_cancelled():
        sender.send(reply(y=np.zeros(2**18, np.float32)))
    sender.send(flags=FINAL)
    pb.Logger.log_warn("It was cancelled.")
"""


def test_unread_responses_are_bounded_and_sigkill_leaves_nothing(tmp_path):
    python_model(tmp_path, "flood", "x INT32", "y FP32", FLOOD, DECOUPLED)
    with running_server(tmp_path) as server, connect(server.http) as deaf:
        deaf.sendall(
            b"POST /v2/models/flood/generate_stream HTTP/1.1\r\n"
            b'Host: a\r\nContent-Length: 7\r\n\r\n{"x":1}'
        )
        server.wait_for_output("It was cancelled.")
        family = server.family()
        named = {x.path for each in family for x in each.memory_maps() + each.open_files()}
        assert not [path for path in named if Path(path).is_relative_to("/dev/shm")]
        server.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(alive, family)))
        assert len(family) == 3 and not psutil.wait_procs(family[:1], 5)[1]


@pytest.mark.parametrize("kind", ["cluster", "repository"])
def test_a_short_soak(kind, endless, tmp_path):
    target = tmp_path / ("cluster.yaml" if kind == "cluster" else "models")
    if kind == "cluster":
        target.write_text(f"model: {endless}\ncontext_servers: {{}}\ngeneration_servers: {{}}\n")
    else:
        assert despina("init", endless, target).returncode == 0
    script = [sys.executable, ROOT / "benchmarks/soak.py", "--seconds=16", "--kills=2", "--users=4"]
    flags = ["--", target, "--device=cpu", "--kv-cache-tokens=1024"]
    done = subprocess.run([*script, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["workers killed"] == 2 and min(report["answered"], report["cancelled"]) > 10
