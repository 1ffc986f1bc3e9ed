"""Python models when the server runs short of descriptors, and how their files import others."""

import resource
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc
from clients import generate, inputs, vector
from repositories import DECOUPLED, python_model
from servers import running_triton, wait_until

FLOOD = """
def execute(self, requests):
    sender, count = requests[0].get_response_sender(), int(given(requests[0], "COUNT")[0])
    for index in range(count):
        sender.send(reply(OUT=np.full(35000, index, np.int32)), FINAL * (index == count - 1))
        time.sleep(0.001)  # So that the socket for descriptors is never full.
    print("flooded", flush=True)
"""
PID = """
def execute(self, requests):
    size = int(given(requests[0], "SIZE")[0])
    return [reply(PID=np.full(size, os.getpid()))]
"""
COLLECTOR = """
def execute(self, requests):
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    replies = list(call("flood", COUNT=np.int32([100])).exec(decoupled=True))
    return [reply(FIRSTS=[each.output_tensors()[0].as_numpy()[0] for each in replies])]
"""
IMPORTER = """
def execute(self, requests):
    import helper, pickle
    from . import OFFSET
    from .helper import STEP
    from .parts.more import TWICE
    assert pickle.loads(pickle.dumps(type(self))) is type(self)
    return [reply(Y=[STEP, helper.STEP, TWICE, OFFSET])]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    python_model(root, "flood", "COUNT INT32 1", "OUT INT32", FLOOD, DECOUPLED)
    python_model(root, "pid", "SIZE INT32 1", "PID INT64", PID)
    python_model(root, "collector", "X INT32 1", "FIRSTS INT32", COLLECTOR)
    for step in (1, 2):
        python_model(root, f"step_{step}", "X INT32 1", "Y INT64", IMPORTER)
        (folder := root / f"step_{step}/1/parts").mkdir()
        (folder / "more.py").write_text("from ..helper import STEP\nTWICE = 2 * STEP")
        (folder.parent / "helper.py").write_text(f"STEP = {step}")
        (folder.parent / "__init__.py").write_text("OFFSET = 7")
    with running_triton(root) as running:
        yield running


@contextmanager
def open_files_limited(server, most):
    process = psutil.Process(server.process.pid)
    before = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (most, before[1]))
    try:
        yield process
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, before)


def test_each_model_has_its_own_relative_imports(server):
    for step in (1, 2):
        assert generate(server, model=f"step_{step}", X=0)[0]["Y"] == [step, step, 2 * step, 7]


def test_unread_responses_leave_descriptors_for_others(server):
    request = grpc.service_pb2.ModelInferRequest(model_name="flood")
    request.inputs.add(name="COUNT", datatype="INT32", shape=[1]).contents.int_contents.append(500)
    with (
        open_files_limited(server, 256) as process,
        grpc.InferenceServerClient(server.grpc) as client,
    ):
        before, logged = process.num_fds(), len(server.output())
        unread = client._client_stub.ModelStreamInfer(iter([request]))
        wait_until(lambda: "flooded" in server.output()[logged:])
        assert process.num_fds() < before + 128
        assert len(generate(server, model="pid", SIZE=20000)[0]["PID"]) == 20000
        arrays = [grpc.InferResult(each.infer_response).as_numpy("OUT") for each in unread]
    assert np.array_equal(arrays, np.arange(500).repeat(35000).reshape(500, -1))


def test_a_model_may_keep_more_tensors_than_it_has_descriptors(server):
    assert generate(server, model="collector", X=0)[0]["FIRSTS"] == list(range(100))


def test_a_model_outlasts_a_shortage_of_descriptors(server):
    def pid(size):
        return client.infer("pid", inputs(grpc, SIZE=vector(size)), client_timeout=60)

    with (
        grpc.InferenceServerClient(server.grpc) as client,
        httpx.Client(base_url=server.url, limits=httpx.Limits(keepalive_expiry=None)) as web,
    ):
        first = int(pid(1).as_numpy("PID")[0])
        assert web.get("/health").status_code == 200
        with open_files_limited(server, 3):
            with pytest.raises(grpc.InferenceServerException, match="too many files are open"):
                pid(20000)
            assert pid(1).as_numpy("PID")[0] == first
            psutil.Process(first).kill()
            wait_until(lambda: "did not start again" in server.output())
            with pytest.raises(grpc.InferenceServerException, match="Too many open files"):
                pid(1)
            assert web.get("/health").status_code == 503
        wait_until(lambda: web.get("/health").status_code == 200)
        assert pid(1).as_numpy("PID")[0] != first
