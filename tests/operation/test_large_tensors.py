"""Large tensors: read and written in pieces, without copies, and freed without a collection."""

import asyncio
import json
import socket
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import grpc
import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from repositories import python_model
from servers import running_server, wait_until, web
from tritonclient.grpc import service_pb2, service_pb2_grpc

from despina.api import bodies
from despina.api.grpc.calls import Call
from despina.api.kserve import tensor_formats
from despina.api.settings import ApiSettings
from despina.errors import InvalidRequest
from despina.protocol import tensors

ECHO = """
def execute(self, requests):
    x = given(requests[0], "x")
    if x.dtype != object and x.flat[0] == -1:
        raise ValueError("as asked")
    if x.dtype != object and x.flat[0] == -2:
        print("stuck", flush=True)
        while not requests[0].is_cancelled():
            time.sleep(0.05)
    return [reply(y=x, first=x.ravel()[:1])]
"""
NO_COLLECTOR = """
import gc
from despina.cli import main
gc.disable()
gc.collect = None
main()
"""
COUNT = 10**7  # 40 MB.
# glibc then gives large blocks back as they are freed. Left alone, it keeps some of up to 32 MB.
EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**17)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    python_model(root, "echo", "x FP32", "y FP32, first FP32 1", ECHO)
    python_model(root, "rows", "x FP32 -1 2", "y FP32 -1 2", ECHO, "max_batch_size: 4")
    python_model(root, "matrix", "x FP32 -1 -1", "y FP32 -1 -1", ECHO)
    python_model(root, "text", "x STRING 1", "y STRING 1", ECHO)
    python_model(root, "pair", "x FP32, z FP32", "y FP32", ECHO)
    program = [sys.executable, "-c", NO_COLLECTOR, "serve"]
    with running_server(root, program=program, env=EXACT_MEMORY) as running:
        yield running


@pytest.fixture(scope="module")
def stub(server):
    with grpc.insecure_channel(server.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def message(x):
    inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
    return service_pb2.ModelInferRequest(
        model_name="echo", inputs=inputs, raw_input_contents=[x.tobytes()]
    )


def post_bare(server, model, body):
    """The reply, and if it is no error its JSON and the bytes after that."""
    headers = {"Inference-Header-Content-Length": "0", "Accept-Encoding": "identity"}
    reply = web.post(f"{server.url}/v2/models/{model}/infer", content=body, headers=headers)
    length = int(reply.headers.get("Inference-Header-Content-Length", len(reply.content)))
    return json.loads(reply.content[:length]), reply.content[length:]


def peak_bytes(server):
    with Path(f"/proc/{server.process.pid}/status").open() as file:
        return next(1024 * int(line.split()[1]) for line in file if line.startswith("VmHWM"))


@pytest.mark.parametrize("streams", [False, True])
def test_a_grpc_tensor_is_not_copied_about(server, stub, streams):
    x, before = np.arange(COUNT, dtype=np.float32), psutil.Process(server.process.pid).memory_info()
    if streams:
        (reply,) = (each.infer_response for each in stub.ModelStreamInfer(iter([message(x)])))
    else:
        reply = stub.ModelInfer(message(x))
    assert reply.raw_output_contents == [x.tobytes(), bytes(4)]
    assert peak_bytes(server) - before.rss < 3 * x.nbytes


@pytest.mark.parametrize("route", ["http", "unary", "stream"])
@pytest.mark.parametrize("ending", ["answered", "failed", "cancelled"])
def test_a_request_is_freed_when_it_ends(server, stub, route, ending):
    x = np.full(COUNT, {"answered": 0, "failed": -1, "cancelled": -2}[ending], np.float32)
    process, logged = psutil.Process(server.process.pid), len(server.output())
    before = process.memory_info().rss, process.num_fds()
    if route == "http" and ending == "cancelled":
        call = socket.create_connection(tuple(server.http.split(":")))
        head = "POST /v2/models/echo/infer HTTP/1.1\r\nHost: a\r\n"
        head += f"Inference-Header-Content-Length: 0\r\nContent-Length: {x.nbytes}\r\n\r\n"
        call.sendall(head.encode() + x.tobytes())
    elif route == "http":
        assert ("error" in post_bare(server, "echo", x.tobytes())[0]) == (ending == "failed")
    elif route == "unary":
        call = stub.ModelInfer.future(message(x))
    else:
        call = stub.ModelStreamInfer(iter([message(x)]))
    if ending == "cancelled":
        wait_until(lambda: "stuck" in server.output()[logged:])
        call.close() if route == "http" else call.cancel()
    elif route != "http":
        with suppress(grpc.RpcError):
            call.result() if route == "unary" else list(call)
    wait_until(lambda: process.memory_info().rss - before[0] < x.nbytes / 2, 10)
    wait_until(lambda: process.num_fds() <= before[1], 10)


def test_large_json_and_typed_contents_come_back_exactly(server, stub):
    x = np.random.default_rng(0).random((500, 300), np.float32)
    url = f"{server.url}/v2/models/matrix"
    given = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
    (output,) = web.post(f"{url}/infer", json={"inputs": [given]}).json()["outputs"]
    assert (output["shape"], output["data"]) == ([500, 300], x.ravel().tolist())
    for route in ("generate", "generate_stream"):
        reply = web.post(f"{url}/{route}", json={"parameters": {"x": x.tolist()}})
        assert json.loads(reply.text.removeprefix("data: "))["y"] == x.ravel().tolist()
    typed = message(x.ravel())
    typed.ClearField("raw_input_contents")
    typed.inputs[0].contents.fp32_contents.extend(x.ravel())
    assert stub.ModelInfer(typed).raw_output_contents[0] == x.tobytes()


def test_nan_and_infinity_go_both_ways_as_in_triton(server):
    values = "[NaN,Infinity,-Infinity,1.5]"
    tensor = f'{{"name": "x", "datatype": "FP32", "shape": [4], "data": {values}}}'
    for route, fields in ("infer", f'"inputs": [{tensor}]'), ("generate", f'"x": {values}'):
        body = f'{{"id": "\\"NaN", {fields}}}'
        reply = web.post(f"{server.url}/v2/models/echo/{route}", content=body)
        assert values in reply.text and reply.json()["id"] == '"NaN'


def test_bare_bytes_are_the_only_input(server):
    x = np.arange(6, dtype=np.float32).tobytes()
    for model, shape in ("echo", [6]), ("rows", [1, 3, 2]):
        header, rest = post_bare(server, model, x)
        assert header["outputs"][0]["shape"] == shape and rest.startswith(x)
    assert post_bare(server, "text", b"\xff!")[1] == b"\2\0\0\0\xff!"
    for model, body, problem in (
        ("rows", x[:20], "has 20 bytes"),
        ("matrix", x, "does not follow from its size"),
        ("pair", x, "only for a model with one input"),
    ):
        assert problem in post_bare(server, model, body)[0]["error"]


def most_between_turns(work):
    """Its result, and the most memory that it took between two turns of the loop."""

    async def watch():
        task, most = asyncio.ensure_future(work), 0
        while not task.done():
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            await asyncio.sleep(0)
            most = max(most, tracemalloc.get_traced_memory()[1] - before)
        return task.result(), most

    tracemalloc.start()
    try:
        return asyncio.run(watch())
    finally:
        tracemalloc.stop()


def test_json_numbers_become_objects_only_a_piece_at_a_time():
    x = np.full(2**19, 0.5, np.float16)  # As a list, it takes 16 MB.
    pieces, most = most_between_turns(tensor_formats.to_json([tensor_formats.VALUES], {"x": x}))
    assert most < 2**21
    text = msgspec.Raw(b"".join(pieces))
    (shape, values), most = most_between_turns(tensor_formats.from_json("x", "FP16", text))
    assert most < 2**21 and shape == [len(x)] and np.array_equal(values, x)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.recursive(st.integers(-9, 300), lambda x: st.lists(x, min_size=1, max_size=3), max_leaves=9)
    | st.lists(st.integers(1, 3), max_size=4).map(lambda shape: np.ones(shape, int).tolist()),
    st.sampled_from([None, 1]),
)
def test_json_in_pieces_reads_as_it_does_whole(nested, indent):
    def read():
        text = msgspec.Raw(json.dumps([nested], indent=indent).encode())
        with suppress(InvalidRequest):
            shape, values = asyncio.run(tensor_formats.from_json("x", "UINT8", text))
            return tensors.from_values("x", "UINT8", shape, values).tolist()

    whole = read()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_formats, "LARGE_BYTES", 0)
        patch.setattr(tensor_formats, "PIECE_VALUES", 2)
        assert read() == whole


def test_a_backlog_of_messages_is_read_over_several_turns():
    async def read_all(call):
        for _ in range(64):
            call.on_data(b"\0" + (2**19).to_bytes(4) + bytes(2**19))
        asyncio.get_running_loop().call_soon(lambda: before_others.append(len(read)))
        while message := await call.read():
            read.append(message)

    async def serve():
        await Call(Mock(half_closed=True), {}, read_all, ApiSettings()).task

    read, before_others = [], []
    asyncio.run(serve())
    assert len(read) == 64 and before_others == [4]


def test_other_json_has_a_limit_on_its_values(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_JSON_VALUES", 100)
    assert bodies.json_object(json.dumps({"text": '",' * 200, "ids": [1] * 90}).encode())
    with pytest.raises(InvalidRequest, match="over 100 values"):
        bodies.json_object(json.dumps({"ids": [1] * 101}).encode())
