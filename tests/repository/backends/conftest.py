"""One server, with a tiny model for each backend and scheduler."""

import numpy as np
import pytest
from repositories import ensemble, python_model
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
    print("slept for", given(requests[0], "X")[0])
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


@pytest.fixture(scope="session")
def backends(tmp_path_factory):
    root = tmp_path_factory.mktemp("backends")
    write_scheduled_models(root)
    with running_triton(root) as server:
        yield server
