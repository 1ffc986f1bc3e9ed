"""Ensembles and BLS, where they go beyond Triton."""

import json
import uuid
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest
import tritonclient.grpc as grpc
from clients import RefusedError, generate, grpc_stream, infer, inputs, is_final, streamed, vector
from repositories import DECOUPLED, copy_conformance_models, ensemble, python_model
from servers import running_triton, wait_until

RELAY = """
def execute(self, requests):
    (request,) = requests
    def relay():
        inner = call(given(request, "TARGET")[0].decode(), KEY=given(request, "KEY"))
        for response in inner.exec(decoupled=True):
            request.get_response_sender().send(response)
            if given(request, "MODE")[0] == b"drop":
                break
        request.get_response_sender().send(flags=FINAL)
    if given(request, "MODE")[0] == b"thread":
        threading.Thread(target=relay).start()
    else:
        relay()
"""
PATIENT = """
def execute(self, requests):
    (request,) = requests
    key = given(request, "KEY")[0].decode()
    print(key, "began", flush=True)
    while not request.is_cancelled():
        time.sleep(0.02)
    print(key, "was cancelled", flush=True)
    return [reply(STATE=["cancelled"])]
"""
JITTER = """
def execute(self, requests):
    time.sleep(np.random.rand() * 0.01)
    return [reply(Y=given(request, "X")) for request in requests]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    copy_conformance_models(
        root,
        *("measure", "repeater", "affine", "ticker", "versioned", "sleeper"),
        *("ens_stream", "ens_chain", "bls_stream"),
    )
    strings = "TARGET STRING 1, KEY STRING 1, MODE STRING 1"
    python_model(root, "relay", strings, "STATE STRING 1", RELAY, DECOUPLED)
    python_model(root, "patient", "KEY STRING 1", "STATE STRING 1", PATIENT)
    python_model(
        root, "jitter", "X INT32", "Y INT32", JITTER, "instance_group { count: 3 kind: KIND_CPU }"
    )
    ensemble(
        root,
        "bypass",
        "X INT32, FACTOR INT32 1",
        "Y INT32, LENGTH INT32 1",
        "affine X=value OFFSET=LENGTH FACTOR=FACTOR -> Y=Y",
        "repeater VALUES=same -> VALUE=value",
        "measure X=X -> SAME=same LENGTH=LENGTH",
    )
    steps = "repeater VALUES=X FINAL_ON_LAST=LAST -> VALUE=v", "jitter X=v -> Y=Y"
    ensemble(root, "unordered", "X INT32, LAST? BOOL 1", "Y INT32", *steps)
    steps = (
        "ens_stream X=X -> Y=doubled",
        "ens_stream X=doubled -> Y=again",
        "measure X=X -> LENGTH=N",
    )
    ensemble(root, "nested", "X INT32", "again INT32, N INT32 1", *steps)
    steps = "sleeper MS=MS -> SPAN=A", "sleeper MS=MS -> SPAN=B"
    ensemble(root, "both", "MS INT32 1", "A FP64 2, B FP64 2", *steps)
    ensemble(root, "ens_ticker", "KEY STRING 1", "STATE STRING 1", "ticker KEY=KEY -> STATE=STATE")
    ensemble(
        root, "ens_patient", "KEY STRING 1", "STATE STRING 1", "patient KEY=KEY -> STATE=STATE"
    )
    with running_triton(root) as running:
        yield running


def column(replies, name):
    return [each.as_numpy(name).item() for each in replies]


def ended(server, model, **values):
    """The responses that have data."""
    with grpc_stream(server) as stream:
        stream.client.async_stream_infer(
            model, inputs(grpc, **values), enable_empty_final_response=True
        )
        return [each for each in stream.until_final() if each.get_response().outputs]


def wait_until_cancelled(server, key):
    wait_until(
        lambda: generate(server, model="ticker", KEY=key, QUERY=True)[0]["STATE"] == "cancelled", 5
    )


def test_tensors_bypass_a_stream(server):
    replies = ended(server, "bypass", X=vector(1, 2, 3), FACTOR=vector(10))
    assert (column(replies, "Y"), column(replies, "LENGTH")) == ([13, 23, 33], [3, 3, 3])


def test_streams_nest(server):
    replies = ended(server, "nested", X=vector(1, 2, 3))
    assert (column(replies, "again"), column(replies, "N")) == ([4, 8, 12], [3, 3, 3])


def test_order_is_kept_across_instances_and_the_final_flag_stays_attached(server):
    replies = streamed(server, "unordered", X=vector(*range(200)), LAST=vector(True))
    assert column(replies, "Y") == list(range(200)) and is_final(replies[-1])


def test_independent_steps_run_at_once(server):
    reply = infer(server, grpc, "both", MS=vector(400))
    spans = np.stack([reply.as_numpy("A"), reply.as_numpy("B")])
    assert spans[:, 0].max() < spans[:, 1].min()


@pytest.mark.parametrize(("output", "wanted"), [("DOUBLED", 2), ("Y", 202)])
def test_any_one_output_can_be_asked_for(server, output, wanted):
    with grpc.InferenceServerClient(server.grpc) as client:
        asked = [grpc.InferRequestedOutput(output)]
        reply = client.infer("ens_chain", inputs(grpc, X=vector(1)), outputs=asked)
    assert [each.name for each in reply.get_response().outputs] == [output]
    assert reply.as_numpy(output).item() == wanted


@pytest.mark.parametrize(("model", "name"), [("ens_stream", "X"), ("bls_stream", "VALUES")])
def test_responses_sent_before_an_error_arrive_and_nothing_hangs(server, model, name):
    with grpc_stream(server) as stream:
        for _ in range(30):
            stream.send(model, **{name: vector(*range(20))}, FAIL_AT=vector(10))
            assert not any(is_final(stream.receive()) for _ in range(10))
            with pytest.raises(RefusedError, match="gave up at 10"):
                stream.receive()


@pytest.mark.parametrize(
    ("model", "more"),
    [
        ("ens_ticker", {}),
        ("relay", {"TARGET": "ticker", "MODE": "inline"}),
        ("relay", {"TARGET": "ens_ticker", "MODE": "thread"}),
    ],
    ids=str,
)
def test_cancellation_reaches_running_steps_and_callees(server, model, more):
    key = uuid.uuid4().hex
    with grpc_stream(server) as stream:
        stream.send(model, **{name: vector(value) for name, value in (more | {"KEY": key}).items()})
        stream.receive()
    wait_until_cancelled(server, key)


def test_one_cancellation_leaves_the_calls_of_other_requests_alone(server):
    def start(stream, key):
        stream.send("relay", TARGET=vector("ticker"), KEY=vector(key), MODE=vector("thread"))
        stream.receive()

    with grpc_stream(server) as staying:
        with grpc_stream(server) as leaving:
            start(leaving, "leaves")
            start(staying, "stays")
        wait_until_cancelled(server, "leaves")
        assert generate(server, model="ticker", KEY="stays", QUERY=True)[0]["STATE"] == "running"
    wait_until_cancelled(server, "stays")


def test_a_dropped_iterator_cancels_its_callee(server):
    (event,) = generate(
        server, "generate_stream", "relay", TARGET="ticker", KEY="drop", MODE="drop"
    )
    assert event["STATE"] == "running"
    wait_until_cancelled(server, "drop")


@pytest.mark.parametrize("model", ["patient", "ens_patient"])
@pytest.mark.parametrize("route", ["generate", "infer"])
def test_a_dropped_connection_cancels(server, model, route):
    key = uuid.uuid4().hex
    tensor = {"name": "KEY", "datatype": "BYTES", "shape": [1], "data": [key]}
    body = {"KEY": key} if route == "generate" else {"inputs": [tensor]}
    with closing(HTTPConnection(server.http)) as connection:
        connection.request("POST", f"/v2/models/{model}/{route}", json.dumps(body))
        wait_until(lambda: f"{key} began" in server.output())
        assert f"{key} was cancelled" not in server.output()
    wait_until(lambda: f"{key} was cancelled" in server.output(), 5)


def test_replies_carry_nothing_that_was_not_asked_for(server):
    events = generate(server, "generate_stream", "ens_stream", X=[1], FAIL_AT=None)
    assert events == [{"model_name": "ens_stream", "model_version": "1", "Y": 2}]
    with pytest.raises(RefusedError, match=r"several responses.*generate_stream") as refusal:
        generate(server, model="ens_stream", X=[1, 2])
    assert refusal.value.status == 400
