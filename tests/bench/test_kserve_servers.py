"""Against a stand-in for Triton with TensorRT-LLM, in forms that despina's models do not take."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor

SMALL = ("--requests", 4, "--prompt-tokens", 10, "--output-tokens", 6)
IDS = "input_ids input_lengths request_output_len streaming", "output_ids sequence_length"
TEXT = "text_input max_tokens min_length stream", "text_output"
DATATYPES = {"text_input": "BYTES", "stream": "BOOL", "streaming": "BOOL"}


class Triton(service_pb2_grpc.GRPCInferenceServiceServicer):
    def __init__(self):
        self.models = {"preprocessing": ("QUERY", "INPUT_ID"), "llm": IDS}
        self.decoupled = True
        self.error = None

    def ServerMetadata(self, request, context):
        return pb.ServerMetadataResponse(name="triton")

    def RepositoryIndex(self, request, context):
        return pb.RepositoryIndexResponse(models=[{"name": name} for name in self.models])

    def ModelMetadata(self, request, context):
        if request.name not in self.models:
            context.abort(grpc.StatusCode.NOT_FOUND, f"'{request.name}' is not found")
        inputs, outputs = (
            [
                {"name": name, "datatype": DATATYPES.get(name, "INT32"), "shape": [-1, -1]}
                for name in names.split()
            ]
            for names in self.models[request.name]
        )
        return pb.ModelMetadataResponse(name=request.name, inputs=inputs, outputs=outputs)

    def ModelConfig(self, request, context):
        policy = {"decoupled": self.decoupled}
        return pb.ModelConfigResponse(config={"model_transaction_policy": policy})

    def ModelInfer(self, request, context):
        assert not self.decoupled
        (response,) = self.respond(request)
        return response

    def ModelStreamInfer(self, requests, context):
        for request in requests:
            for count, response in enumerate(self.respond(request)):
                if self.error and count == 1:
                    yield pb.ModelStreamInferResponse(error_message=self.error)
                    break
                yield pb.ModelStreamInferResponse(infer_response=response)

    def respond(self, request):
        """Two tokens to a chunk. Whole replies of ids repeat the prompt."""
        raw = dict(zip((t.name for t in request.inputs), request.raw_input_contents, strict=True))
        assert set(raw) == set(self.models[request.model_name][0].split())
        assert all(len(tensor.shape) == 2 for tensor in request.inputs)
        streaming = raw.get("stream", raw.get("streaming")) == b"\x01"
        assert streaming == self.decoupled
        count = int.from_bytes(raw.get("max_tokens") or raw["request_output_len"], "little")
        chunks = [[1, 2]] * (count // 2) + [[]] if streaming else [[1] * count]
        for ids in chunks:
            if "text_input" in raw:
                assert raw["min_length"] == raw["max_tokens"]
                text = np.array([b"x" * len(ids)], dtype=object)
                outputs = {"text_output": serialize_byte_tensor(text).item()}
            else:
                output = (b"" if streaming else raw["input_ids"]) + np.int32(ids).tobytes()
                length = np.int32(len(output) // 4).tobytes()
                outputs = {"output_ids": output, "sequence_length": length}
            yield pb.ModelInferResponse(
                outputs=[{"name": name} for name in outputs], raw_output_contents=outputs.values()
            )


@pytest.fixture
def triton():
    servicer, server = Triton(), grpc.server(ThreadPoolExecutor(4))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(servicer, server)
    servicer.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    server.stop(None).wait()


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize(
    ("tensors", "counted_by", "prompt_tokens"), [(IDS, "ids", 40), (TEXT, "forced_length", None)]
)
def test_finds_the_model_and_counts_its_new_tokens(
    bench, triton, decoupled, tensors, counted_by, prompt_tokens
):
    triton.decoupled, triton.models["llm"] = decoupled, tensors
    run = bench(triton.url, *SMALL)
    report = run.report
    assert (run.status, report["model"], report["counted_by"]) == (0, "llm", counted_by)
    assert (report["prompt_tokens"], report["output_tokens"]) == (prompt_tokens, 24)
    assert report["tokens_per_chunk"] == (2 if decoupled else None)
    assert (report["latency_ms"]["first_token"] is not None) == report["streaming"] == decoupled
    assert ("gives no way to check" in run.text) == (tensors == TEXT)


def test_an_error_in_the_stream_stops_the_warm_up(bench, triton):
    triton.error = "Executor failed"
    run = bench(triton.url, *SMALL)
    assert run.status == 1
    assert "A first request to llm failed: error in the stream: Executor failed" in run.text


@pytest.mark.parametrize(
    ("models", "flags", "message"),
    [
        ({}, ("--model", "nope"), "'nope' is not found. Name a loaded model with --model"),
        ({}, ("--model", "preprocessing"), "Found no model with the tensors for ids"),
        ({"draft": IDS}, (), "The server has llm, draft. Name the one"),
        ({"llm": ("text_input max_tokens", "text_output")}, (), "tokens cannot be counted"),
    ],
)
def test_refuses_what_it_could_not_measure(bench, triton, models, flags, message):
    triton.models |= models
    run = bench(triton.url, *flags)
    assert (run.status, run.report) == (1, None)
    assert message in run.text
