"""A GPU whose device file is there, but which cannot be used."""

import pytest
import torch
import yaml
from repositories import ROOT
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.engine.devices import take_device
from despina.errors import StartupError
from despina.protocol.settings import EngineSettings
from despina.repository.python import placement
from despina.system import cuda_driver


@pytest.fixture
def no_driver(tmp_path, monkeypatch):
    def load():
        raise OSError("libcuda.so.1: cannot open shared object file")

    (tmp_path / "nvidia0").touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cuda_driver, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(cuda_driver, "_driver", load)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def warnings_on(device):
    warnings = []
    assert take_device(EngineSettings(device=device), warnings).type == "cpu"
    return " ".join(warnings)


@pytest.mark.parametrize(("cuda", "remedy"), [("13.0", "LD_LIBRARY_PATH"), (None, "CPUs only")])
def test_the_engine_says_why_it_runs_on_the_cpu(no_driver, monkeypatch, cuda, remedy):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert remedy in warnings_on("auto") and "RUNS ON THE CPU" in warnings_on("auto")
    with pytest.raises(StartupError, match=remedy):
        warnings_on("cuda")
    assert not warnings_on("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not warnings_on("auto")


def test_so_do_python_models(no_driver, caplog):
    placement._warn_of_an_unusable_gpu.cache_clear()
    placement.fill_group_defaults(ModelConfig())
    assert "LD_LIBRARY_PATH" in caplog.text


def test_the_image_finds_the_driver_on_gke_and_the_pod_insists_on_its_gpu():
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64" in (
        (ROOT / "Dockerfile").read_text()
    )
    deployment, _ = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
    assert "--device=cuda" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]
