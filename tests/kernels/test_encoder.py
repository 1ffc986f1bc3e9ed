"""An encoder's operations, on each backend, against the reference."""

import numpy as np
import pytest
import torch
from kernel_cases import ON_GPU, cuda_backend, given_to, ints

from despina.kernels.cpu import CpuBackend
from despina.kernels.interface import AttentionParams, LayerNorm
from despina.kernels.reference import ReferenceBackend


def layer(backend, heads, lengths):
    """Each operation's result. The first sequence has the same inputs in any batch."""
    random, hidden = torch.Generator().manual_seed(0), heads.query_width

    def normal(*shape, size=1.0):
        return (torch.randn(shape, generator=random) * size).half().float()

    def projection(columns, depth):
        parts = normal(columns, depth, size=1.5 * depth**-0.5), normal(columns)
        return backend.projection(*(given_to(backend, each) for each in parts))

    qkv, up, down = projection(3 * hidden, hidden), projection(70, hidden), projection(hidden, 70)
    norm = LayerNorm(*normal(2, hidden).to(backend.device), 1e-5)
    x = given_to(backend, torch.cat([normal(length, hidden) for length in lengths]))
    work = ints(backend.packed_work(np.array(lengths, np.int32)), backend.device)
    attended = backend.attend_packed(x, qkv, heads, work)
    inner, summed = backend.project_gelu(x, up), x.clone()
    before = backend.project_norm(inner, down, summed, norm, torch.empty_like(x))
    after = backend.project_norm(inner, down, x, norm, x)
    return [each.float().cpu() for each in (attended, inner, summed, before, after)]


@pytest.mark.parametrize("heads", [AttentionParams(2, 2, 64), AttentionParams(3, 3, 22, scale=0.3)])
def test_cpu(heads):
    lengths = [300, 1, 17, 513, 32]
    found = layer(CpuBackend(), heads, lengths)
    torch.testing.assert_close(found, layer(ReferenceBackend(), heads, lengths), atol=2e-5, rtol=0)
    for alone, together in zip(layer(CpuBackend(), heads, lengths[:1]), found, strict=True):
        assert torch.equal(alone, together[:300])


@pytest.mark.parametrize(
    ("heads", "lengths"),
    [
        (AttentionParams(3, 3, 22, scale=0.3), [5, 1, 130, 64]),
        (AttentionParams(1, 1, 32), [2] * 11),
        pytest.param(AttentionParams(16, 16, 64), [20, 500, 3000, 1, 77], marks=pytest.mark.gpu),
        pytest.param(AttentionParams(12, 12, 32), [3] * 300, marks=pytest.mark.gpu),
    ],
)
def test_cuda(heads, lengths):
    expected = layer(ReferenceBackend(), heads, lengths)
    found = layer(cuda_backend(), heads, lengths)
    torch.testing.assert_close(found, expected, atol=0.03 if ON_GPU else 0.015, rtol=0.005)
