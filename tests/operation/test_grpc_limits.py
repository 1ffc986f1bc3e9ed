"""What one gRPC client can make the server hold."""

import socket
import sys
import threading
from contextlib import ExitStack, suppress

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from repositories import python_model
from servers import running_server, wait_until, web
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.api.kserve import grpc_parsing
from despina.errors import InvalidRequest

ECHO = """
def execute(self, requests):
    return [reply(y=pb.get_input_tensor_by_name(each, "x").as_numpy()) for each in requests]
"""
STUCK = """
def execute(self, requests):
    __import__("time").sleep(600)
"""


# The real limits take gigabytes to reach.
SMALL_LIMITS = """
from despina.api import limits
from despina.api.grpc import calls, http2
from despina.cli import main
limits.MAX_BYTES_IN_FLIGHT, calls.MAX_BACKLOG_BYTES, http2.MAX_CONNECTIONS = 2**28, 2**24, 4
main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    python_model(models, "echo", "x INT32", "y INT32", ECHO)
    python_model(models, "stuck", "x INT32", "y INT32", STUCK)
    program = [sys.executable, "-c", SMALL_LIMITS, "serve"]
    with running_server(models, "--drain-seconds=0", program=program) as running:
        yield running


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def zeros(model, count, *, raw=True):
    request = service_pb2.ModelInferRequest(model_name=model)
    tensor = request.inputs.add(name="x", datatype="INT32", shape=[count])
    if raw:
        request.raw_input_contents.append(bytes(4 * count))
    else:
        tensor.contents.int_contents.extend(bytes(count))
    return request


def test_typed_contents_are_limited(stub):
    with pytest.raises(grpc.RpcError, match=r"over 16777216 values.*raw_input_contents"):
        stub.ModelInfer(zeros("echo", 2**24 + 1, raw=False))
    assert stub.ModelInfer(zeros("echo", 2, raw=False)).raw_output_contents == [bytes(8)]


def test_fields_are_counted_before_they_are_parsed(stub):
    request = zeros("echo", 1, raw=False)
    request.inputs[0].contents.bytes_contents.extend([b""] * 2**16)
    with pytest.raises(grpc.RpcError, match="over 65536 fields"):
        stub.ModelInfer(request)


@pytest.mark.parametrize(
    ("field", "value"), [("int64_contents", -1), ("fp32_contents", 0), ("fp64_contents", 0)]
)
def test_values_are_counted_whatever_their_size(monkeypatch, field, value):
    monkeypatch.setattr(grpc_parsing, "MAX_PACKED_VALUES", 300000)
    request = service_pb2.ModelInferRequest(parameters={"a": {"double_param": 1}})
    (values := getattr(request.inputs.add().contents, field)).extend([value] * 300000)
    assert grpc_parsing.parsed(type(request), request.SerializeToString()) == request
    values.append(value)
    with pytest.raises(InvalidRequest, match="over 300000 values"):
        grpc_parsing.parsed(type(request), request.SerializeToString())


@settings(derandomize=True, deadline=None, database=None)
@given(st.binary(max_size=24))
def test_a_large_message_with_any_ending_is_parsed_or_refused(ending):
    data = zeros("echo", 2**16).SerializeToString() + ending
    with suppress(InvalidRequest):
        request = grpc_parsing.parsed(service_pb2.ModelInferRequest, data)
        assert request.raw_input_contents[0] == bytes(2**18)


def test_a_stream_that_sends_and_never_reads_is_ended(stub):
    all_sent = threading.Event()

    def requests():
        try:
            yield from [zeros("echo", 2**18)] * 1000
        finally:
            all_sent.set()

    responses = stub.ModelStreamInfer(requests())
    assert all_sent.wait(60)
    with pytest.raises(grpc.RpcError, match="Too many requests wait on this stream"):
        for _ in responses:
            pass
    assert stub.ModelInfer(zeros("echo", 2)).raw_output_contents == [bytes(8)]


def test_small_messages_count_towards_the_bytes_in_flight(server, stub):
    def status_over_http():
        url = f"{server.url}/v2/models/echo/generate"
        return web.post(url, content=b'{"x": 1}'.ljust(2**20)).status_code

    calls = [stub.ModelInfer.future(zeros("stuck", 2**17)) for _ in range(513)]  # 512 KiB each.
    wait_until(lambda: any(call.done() for call in calls))
    refused = next(call for call in calls if call.done())
    assert "Unanswered requests would hold over" in refused.details()
    while status_over_http() != 503:  # Those that were refused halfway may have left some room.
        calls.append(stub.ModelInfer.future(zeros("stuck", 2**17)))
        assert len(calls) < 1000
    assert server.is_ready()
    for call in calls:
        call.cancel()
    wait_until(lambda: status_over_http() == 200)


def test_connections_are_limited(server, stub):
    with ExitStack() as stack:
        for _ in range(5):
            last = stack.enter_context(socket.create_connection(tuple(server.grpc.split(":")), 10))
        assert last.makefile("rb").read().endswith((11).to_bytes(4))  # ENHANCE_YOUR_CALM


def test_a_python_models_queue_is_bounded_by_default(stub):
    responses = stub.ModelStreamInfer(iter([zeros("stuck", 1)] * 17000), timeout=60)
    assert "16384 requests wait for model 'stuck'" in next(responses).error_message
    responses.cancel()
