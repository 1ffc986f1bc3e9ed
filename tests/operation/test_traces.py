"""Spans, as a collector receives them."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
import tritonclient.grpc as triton
from checkpoints import small_qwen
from clients import inputs
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from servers import despina, refusal, running_server, wait_until, web

CALLER = "b7ad6b7169203331"
PHASES = {"llm_request": {"queue": {}, "prefill": {}, "decode": {}}}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _):
        scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
        self.spans += [span for scope in scopes for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def trace(self, number):
        """Once its outermost span, which ends last, has come."""

        def spans():
            return [each for each in self.spans if int.from_bytes(each.trace_id) == number]

        wait_until(lambda: CALLER in [each.parent_span_id.hex() for each in spans()])
        return spans()


def header(number, sampled=True):
    return {"traceparent": f"00-{number:032x}-{CALLER}-{sampled:02}"}


def tree(spans, parent=CALLER):
    children = (each for each in spans if each.parent_span_id.hex() == parent)
    return {each.name: tree(spans, each.span_id.hex()) for each in children}


@contextmanager
def collecting():
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector := Collector(), server)
    collector.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    assert despina("init", small_qwen(folder / "model"), folder / "models").returncode == 0
    with collecting() as collector:
        flag, soon = f"--otlp-traces-endpoint={collector.url}", {"OTEL_BSP_SCHEDULE_DELAY": "20"}
        with running_server(folder / "models", flag, env=soon) as server:
            yield server, collector


def test_a_completion_continues_the_callers_trace(traced):
    server, collector = traced
    body = {"prompt": [5] * 40, "max_tokens": 4, "n": 2, "ignore_eos": True}
    for headers in (header(1, sampled=False), header(2)):
        web.post(f"{server.url}/v1/completions", json=body, headers=headers).raise_for_status()
    spans = {each.name: each for each in collector.trace(2)}
    assert tree(spans.values()) == {"POST /v1/completions": PHASES}
    assert not [each for each in collector.spans if int.from_bytes(each.trace_id) == 1]
    counts = {each.key: each.value.int_value for each in spans["llm_request"].attributes}
    assert [counts[f"gen_ai.usage.{x}_tokens"] for x in ("prompt", "completion")] == [40, 8]
    starts = [spans[x].start_time_unix_nano for x in ("llm_request", "queue", "prefill", "decode")]
    times = [*starts, *(spans[x].end_time_unix_nano for x in ("decode", "llm_request"))]
    assert times == sorted(set(times))


def test_each_step_of_an_ensemble_has_a_span(traced):
    server, collector = traced
    url, body = f"{server.url}/v2/models/ensemble", {"text_input": "ab", "max_tokens": 3}
    web.post(f"{url}/generate_stream", json=body | {"stream": True}, headers=header(3))
    steps = {"preprocessing": {}, "tensorrt_llm": PHASES, "postprocessing": {}}
    assert [*tree(collector.trace(3)).values()] == [{"ensemble": steps}]


def test_a_failure_over_grpc_is_marked_without_its_text(traced):
    server, collector = traced
    given = inputs(triton, text_input="secret")
    client = triton.InferenceServerClient(server.grpc)
    with client, pytest.raises(triton.InferenceServerException, match="secret"):
        client.infer("secret", given, headers=header(4))
    (span,) = collector.trace(4)
    assert span.name.endswith("/ModelInfer") and span.status.code == span.status.STATUS_CODE_ERROR
    assert "secret" not in str(span)


def test_without_the_extra_the_error_names_it():
    hidden = "import sys; sys.modules['opentelemetry'] = None; from despina.cli import main; main()"
    program = [sys.executable, "-c", hidden, "serve"]
    assert "extra otel" in refusal("any", "--otlp-traces-endpoint=localhost:1", program=program)
