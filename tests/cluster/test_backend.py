"""`request_type` on the `tensorrtllm` backend, between models of different parallel sizes."""

import numpy as np
import pytest
import tritonclient.grpc as grpc
from checkpoints import random_checkpoint
from clients import infer, inputs
from repositories import tensors, write_config
from servers import running_triton

INPUTS = "input_ids INT32, input_lengths INT32 1, request_output_len INT32 1, "
INPUTS += "context_phase_params? UINT8"
OUTPUTS = "output_ids INT32 -1 -1, sequence_length INT32, context_phase_params UINT8"
ROWS = {
    "input_ids": np.arange(3, 163, dtype=np.int32).reshape(2, 80),
    "input_lengths": np.array([[80], [50]], np.int32),
    "request_output_len": np.full((2, 1), 5, np.int32),
}


@pytest.fixture(scope="module")
def server(qwen, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    sizes = {"vocab_size": 323, "intermediate_size": 99, "initializer_range": 0.3}
    other = random_checkpoint(tmp_path_factory.mktemp("other"), "qwen2", **sizes)
    (other / "config.json").write_text((qwen / "config.json").read_text())
    for name, checkpoint, ranks in (
        ("context", qwen, "1,2"),
        ("generation", qwen, "3;4"),
        ("other", other, "5"),
    ):
        given = {"gpt_model_path": checkpoint, "participant_ids": ranks, "device": "cpu"}
        parameters = [
            f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
            for key, value in (given | {"exclude_input_in_output": "true"}).items()
        ]
        head = 'backend: "tensorrtllm"', "max_batch_size: 4", tensors(INPUTS, OUTPUTS)
        instances = f"instance_group {{ count: {len(ranks.split(';'))} kind: KIND_CPU }}"
        write_config(root, name, *head, instances, *parameters)
    with running_triton(root) as running:
        yield running
        running.wait_until_idle()


def in_phase(server, model, request_type, **values):
    with grpc.InferenceServerClient(server.grpc) as client:
        parameters = {"request_type": request_type}
        return client.infer(model, inputs(grpc, **ROWS, **values), parameters=parameters)


def handed_to(server, model):
    context = in_phase(server, "context", "context_only")
    ticket = context.as_numpy("context_phase_params")
    reply = in_phase(server, model, "generation_only", context_phase_params=ticket)
    return context.as_numpy("output_ids"), reply.as_numpy("output_ids")


def test_a_batch_goes_through_both_phases(server):
    first, whole = handed_to(server, "generation")
    assert server.metric("despina_prompt_tokens_total", model="generation") == 2
    hand_offs = {"model": "generation", "disaggregated_serving_type": "request_count"}
    assert server.metric("nv_trt_llm_disaggregated_serving_metrics", **hand_offs) == 2
    assert (whole == infer(server, grpc, "context", **ROWS).as_numpy("output_ids")).all()
    assert first.shape == (2, 1, 1) and (first == whole[:, :, :1]).all()
    assert len(server.family()) == 6


def test_the_kv_of_other_weights_is_not_taken(server):
    handed_to(server, "other")
    assert server.metric("despina_handoff_failures_total", model="other") == 2
    assert server.metric("despina_prompt_tokens_total", model="other") == 130


def test_a_ticket_must_come_with_its_phase(server):
    with pytest.raises(grpc.InferenceServerException, match="context_phase_params is required"):
        in_phase(server, "generation", "generation_only")
