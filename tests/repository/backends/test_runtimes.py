"""ONNX and TorchScript models, and a Python model's own environment."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from clients import RefusedError, generate
from repositories import write_config
from servers import web

from despina.repository.files.sources import read_source
from despina.repository.files.validation import validate


def test_an_onnx_file_alone_is_a_model(backends):
    config = web.get(f"{backends.url}/v2/models/onnx_bare/config").json()
    assert config["platform"] == "onnxruntime_onnx" and "dynamic_batching" in config
    assert config["max_batch_size"] == 4
    assert [(x["name"], x["data_type"], x["dims"]) for x in config["input"] + config["output"]] == [
        ("index", "TYPE_INT64", [1]),
        ("word", "TYPE_STRING", [1]),
        ("row", "TYPE_FP32", [2]),
        ("same", "TYPE_STRING", [1]),
    ]
    (reply,) = generate(backends, model="onnx_bare", index=[[2], [0]], word=[["é"], ["b"]])
    assert (reply["row"], reply["same"]) == ([20, 21, 0, 1], ["é", "b"])


def test_a_batch_is_divided_again_and_a_bad_request_fails_alone(backends):
    def ask(indices):
        rows = {"index": [[x] for x in indices], "word": [["w"]] * len(indices)}
        return generate(backends, model="onnx_batched", **rows)[0]["row"]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(ask, [[1], [2, 0]])) == [[10, 11], [20, 21, 0, 1]]
        good, bad = pool.submit(ask, [1]), pool.submit(ask, [2, 7])
        assert good.result() == [10, 11]
        with pytest.raises(RefusedError, match="out of"):
            bad.result()


@pytest.mark.parametrize(
    ("output", "problem"),
    [
        ({"name": "row", "dims": [3]}, "is TYPE_FP32 [-1, 2] in the model, but TYPE_FP32 [-1, 3]"),
        ({"name": "rows", "dims": [2]}, "has no output rows"),
        ({"name": "row", "dims": [2], "label_filename": "../labelled/labels.txt"}, "name alone"),
    ],
)
def test_a_config_that_does_not_fit_its_files_is_refused(backends, output, problem):
    config = json.dumps({"max_batch_size": 2, "output": [output | {"data_type": "TYPE_FP32"}]})
    url = f"{backends.url}/v2/repository/models/onnx_bare/load"
    assert problem in web.post(url, json={"parameters": {"config": config}}, timeout=60).text


def test_torchscript_tensors_go_by_name_or_by_index(backends):
    (reply,) = generate(backends, model="by_name", a=[5, 7], b=[1, 2], words=["a", "b"])
    assert (reply["Y"], reply["UPPER"]) == ([4, 5], ["A", "B"])
    (reply,) = generate(backends, model="by_index", A__0=[5, 7], B__1=[1, 2], W__2=["a", "b"])
    assert (reply["Y__0"], reply["UPPER__1"]) == ([4, 5], ["A", "B"])


def test_a_model_sees_its_own_packages_and_not_the_servers(backends):
    assert generate(backends, model="packed", X=0)[0]["Y"] == [42, 1]


@pytest.mark.parametrize(
    ("model", "warning"),
    [("unpackable", "EXECUTION_ENV_PATH cannot be used"), ("iterative", "iterative_sequence is")],
)
def test_what_the_first_release_served_with_a_warning_is_still_served(backends, model, warning):
    assert generate(backends, model=model, X=0)[0]["Y"] == 7
    assert warning in backends.output()


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ('platform: "tensorrt_plan"', "the ONNX file that it was built from"),
        ('backend: "onnxruntime"', "pip install 'despina[onnx]'"),
        ('backend: "pytorch"', "Declare each input and output"),
        ('backend: "pytorch" batch_input {}', "batch_input is not supported"),
        ('backend: "python" sequence_batching { control_input { name: "A" } }', "one control"),
    ],
)
def test_what_cannot_run_is_refused_with_a_remedy(tmp_path, monkeypatch, config, problem):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)  # As if it were not installed.
    write_config(tmp_path, "model", config)
    validate(source := read_source(tmp_path / "model"))
    assert any(problem in each.message and each.fatal for each in source.diagnostics)
