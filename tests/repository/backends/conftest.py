"""One server, with a tiny model for each backend and scheduler."""

import json
import sys
import tarfile
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from repositories import ensemble, python_model, tensors, write_config
from servers import running_triton

TWO = "instance_group { kind: KIND_CPU count: 2 }"
PATIENT = "max_sequence_idle_microseconds: 60000000"
CONTROLS = """control_input [
  { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } },
  { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
  { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
]"""
STATE = 'input_name: "BEFORE" output_name: "AFTER" data_type: TYPE_INT32 dims: [1]'
SUM = """
def initialize(self, args):
    self.sums = {}
def execute(self, requests):
    replies = []
    for slot, request in enumerate(requests):
        key, x = KEY, given(request, "X")
        if x.item() < 0:
            os._exit(3)
        if given(request, "READY")[0, 0]:
            self.sums[key] = x + (0 if given(request, "START")[0, 0] else self.sums[key])
        replies.append(reply(Y=self.sums.get(key, x)))
    return replies
"""
IMPLICIT_SUM = """
def execute(self, requests):
    sums = [given(each, "X") + given(each, "BEFORE") for each in requests]
    return [reply(Y=each, AFTER=each) for each in sums]
"""
SLEEP = """
def execute(self, requests):
    time.sleep(given(requests[0], "X").item() / 1000)
    print(f"slept for {given(requests[0], 'X')[0]}")
    return [reply(AT=[[time.time()]])]
"""
ECHO = "def execute(self, requests):\n    return [reply(Y=given(requests[0], 'X'))]"


def batched_ensemble(root, name, inputs, outputs, step):
    ensemble(root, name, inputs, outputs, step)
    with (root / name / "config.pbtxt").open("a") as config:
        config.write("max_batch_size: 2")


def write_scheduled_models(root):
    for name, body, batching in [
        ("direct_sum", SUM.replace("KEY", "slot"), CONTROLS),
        (
            "oldest_sum",
            SUM.replace("KEY", "given(request, 'ID').item()"),
            f"{CONTROLS} oldest {{ max_candidate_sequences: 3 max_queue_delay_microseconds: 99 }}",
        ),
        ("implicit_sum", IMPLICIT_SUM, f"state {{ {STATE} }}"),
    ]:
        more = "max_batch_size: 2", TWO, f"sequence_batching {{ {PATIENT} {batching} }}"
        python_model(root, name, "X INT32 1", "Y INT32 1", body, *more)
    batched_ensemble(root, "summing", "X INT32 1", "Y INT32 1", "direct_sum X=X -> Y=Y")

    initial = 'initial_state { data_type: TYPE_INT32 dims: [1] data_file: "fifty" }'
    batching = f"max_sequence_idle_microseconds: 300000 state {{ {STATE} {initial} }}"
    more = f"sequence_batching {{ {batching} }}"
    python_model(root, "forgetful", "X INT32 1", "Y INT32 1", IMPLICIT_SUM, more)
    (root / "forgetful/initial_state").mkdir()
    np.int32(50).tofile(root / "forgetful/initial_state/fifty")

    sleeper = "X INT32 1", "AT FP64 1", SLEEP, "max_batch_size: 1"
    levels = "dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
    python_model(root, "prioritised", *sleeper, levels)
    warmup = """model_warmup { batch_size: 1 count: 3 inputs {
        key: "X" value { data_type: TYPE_INT32 dims: [1] input_data_file: "seven" } } }"""
    python_model(
        root, "ordered", *sleeper, TWO, warmup, "dynamic_batching { preserve_ordering: true }"
    )
    (root / "ordered/warmup").mkdir()
    np.int32(7).tofile(root / "ordered/warmup/seven")

    output = 'output { name: "Y" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }'
    python_model(root, "labelled", "X FP32 4", "UNUSED FP32", ECHO, output, "max_batch_size: 2")
    (root / "labelled/labels.txt").write_bytes(b"\xef\xbb\xbfcat\r\ndog\r\nowl\r\n")
    batched_ensemble(root, "labelling", "X FP32 4", "Y FP32 4", "labelled X=X -> Y=Y")


def write_onnx(root, name, graph, *config):
    (root / name / "1").mkdir(parents=True)
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    onnx.save(model, root / name / "1/model.onnx")
    if config:
        write_config(root, name, *config)


class Difference(torch.nn.Module):
    def forward(self, a, b, words: list[str]):
        return a - b, [word.upper() for word in words]


def write_runtime_models(root):
    lookup = """lookup (int64[N] index, string[N, 1] word) => (float[N, 2] row, string[N, 1] same)
        <float[3, 2] table = {0, 1, 10, 11, 20, 21}>
        { row = Gather(table, index)  same = Identity(word) }"""
    write_onnx(root, "onnx_bare", lookup)
    delay = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    write_onnx(root, "onnx_batched", lookup, "max_batch_size: 3", delay)
    adder = """adder (int32[N, 1] X, int32[N, 1] BEFORE) => (int32[N, 1] Y, int32[N, 1] AFTER)
        { Y = Add(X, BEFORE)  AFTER = Identity(Y) }"""
    batching = f"sequence_batching {{ {PATIENT} state {{ {STATE} }} }}"
    write_onnx(root, "onnx_sum", adder, 'platform: "onnxruntime_onnx"', batching)

    module = torch.jit.script(Difference())
    for name, inputs, outputs in [
        ("by_name", "words STRING, b FP32, a FP32", "Y FP32, UPPER STRING"),
        ("by_index", "W__2 STRING, B__1 FP32, A__0 FP32", "UPPER__1 STRING, Y__0 FP32"),
    ]:
        write_config(root, name, 'backend: "pytorch"', tensors(inputs, outputs))
        (root / name / "1").mkdir()
        module.save(root / name / "1/model.pt")


def write_model_with_its_own_environment(root, scratch):
    venv.create(scratch, symlinks=True)
    packages = scratch / "lib/python{}.{}/site-packages".format(*sys.version_info)
    (packages / "only_here.py").write_text("VALUE = 42")
    (packages / "numpy").symlink_to(Path(np.__file__).parent)
    body = """
    def execute(self, requests):
        import importlib.util, only_here
        return [reply(Y=[only_here.VALUE, importlib.util.find_spec("torch") is None])]
    """
    path = 'value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" }'
    parameter = f'parameters {{ key: "EXECUTION_ENV_PATH" {path} }}'
    python_model(root, "packed", "X INT32", "Y INT64", body, parameter)
    with tarfile.open(root / "packed/env.tar.gz", "w:gz") as archive:
        archive.add(scratch, ".")

    body = """
    def execute(self, requests):
        return [reply(Y=[7])]
    """
    python_model(root, "unpackable", "X INT32", "Y INT64", body, parameter)
    (root / "unpackable/env.tar.gz").write_text("not an archive")
    iterative = "sequence_batching { iterative_sequence: true }"
    python_model(root, "iterative", "X INT32", "Y INT64", body, iterative)


def write_llms(root, checkpoint):
    settings = {"max_model_len": 256, "gpu_memory_utilization": 0.5, "enforce_eager": True}
    write_config(root, "vllm", 'backend: "vllm"', "instance_group { count: 1 kind: KIND_MODEL }")
    (root / "vllm/1").mkdir()
    (root / "vllm/1/model.json").write_text(json.dumps({"model": str(checkpoint)} | settings))

    write_config(root, "llmapi", 'backend: "python"', tensors("lora_name? STRING 1", "x FP32"))
    (root / "llmapi/1").mkdir()
    (root / "llmapi/1/model.py").write_text("from tensorrt_llm import LLM")
    (root / "llmapi/1/model.yaml").write_text(
        f"model: {checkpoint}\nbackend: pytorch\nmax_seq_len: 256\n"
        "triton_config:\n  max_batch_size: 0\n  decoupled: True\n"
    )


@pytest.fixture(scope="session")
def backends(tmp_path_factory, small_checkpoint):
    root = tmp_path_factory.mktemp("backends")
    write_scheduled_models(root)
    write_runtime_models(root)
    write_model_with_its_own_environment(root, tmp_path_factory.mktemp("env"))
    write_llms(root, small_checkpoint)
    flags = "--model-control-mode=explicit", "--load-model=*"
    with running_triton(root, *flags, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        yield server
