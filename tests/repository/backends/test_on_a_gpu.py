"""TorchScript and ONNX models in an instance group of KIND_GPU."""

import onnx
import onnxruntime
import pytest
import torch
from clients import generate
from repositories import tensors, write_config
from servers import running_triton

pytestmark = pytest.mark.gpu
ON_GPU = "instance_group { kind: KIND_GPU }"


class Affine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.tensor([10.0, 20.0]))

    def forward(self, x):
        return 2 * x + self.offset, torch.tensor([x.is_cuda, self.offset.is_cuda])


def test_torchscript_runs_on_cuda(tmp_path):
    declared = tensors("x FP32", "Y__0 FP32, PLACES__1 BOOL")
    write_config(tmp_path, "affine", 'backend: "pytorch"', declared, ON_GPU)
    (tmp_path / "affine/1").mkdir()
    torch.jit.script(Affine()).save(tmp_path / "affine/1/model.pt")
    with running_triton(tmp_path) as server:
        (reply,) = generate(server, model="affine", x=[1, 2])
    assert (reply["Y__0"], reply["PLACES__1"]) == ([12, 24], [True, True])


def test_onnx_runs_on_cuda_or_says_that_it_does_not(tmp_path):
    write_config(tmp_path, "square", 'backend: "onnxruntime"', ON_GPU)
    (tmp_path / "square/1").mkdir()
    graph = "square (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    onnx.save(model, tmp_path / "square/1/model.onnx")
    with running_triton(tmp_path) as server:
        assert generate(server, model="square", x=[[1, 2], [3, 4]])[0]["y"] == [7, 10, 15, 22]
        can = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        assert ("RUNS ON THE CPU" in server.output()) != can
