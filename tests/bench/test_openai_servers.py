"""Against stand-ins for other people's OpenAI servers, well and badly behaved."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

SMALL = ("--requests", 4, "--concurrency", 1, "--output-tokens", 6)


def event(document):
    return f"data: {json.dumps(document)}\n\n"


def text(piece, finish_reason=None):
    return event({"choices": [{"text": piece, "finish_reason": finish_reason}]})


def usage(count):
    return event({"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": count}})


def in_two_chunks(body):
    return 200, [text("a"), text("b", "length"), usage(body["max_tokens"]), "data: [DONE]\n\n"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/v1/models" or self.server.models is None:
            return self.send_error(404)
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.reply(*self.server.answer(body))

    def reply(self, status, content):
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            status, content = 401, {"error": {"message": "Bad key"}}
        whole = isinstance(content, dict)
        self.send_response(status)
        self.send_header("Content-Type", "application/json" if whole else "text/event-stream")
        self.end_headers()
        for piece in [json.dumps(content)] if whole else content:
            self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size = 64
        server.server_bind()
        server.server_activate()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.models, server.key, server.answer, server.bodies = ["m"], None, in_two_chunks, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/completions"])
def test_counts_the_usage_of_merged_chunks(bench, server, path):
    run = bench(server.url + path, *SMALL)
    assert run.status == 0
    assert (run.report["model"], run.report["counted_by"]) == ("m", "usage")
    assert (run.report["prompt_tokens"], run.report["output_tokens"]) == (28, 24)
    assert run.report["tokens_per_chunk"] == 3


def test_reads_events_however_they_are_cut_and_spelled(bench, server):
    def byte_by_byte(body):
        role = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        thought = event({"choices": [{"delta": {"reasoning_content": "Hm"}}], "usage": None})
        end = event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        events = ": ping\n\n" + role + thought + end + usage(body["max_tokens"])
        return 200, events.replace("\n", "\r\n").replace("data: ", "data:")

    server.answer = byte_by_byte
    run = bench(f"{server.url}/v1/chat/completions", *SMALL)
    assert server.bodies[-1]["messages"][0]["role"] == "user"
    assert (run.status, run.report["route"], run.report["tokens_per_chunk"]) == (0, "chat", 6)


def test_sends_further_fields_and_counts_the_chunks_of_a_call(bench, server):
    call = event(
        {"choices": [{"delta": {"tool_calls": [{"index": 0}]}, "finish_reason": "length"}]}
    )
    server.answer = lambda body: (200, [call, usage(body["max_tokens"])])
    run = bench(f"{server.url}/v1/chat/completions", *SMALL, "--extra-body", '{"tools": [1]}')
    assert (server.bodies[-1]["tools"], run.report["tokens_per_chunk"]) == ([1], 6)


def test_drops_the_fields_that_a_strict_server_refuses(bench, server):
    def strict(body):
        if "ignore_eos" in body:
            return 400, {"error": {"message": "Unrecognized argument: ignore_eos"}}
        return 200, [text("a", "stop"), usage(2)]

    server.answer = strict
    run = bench(server.url, *SMALL)
    assert (run.status, run.report["output_tokens"]) == (0, 8)
    assert "4 of 4 replies were shorter" in run.text


def test_without_usage_only_replies_of_the_forced_length_count(bench, server):
    server.answer = lambda _: (200, [text("a", "stop" if len(server.bodies) == 3 else "length")])
    run = bench(server.url, *SMALL)
    assert (run.status, run.report["counted_by"]) == (1, "forced_length")
    assert (run.report["prompt_tokens"], run.report["output_tokens"]) == (None, 18)
    assert "1 failed: the reply ended with 'stop' and no usage" in run.text
    assert "The server reports no usage" in run.text


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((503, {"detail": "Busy"}), "HTTP 503 from /v1/completions: Busy"),
        ((400, {"object": "error", "message": "[/red] \x1b[2J"}), "[/red]  [2J"),
        ((200, {"choices": []}), "application/json, not an event stream"),
        ((200, [text("a")]), "the stream ended with no finish reason"),
        ((200, [text("a", "abort"), usage(1)]), "the server ended the reply with 'abort'"),
        ((200, [text("a"), event({"error": {"message": "Lost"}})]), "error in the stream: Lost"),
        ((200, ["data: {oops\n\n"]), "an event is not an OpenAI chunk"),
    ],
)
def test_failures_are_counted_with_their_cause(bench, server, answer, cause):
    server.answer = lambda body: in_two_chunks(body) if len(server.bodies) % 2 else answer
    run = bench(server.url, *SMALL)
    assert (run.status, run.report["succeeded"], run.report["output_tokens"]) == (1, 2, 12)
    assert [failure["count"] for failure in run.report["failures"]] == [2]
    assert cause in run.text


def test_a_request_that_hangs_fails_after_the_timeout(bench, server):
    over = threading.Event()

    def hanging():
        over.wait(30)
        yield from ()

    server.answer = lambda body: (200, hanging()) if body["max_tokens"] > 2 else in_two_chunks(body)
    run = bench(server.url, "--requests", 2, "--timeout", 1)
    over.set()
    assert run.report["failures"] == [{"cause": "not finished within 1 s (--timeout)", "count": 2}]


@pytest.mark.parametrize(("flags", "together"), [(("--rate", 1000), 12), (("--concurrency", 3), 3)])
def test_a_rate_waits_for_no_reply_and_a_concurrency_does(bench, server, flags, together):
    all_arrived = threading.Barrier(together, timeout=20)

    def when_all_have_arrived(body):
        if body["max_tokens"] > 2:
            all_arrived.wait()
        return in_two_chunks(body)

    server.answer = when_all_have_arrived
    run = bench(server.url, "--requests", 12, *flags)
    assert (run.report["succeeded"], run.report["peak_in_flight"]) == (12, together)


def test_latency_counts_from_when_a_request_was_due(bench, server, monkeypatch):
    def stalling_prompts(*_, **__):
        yield "warm-up"
        time.sleep(0.3)
        yield "due at the start"

    monkeypatch.setattr("despina.bench.requests.random_prompts", stalling_prompts)
    run = bench(server.url, "--requests", 1, "--rate", 1)
    assert run.report["latency_ms"]["first_token"]["p50"] >= 300


def test_spread_lengths_after_a_shared_prefix(bench, server):
    flags = "--prompt-tokens", 20, "--output-tokens", 10, "--shared-prefix-tokens", 50
    run = bench(server.url, "--requests", 80, "--spread", 0.5, *flags)
    sent = [(each["prompt"].split(), each["max_tokens"]) for each in server.bodies[1:]]
    assert len({(*words[:50],) for words, _ in sent}) == 1 < len({words[50] for words, _ in sent})
    assert {count for _, count in sent} == {*range(5, 16)}
    assert {len(words) for words, _ in sent} == {*range(60, 81)}
    assert not [each for each in run.report["warnings"] if "shorter" in each]


def test_prompts_from_a_file(bench, server, tmp_path):
    lines = '{"prompt": "Größe", "id": 1}\r\n\r\n{"prompt": "b", "output_tokens": 3}'
    (path := tmp_path / "prompts.jsonl").write_text(lines, "utf-16")
    bench(server.url, *SMALL, "--prompts", path)
    sent = [(each["prompt"], each["max_tokens"]) for each in server.bodies[1:]]
    assert sent == [("Größe", 6), ("b", 3)] * 2
    path.write_text('{"prompt": "a"}\n{"text": "b"}')
    assert "line 2 of" in bench(server.url, "--prompts", path).text
    assert "--spread must be" in bench(server.url, "--spread", 2).text


def test_the_model_must_be_named_unless_there_is_just_one(bench, server):
    server.models = ["base", "adapter"]
    assert "lists base, adapter. Name the one to load with --model" in bench(server.url).text
    assert "lists base, adapter, and not bass" in bench(server.url, "--model", "bass").text
    server.models = None
    assert "HTTP 404 from /v1/models: Not Found. Check the URL" in bench(server.url).text
    assert bench(server.url, "--model", "base", *SMALL).status == 0
    assert server.bodies[-1]["model"] == "base"


def test_api_key(bench, server, monkeypatch):
    server.key = "sesame"
    assert "Bad key. Give a valid --api-key" in bench(server.url).text
    monkeypatch.setenv("DESPINA_API_KEY", "sesame")
    run = bench(server.url, *SMALL)
    assert run.status == 0
    assert "sesame" not in run.text + json.dumps(run.report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("http://{closed}", "connection refused. Check that the server is running"),
        ("grpc://{closed}", "Check that the server is running"),
        ("https://{open}", "TLS failed"),
        ("grpc://{open}", "an HTTP port needs http://"),
        ("{open}", "needs a scheme and a host"),
        ("http://127.0.0.1:99999", "The URL is malformed"),
        ("http://me:secret@{open}", "For a key, use --api-key"),
        ("grpc://{open}/ensemble", "To name a model, use --model"),
        ("http://{open} --rate 1 --concurrency 1", "Give one"),
        ("http://{open} --rate nan", "--rate must be a finite number above 0"),
        ("http://{open} --output-tokens 0", "--output-tokens must be from 1 to"),
        ("http://{open} --requests 4 --concurrency 5", "4 requests cannot keep 5 in flight"),
        ("http://{open} --api-key “key”", "--api-key holds a character"),
        ("http://{open} --json {folder}/missing/out.json", "--json cannot write"),
    ],
)
def test_a_run_that_cannot_start_says_why_in_one_line(bench, server, tmp_path, arguments, message):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{not_listening.getsockname()[1]}"
        places = {"open": f"127.0.0.1:{server.server_port}", "closed": closed, "folder": tmp_path}
        run = bench(*(word.format(**places) for word in arguments.split()))
    assert (run.status, run.report, server.bodies) == (1, None, [])
    (line,) = run.text.splitlines()
    assert message in line
