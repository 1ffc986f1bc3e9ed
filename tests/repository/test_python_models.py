"""Python models: their processes, their faults, and what `triton_python_backend_utils` gives."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from clients import RefusedError, generate, grpc_stream, infer, inputs, is_final, streamed, vector
from repositories import DECOUPLED, copy_conformance_models, ensemble, python_model
from servers import alive, running_triton, wait_until, web

FRAGILE = """
def initialize(self, args):
    self.gate = os.path.join(args["model_repository"], "gate")
    while os.path.exists(self.gate):
        time.sleep(0.02)
def execute(self, requests):
    mode = given(requests[0], "MODE")[0].decode()
    print("fragile began to", mode, flush=True)
    time.sleep(0.3 * (mode != "ok"))
    while mode == "wait" and os.path.exists(self.gate):
        time.sleep(0.02)
    if mode == "die":
        os._exit(3)
    if mode == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    while mode == "hang":
        time.sleep(1)
    return [reply(PID=[os.getpid()], RANDOM=[np.random.rand()])]
def finalize(self):
    print("fragile was finalised")
"""
STREAMER = """
async def execute(self, requests):
    (request,) = requests
    sender, mode = request.get_response_sender(), given(request, "MODE")[0].decode()
    for _ in range(10000 if mode == "flood" else 1):
        sender.send(reply(OUT=np.zeros(256, np.int32)))
    if mode == "raise":
        raise KeyError("in async")
    if mode == "die":
        os._exit(1)
    if mode == "overlap":
        self.waiting = getattr(self, "waiting", None) or asyncio.Barrier(3)
        await self.waiting.wait()
    if mode != "forget":
        sender.send(reply(OUT=np.ones(1, np.int32)), FINAL)
"""
SPOILER = """
def execute(self, requests):
    x = given(requests[0], "X")
    x += 1
    return [reply(Y=x)]
"""
# Runs each of its checks within a model's process, and names those that failed.
SELF_TEST = """
def initialize(self, args):
    self.early = self.raises(lambda: call("affine", X=np.ones(1, np.int32)).exec())
def raises(self, action):
    try:
        action()
    except pb.TritonModelException:
        return True
    return False
def execute(self, requests):
    import torch
    (request,), one = requests, np.ones(1, np.int32)
    sender, raises = request.get_response_sender(), self.raises
    matrix = torch.arange(6.0).reshape(2, 3)
    brain = pb.Tensor.from_dlpack("IN", matrix.bfloat16())
    (echoed,) = call("echo", IN=brain).exec().output_tensors()
    replies = call("repeater", VALUES=np.arange(3, dtype=np.int32)).exec(decoupled=True)
    strings = pb.Tensor("S", np.array([["a", "é"]]))
    serialised = pb.serialize_byte_tensor(strings.as_numpy())
    refused = call("affine", X=np.ones(1)).exec().error()
    sequence = request.correlation_id(), request.flags(), request.parameters()
    checks = {
        "no calls in initialize": self.early,
        "capsules": pb.Tensor.from_dlpack("T", torch.to_dlpack(matrix)).as_numpy().sum() == 15,
        "to torch": torch.from_dlpack(pb.Tensor("T", np.eye(2).T).to_dlpack()).trace() == 2,
        "bf16 travels": torch.equal(torch.from_dlpack(echoed), matrix.bfloat16()),
        "bf16 is no array": raises(echoed.as_numpy) and echoed.triton_dtype() == 14,
        "strided": raises(lambda: pb.Tensor.from_dlpack("T", matrix.T)),
        "strings": strings.as_numpy().tolist() == [[b"a", "é".encode()]],
        "strings have no DLPack": raises(strings.to_dlpack),
        "serialised": pb.deserialize_bytes_tensor(serialised)[0] == b"a",
        "types": pb.numpy_to_triton_type(pb.triton_to_numpy_type(11)) == 11,
        "empty name": raises(lambda: pb.Tensor("", one)),
        "None tensor": raises(lambda: pb.InferenceResponse([None])),
        "final alone": raises(lambda: sender.send(flags=FINAL)) and raises(sender.send),
        "lone final is an item": [len(r.output_tensors()) for r in replies] == [1, 1, 1, 0],
        "again": len(list(replies)) == 4,
        "bad input": refused.code() == pb.TritonError.INVALID_ARG,
        "readiness": pb.is_model_ready("affine") and not pb.is_model_ready("ghost"),
        "fixed repository": raises(lambda: pb.unload_model("affine")),
        "sequence": sequence == (7, 1, "{}"),
    }
    failed = json.dumps([name for name, passed in checks.items() if not passed])
    tensor = pb.Tensor("FAILED", np.array([failed]))
    sender.send(pb.InferenceResponse([tensor], parameters={"n": 2}))
    sender.send(flags=FINAL)
"""
ECHO = """
def execute(self, requests):
    return [pb.InferenceResponse([pb.Tensor.from_dlpack("OUT", r.inputs()[0])]) for r in requests]
"""


def parameter(name, value):
    return f'parameters {{ key: "{name}" value {{ string_value: "{value}" }} }}'


def write_fragile(root, *more, name="fragile"):
    python_model(root, name, "MODE STRING 1", "PID INT64 1, RANDOM FP64 1", FRAGILE, *more)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(root):
    copy_conformance_models(root, "affine", "repeater", "faulty", "identity")
    write_fragile(root, parameter("execute_timeout_s", 1))
    ensemble(root, "around", "MODE STRING 1", "PID INT64 1", "fragile MODE=MODE -> PID=PID")
    python_model(root, "streamer", "MODE STRING 1", "OUT INT32", STREAMER, DECOUPLED)
    python_model(root, "spoiler", "X INT32", "Y INT32", SPOILER)
    steps = "spoiler X=X -> Y=a", "spoiler X=a -> Y=B", "spoiler X=a -> Y=C"
    ensemble(root, "fan", "X INT32", "B INT32, C INT32", *steps)
    python_model(root, "self_test", "X INT32", "FAILED STRING 1", SELF_TEST)
    python_model(root, "echo", "IN BF16 -1 -1", "OUT BF16 -1 -1", ECHO)
    policy = "dynamic_batching { default_queue_policy { max_queue_size: 1 } }"
    write_fragile(root, policy, name="narrow")
    with running_triton(root) as running:
        yield running


def status(server, path):
    return web.get(f"{server.url}/v2/{path}").status_code


def fragile(server, mode, model="fragile", **parameters):
    return generate(server, model=model, MODE=mode, **parameters)[0]


@contextmanager
def until_begun(server, mode):
    """Ends once a fragile model is executing the request that was sent inside."""
    logged = len(server.output())
    yield
    wait_until(lambda: f"fragile began to {mode}" in server.output()[logged:])


@contextmanager
def gate_closed(folder):
    """Meanwhile the fragile model there neither starts nor answers a request to "wait"."""
    (folder / "gate").touch()
    try:
        yield
    finally:
        (folder / "gate").unlink()


def test_the_utilities(server):
    with grpc.InferenceServerClient(server.grpc) as client:
        reply = client.infer(
            "self_test", inputs(grpc, X=vector(1)), sequence_id=7, sequence_start=True
        )
    assert json.loads(reply.as_numpy("FAILED")[0]) == []
    assert reply.get_response().parameters["n"].int64_param == 2


@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("die", "exited with status 3"),
        ("crash", "Segmentation fault"),
        ("hang", "silent in execute"),
    ],
)
def test_a_lost_process_fails_its_request_shows_and_is_restarted(server, root, mode, cause):
    before = fragile(server, "ok")
    with ThreadPoolExecutor() as threads, gate_closed(root / "fragile"):
        with until_begun(server, mode):
            doomed = threads.submit(fragile, server, mode)
        queued = threads.submit(fragile, server, "ok")
        with pytest.raises(RefusedError, match=cause) as refusal:
            doomed.result()
        assert refusal.value.status == 500
        for path in ("health/ready", "models/fragile/ready", "models/around/ready"):
            assert status(server, path) == 400
        assert status(server, "models/affine/ready") == 200
    after = queued.result()
    assert after["PID"] != before["PID"] and after["RANDOM"] != before["RANDOM"]
    assert status(server, "health/ready") == 200
    assert mode == "die" or 'fragile/1/model.py", line' in server.output()


@pytest.mark.parametrize(
    ("mode", "message"), [("raise", "KeyError: 'in async'"), ("die", "status 1")]
)
def test_an_open_stream_gets_the_failure(server, mode, message):
    first, last = generate(server, "generate_stream", "streamer", MODE=mode)
    assert len(first["OUT"]) == 256 and message in last["error"]


def test_a_forgotten_final_flag_leaves_no_client_waiting(server):
    assert len(generate(server, "generate_stream", "streamer", MODE="forget")) == 1


def test_async_executes_overlap(server):
    with grpc_stream(server) as stream:
        for _ in range(3):
            stream.send("streamer", MODE=vector("overlap"))
        assert len(stream.until_final(3)) == 6


def test_memory_does_not_grow_with_responses(server):
    def megabytes_after_a_round():
        assert len(streamed(server, "streamer", MODE=vector("flood"))) == 10001
        return sum(process.memory_info().rss for process in server.family()) / 1e6

    segments = set(Path("/dev/shm").iterdir())
    first, *_, last = (megabytes_after_a_round() for _ in range(10))
    assert last - first < 25  # A round is 10 MB, so a leak would be 90.
    assert set(Path("/dev/shm").iterdir()) == segments


def test_large_tensors_are_shared_but_not_their_changes(server):
    def descriptors():
        return sum(process.num_fds() for process in server.family()[1:]) + sum(
            "memfd" in each.path for each in server.family()[0].memory_maps(grouped=False)
        )

    x, before = np.arange(2**20, dtype=np.int32), descriptors()
    for _ in range(20):
        reply = infer(server, grpc, "fan", X=x)
        assert (reply.as_numpy("B") == x + 2).all() and (reply.as_numpy("C") == x + 2).all()
    wait_until(lambda: descriptors() <= before + 4, 5)


def test_clients_see_no_traceback_or_path_and_errors_count_as_failures(server, root):
    for mode in ("raise", "NOT_FOUND"):
        with pytest.raises(RefusedError) as refusal:
            generate(server, model="faulty", MODE=mode)
        assert "Traceback" not in str(refusal.value) and str(root) not in str(refusal.value)
    with pytest.raises(RefusedError, match="MODE is missing"):
        generate(server, model="faulty", OTHER=1)
    with http.InferenceServerClient(server.http) as client:
        counted = client.get_inference_statistics("faulty")["model_stats"][0]["inference_stats"]
    assert (counted["success"]["count"], counted["fail"]["count"]) == (0, 3)


def test_json_values_are_exact_or_refused(server):
    assert generate(server, model="identity", IN_FP16=0.5, IN_FP64=0.1 + 0.2)[0] == {
        "model_name": "identity",
        "model_version": "1",
        "OUT_FP16": 0.5,
        "OUT_FP64": 0.1 + 0.2,
    }
    for model, body in (
        ("identity", {"IN_INT8": 300}),
        ("affine", {"FACTOR": 2}),
        ("affine", {"X": 1, "huge": 10**30}),
    ):
        with pytest.raises(RefusedError) as refusal:
            generate(server, model=model, **body)
        assert refusal.value.status == 400


def test_a_fast_request_passes_a_slow_one_and_a_rejected_one_is_final(server, root):
    with grpc_stream(server) as stream:
        with gate_closed(root / "narrow"):
            stream.send("narrow", "slow", MODE=vector("wait"))
            stream.send("affine", "fast", X=vector(1))
            assert [each.get_response().id for each in stream.until_final()] == ["fast"]
        assert [each.get_response().id for each in stream.until_final()] == ["slow"]
    with grpc.InferenceServerClient(server.grpc) as client:
        request = grpc.service_pb2.ModelInferRequest(model_name="affine")
        (reply,) = client._client_stub.ModelStreamInfer(iter([request]))
    assert reply.error_message and reply.infer_response.model_version == "1"
    assert is_final(grpc.InferResult(reply.infer_response))


def test_the_queue_has_a_size_and_requests_a_timeout(server, root):
    def assert_refused(cause, **parameters):
        with pytest.raises(RefusedError, match=f"^{cause}") as refusal:
            fragile(server, "ok", "narrow", **parameters)
        assert refusal.value.status == 503

    with ThreadPoolExecutor() as threads, gate_closed(root / "narrow"):
        with until_begun(server, "wait"):
            running = threads.submit(fragile, server, "wait", "narrow")
        assert_refused("Request timeout expired", timeout=100000)
        queued = threads.submit(fragile, server, "ok", "narrow")
        wait_until(lambda: server.metric("nv_inference_pending_request_count", model="narrow"))
        assert_refused("Exceeds maximum queue size")
    assert running.result()["PID"] == queued.result()["PID"]


def test_sigterm_lets_running_requests_finish(tmp_path):
    write_fragile(tmp_path)
    with running_triton(tmp_path) as server, ThreadPoolExecutor() as threads:
        with gate_closed(tmp_path / "fragile"):
            with until_begun(server, "wait"):
                running = threads.submit(fragile, server, "wait")
            server.process.terminate()
            wait_until(lambda: status(server, "health/ready") != 200)
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(3)  # Longer than unloading alone would wait for a request.
            assert not running.done()
        assert running.result()["PID"] and server.process.wait(20) == 0
        assert "fragile was finalised" in server.output()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_hung_model_does_not_outlive_the_server(tmp_path, number):
    write_fragile(tmp_path)
    with (
        running_triton(tmp_path, "--exit-timeout-secs=0.5") as server,
        grpc_stream(server) as stream,
    ):
        with until_begun(server, "hang"):
            stream.send("fragile", MODE=vector("hang"))
        family = server.family()
        server.process.send_signal(number)
        assert server.process.wait(20) in (0, -signal.SIGKILL)
        wait_until(lambda: not any(map(alive, family)), 5)


def test_a_hung_model_can_be_unloaded(tmp_path):
    write_fragile(tmp_path)
    flags = "--exit-timeout-secs=0.5", "--model-control-mode=explicit", "--load-model=fragile"
    with running_triton(tmp_path, *flags) as server, grpc_stream(server) as stream:
        process = psutil.Process(fragile(server, "ok")["PID"])
        with until_begun(server, "hang"):
            stream.send("fragile", MODE=vector("hang"))
        stream.client.unload_model("fragile")
        with pytest.raises(RefusedError, match="unloaded"):
            stream.receive()
        wait_until(
            lambda: stream.client.get_model_repository_index().models[0].reason == "unloaded"
        )
        assert not alive(process)
        with pytest.raises(grpc.InferenceServerException, match="NOT_FOUND"):
            stream.client.unload_model("ghost")


ON_DEVICE = """
def execute(self, requests):
    import torch
    tensor = pb.get_input_tensor_by_name(requests[0], "X")
    y = torch.from_dlpack(tensor).cuda() + (100 if tensor.is_cpu() else 1)
    if self.relays:
        (y,) = call("device", X=pb.Tensor.from_dlpack("X", y)).exec().output_tensors()
        y = torch.from_dlpack(y) * (2 - y.is_cpu())
    held = np.array([torch.cuda.memory_allocated()])
    return [pb.InferenceResponse([pb.Tensor.from_dlpack("Y", y), pb.Tensor("HELD", held)])]
def initialize(self, args):
    self.relays = args["model_name"] == "relay"
"""


@pytest.mark.gpu
def test_cuda_tensors_stay_on_the_device(tmp_path):
    on_device = parameter("FORCE_CPU_ONLY_INPUT_TENSORS", "no")
    python_model(tmp_path, "device", "X INT32", "Y INT32", ON_DEVICE, on_device)
    python_model(tmp_path, "host", "X INT32", "Y INT32", ON_DEVICE)
    python_model(tmp_path, "relay", "X INT32", "Y INT32, HELD INT64 1", ON_DEVICE)
    steps = "host X=X -> Y=a", "device X=a -> Y=b", "device X=b -> Y=c", "host X=c -> Y=Y"
    ensemble(tmp_path, "chain", "X INT32", "Y INT32", *steps)
    x = np.arange(2**20, dtype=np.int32)
    with running_triton(tmp_path) as server:
        assert (infer(server, grpc, "chain", X=x).as_numpy("Y") == x + 202).all()
        replies = [infer(server, grpc, "relay", X=x) for _ in range(20)]
    assert all((each.as_numpy("Y") == 2 * (x + 101)).all() for each in replies)
    assert replies[-1].as_numpy("HELD") < 6 * x.nbytes
