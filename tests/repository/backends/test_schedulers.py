"""Sequence batching, priorities, ordering, warm-up and classification."""

import time

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http as http
from clients import RefusedError, generate, grpc_stream, inputs
from servers import wait_until


def step(server, model, id, x, *, start=False, end=False):
    flags = {"sequence_id": id, "sequence_start": start, "sequence_end": end}
    return generate(server, model=model, X=x, parameters=flags)[0]


def send(stream, model, x, **options):
    stream.client.async_stream_infer(model, inputs(grpc, X=x), request_id=str(x), **options)


def ids_of(replies):
    return [int(each.get_response().id) for each in replies]


@pytest.mark.parametrize(
    "model", ["direct_sum", "oldest_sum", "implicit_sum", "summing", "onnx_sum"]
)
def test_more_sequences_than_slots_keep_their_own_sums(backends, model):
    with grpc_stream(backends) as stream:
        for turn in range(1, 6):
            for id in range(1, 8):
                if turn <= (last := 2 + id % 4):
                    flags = {"sequence_start": turn == 1, "sequence_end": turn == last}
                    send(stream, model, 100 * id + turn, sequence_id=id, **flags)
        replies = stream.until_final(sum(2 + id % 4 for id in range(1, 8)))
    for x, reply in zip(ids_of(replies), replies, strict=True):
        assert reply.as_numpy("Y").item() == sum(range(x - x % 100 + 1, x + 1))
        assert [each.name for each in reply.get_response().outputs] == ["Y"]


def test_a_direct_sequence_keeps_its_place_while_others_are_silent(backends):
    for id in range(11, 15):
        assert step(backends, "direct_sum", id, id, start=True)["Y"] == id
    for id in reversed(range(11, 15)):
        assert step(backends, "direct_sum", id, 1, end=True)["Y"] == id + 1


def test_a_second_start_resets_the_state(backends):
    turns = [{"start": True}, {}, {"start": True}, {"end": True}]
    assert [step(backends, "implicit_sum", "a", 3, **x)["Y"] for x in turns] == [3, 6, 3, 6]


def test_an_idle_sequence_gives_its_slot_to_the_next(backends):
    assert step(backends, "forgetful", 1, 1, start=True)["Y"] == 51  # From its initial state.
    assert step(backends, "forgetful", 2, 2, start=True, end=True)["Y"] == 52
    with pytest.raises(RefusedError, match="must specify the START flag"):
        step(backends, "forgetful", 1, 1)


def test_requests_that_fit_no_sequence_are_refused(backends):
    for id, x, problem in [
        (0, 1, "non-zero or non-empty correlation ID"),
        ("text", 1, "declares as UINT64"),
        (21, [[1], [2]], "batch-size 1"),
    ]:
        with pytest.raises(RefusedError, match=problem) as refusal:
            step(backends, "oldest_sum", id, x, start=True)
        assert refusal.value.status == 400


def test_a_sequence_that_loses_a_request_or_its_process_ends(backends):
    step(backends, "forgetful", 3, 1, start=True)
    with pytest.raises(RefusedError, match="timeout expired"):
        generate(backends, model="forgetful", X=1, sequence_id=4, sequence_start=True, timeout=1000)
    with pytest.raises(RefusedError, match="START flag"):
        step(backends, "forgetful", 4, 1)

    step(backends, "oldest_sum", 31, 1, start=True)
    with pytest.raises(RefusedError, match="exited with status 3"):
        step(backends, "oldest_sum", 31, -1)
    with pytest.raises(RefusedError, match="START flag"):
        step(backends, "oldest_sum", 31, 1)
    wait_until(backends.is_ready)


def test_a_cancelled_request_ends_its_sequence(backends):
    def num_cancelled():
        labels = {"model": "implicit_sum", "reason": "CANCELED"}
        return backends.metric("nv_inference_request_failure_total", **labels)

    for id in "abcd":  # They take every slot, so the fifth waits.
        step(backends, "implicit_sum", id, 1, start=True)
    with grpc_stream(backends) as stream:
        send(stream, "implicit_sum", 1, sequence_id="e", sequence_start=True)
        wait_until(lambda: backends.metric("nv_inference_pending_request_count"))
    wait_until(num_cancelled)
    with pytest.raises(RefusedError, match="START flag"):
        step(backends, "implicit_sum", "e", 1)
    assert [step(backends, "implicit_sum", id, 1, end=True)["Y"] for id in "abcd"] == [2] * 4


def test_higher_priorities_run_first(backends):
    with grpc_stream(backends) as stream:
        for x, priority in [(200, 0), (1, 3), (2, 0), (3, 1), (4, 9), (5, 1)]:
            send(stream, "prioritised", x, priority=priority)
        assert ids_of(stream.until_final(6)) == [200, 3, 5, 2, 4, 1]


def test_preserved_order_holds_back_a_fast_response(backends):
    with grpc_stream(backends) as stream:
        for x in (200, 1, 2):
            send(stream, "ordered", x)
        replies = stream.until_final(3)
    assert ids_of(replies) == [200, 1, 2]
    assert replies[1].as_numpy("AT").item() < replies[0].as_numpy("AT").item() < time.time()


def test_each_instance_warms_up(backends):
    assert backends.output().count("slept for [7]") == 2 * 3


@pytest.mark.parametrize("protocol", [http, grpc])
def test_classification_gives_the_top_classes_with_their_labels(backends, protocol):
    scores = np.array([[0.5, 2, -1, 1], [3, 0, 0, 4]], np.float32)
    with protocol.InferenceServerClient(backends.grpc if protocol is grpc else backends.http) as to:
        asked = [protocol.InferRequestedOutput("Y", class_count=2)]
        for model in ("labelled", "labelling"):
            reply = to.infer(model, inputs(protocol, X=scores), outputs=asked)
            assert reply.as_numpy("Y").tolist() == [
                [b"2.000000:1:dog", b"1.000000:3"],
                [b"4.000000:3", b"3.000000:0:cat"],
            ]
