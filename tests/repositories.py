"""Writing model repositories for tests."""

import shutil
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONFORMANCE = ROOT / "conformance"

HEADER = """\
import asyncio, json, os, signal, threading, time
import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

def given(request, name):
    tensor = pb.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()

def reply(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, np.array(x)) for name, x in outputs.items()])

def call(model, **inputs):
    tensors = [x if isinstance(x, pb.Tensor) else pb.Tensor(name, x) for name, x in inputs.items()]
    return pb.InferenceRequest(model_name=model, inputs=tensors, requested_output_names=[])

class TritonPythonModel:
"""
DECOUPLED = "model_transaction_policy { decoupled: true }"


def tensors(inputs, outputs):
    """Each is "NAME TYPE dims...", with a "?" after the name if it is optional."""
    lines = []
    for kind, listed in (("input", inputs), ("output", outputs)):
        for name, datatype, *dims in (each.split() for each in listed.split(",")):
            optional = " optional: true" * name.endswith("?")
            lines.append(
                f'{kind} {{ name: "{name.rstrip("?")}" data_type: TYPE_{datatype} '
                f"dims: [{', '.join(dims or ['-1'])}]{optional} }}"
            )
    return "\n".join(lines)


def write_config(root, name, *lines):
    (root / name).mkdir(parents=True, exist_ok=True)
    (root / name / "config.pbtxt").write_text("\n".join(lines) + "\n")


def python_model(root, name, inputs, outputs, body, *more):
    """`body` is the methods of its class."""
    group = "" if "instance_group" in str(more) else "instance_group { kind: KIND_CPU }"
    write_config(root, name, 'backend: "python"', tensors(inputs, outputs), group, *more)
    (root / name / "1").mkdir(exist_ok=True)
    code = HEADER + textwrap.indent(textwrap.dedent(body), "    ")
    (root / name / "1" / "model.py").write_text(code)


def ensemble(root, name, inputs, outputs, *steps):
    """A step is "MODEL its=ours ... -> its=ours ..."."""
    lines = []
    for step in steps:
        (model, *reads), writes = (half.split() for half in step.split("->"))
        maps = [
            '{}_map {{ key: "{}" value: "{}" }}'.format(kind, *pair.split("="))
            for kind, pairs in (("input", reads), ("output", writes))
            for pair in pairs
        ]
        lines += [f'step {{ model_name: "{model}"', *maps, "}"]
    head = 'platform: "ensemble"', tensors(inputs, outputs)
    write_config(root, name, *head, "ensemble_scheduling {", *lines, "}")


def copy_conformance_models(root, *names):
    for name in names:
        shutil.copytree(CONFORMANCE / "models" / name, root / name)
