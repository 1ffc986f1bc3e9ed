"""HTTP as clients of every kind speak it, byte by byte."""

import gzip
import json
import socket
import zlib
from http.client import HTTPResponse
from pathlib import Path

import pytest
from servers import running_triton

from despina.api.settings import MAX_BODY_BYTES

TENSOR = {"name": "IN_FP32", "datatype": "FP32", "shape": [1, 2], "data": [1.5, 2]}
BODY = json.dumps({"inputs": [TENSOR], "outputs": [{"name": "OUT_FP32"}]}).encode()


@pytest.fixture(scope="module")
def server():
    models = Path(__file__).parents[2] / "conformance/models"
    loaded = ["--model-control-mode=explicit", "--load-model=identity", "--load-model=repeater"]
    with running_triton(models, *loaded) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture
def wire(server):
    host, port = server.http.rsplit(":", 1)
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        yield connection


def head(*fields, route="identity/infer", version="1.1"):
    line = f"POST /v2/models/{route} HTTP/{version}"
    return "\r\n".join([line, "Host: a", *fields, "", ""]).encode()


def post(body, *fields, **line):
    return head(f"Content-Length: {len(body)}", *fields, **line) + body


def reply(wire):
    response = HTTPResponse(wire)
    response.begin()
    return response.status, response.read()


def echoed(wire):
    status, body = reply(wire)
    return status == 200 and json.loads(body)["outputs"][0]["data"] == [1.5, 2]


def until_closed(wire):
    return b"".join(iter(lambda: wire.recv(2**16), b""))


@pytest.mark.parametrize(
    "request_bytes",
    [
        post(BODY, route="identity/infer?ignored=1"),
        post(BODY, route="%69dentity/infer"),
        post(BODY, "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AA"),
        post(gzip.compress(BODY), "CONTENT-ENCODING: GZIP"),
        post(zlib.compress(BODY, wbits=-15), "Content-Encoding: deflate"),
        post(BODY, "Connection: keep-alive", version="1.0"),
        head("Transfer-Encoding: chunked") + b"%x\r\n%b\r\n0\r\nA: b\r\n\r\n" % (len(BODY), BODY),
    ],
    ids=["query", "escaped", "upgrade", "gzip", "bare deflate", "1.0", "chunked"],
)
def test_a_request_is_read_whole_or_in_pieces(wire, request_bytes):
    wire.sendall(request_bytes)
    assert echoed(wire)
    wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in request_bytes:
        wire.sendall(bytes([byte]))
    assert echoed(wire)


def test_requests_sent_ahead_are_answered_in_order(wire):
    last = b"HEAD /v2 HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
    wire.sendall(post(BODY) + post(b"{") + last)
    replies = until_closed(wire).split(b"HTTP/1.1 ")[1:]
    assert [each[:3] for each in replies] == [b"200", b"400", b"200"]
    assert replies[-1].endswith(b"\r\n\r\n")


def test_a_client_that_asks_leave_to_send_gets_it(wire):
    wire.sendall(head(f"Content-Length: {len(BODY)}", "Expect: 100-continue"))
    assert wire.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.sendall(BODY)
    assert echoed(wire)


def test_events_reach_an_old_client_without_chunks(wire):
    wire.sendall(post(b'{"VALUES": [7, 8]}', route="repeater/generate_stream", version="1.0"))
    *events, rest = until_closed(wire).partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert [json.loads(each[6:])["VALUE"] for each in events] == [7, 8] and not rest


def test_a_large_body_is_refused_before_it_is_sent(wire):
    wire.sendall(head(f"Content-Length: {MAX_BODY_BYTES + 1}"))
    assert reply(wire)[0] == 413
    wire.sendall(bytes(MAX_BODY_BYTES + 1) + post(BODY))
    assert echoed(wire)


def test_a_413_reaches_a_client_that_sends_all_and_closes(wire):
    wire.sendall(post(bytes(MAX_BODY_BYTES + 1), "Connection: close"))
    assert until_closed(wire).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("request_bytes", "status", "words"),
    [
        (post(gzip.compress(bytes(2**26 + 1), 1), "Content-Encoding: gzip"), 413, "over"),
        (post(gzip.compress(BODY)[:-9], "Content-Encoding: gzip"), 400, "cut short"),
        (post(BODY, "Content-Encoding: br"), 400, "gzip or deflate"),
    ],
    ids=["inflates", "truncated", "brotli"],
)
def test_a_bad_request_is_told_why(wire, request_bytes, status, words):
    wire.sendall(request_bytes)
    got, body = reply(wire)
    assert got == status and words in json.loads(body)["error"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        head("Content-Length: 1", "Content-Length: 2"),
        head("Cookie: " + "a" * (2**16 + 1)),
        head("Transfer-Encoding: chunked") + b"no size\r\n",
    ],
    ids=["http2", "two lengths", "long header", "bad chunk"],
)
def test_what_is_not_http_gets_a_400(wire, request_bytes):
    wire.sendall(request_bytes)
    assert reply(wire)[0] == 400
