"""The kernels of Gated DeltaNet and Mamba-2 against their definition."""

import numpy as np
import pytest
import torch
from kernel_cases import cuda_backend, given_to, ints

from despina.engine.cache.layout import CacheLayout
from despina.kernels import recurrent
from despina.kernels.cpu import CpuBackend
from despina.kernels.interface import Batch, RecurrentParams, RecurrentWeights, Spans
from despina.kernels.reference import ReferenceBackend
from despina.models.decoder import PagedCache, StateCache

gpu = pytest.mark.gpu
SMALL = [RecurrentParams(1, 2, 24, 20, 4, True), RecurrentParams(1, 2, 16, 72, 3, False)]
REAL = [RecurrentParams(16, 32, 128, 128, 4, True), RecurrentParams(8, 64, 128, 64, 4, False)]
# Each slot's tokens in each step. Prompts begin and end both with and without pending tokens.
SHORT = [[78, 1], [1, 1], [1, 12], [1, 0], [2, 1], [1, 1], [0, 1]]
LONG = [[300, 1, 64, 2] * 2 + [7] * 12, *[[1] * 20] * 19, [129, 1, 0, 5] * 5, *[[1] * 20] * 17]


def results(backend, params, steps, repeats=False):
    """[slot's tokens, width] for each slot. With `repeats`, all tokens are alike and none fades."""
    random, lengths = torch.Generator().manual_seed(0), np.sum(steps, 0)

    def normal(*shape):
        return torch.randn(shape, generator=random).bfloat16().float()

    heads, width = params.num_heads, params.channels + params.width
    inputs = normal(len(lengths), max(lengths), width + 2 * heads)
    rates = -(2 * normal(heads) - 3).exp()
    if repeats:
        inputs[..., : params.channels] = inputs[:, :1, : params.channels]
        inputs[..., width + heads :] += 4
        rates *= 1e-4
    weights = RecurrentWeights(
        *(
            each.to(backend.device)
            for each in (
                normal(params.conv_size, params.channels) / 2,
                normal(params.channels),
                rates,
                normal(heads),
                normal(heads) * (not params.delta_rule),
                normal(params.width),
            )
        ),
        eps=1e-6,
    )
    keeps = [StateCache(backend.recurrent_state(params)), PagedCache(1, 1, range(1), 8)]
    layout = CacheLayout(keeps, 64, backend.dtype)
    states = layout.new_states(len(lengths), backend.device).zero_()
    state, _ = layout.views(states[0], states)
    starts, outputs = np.zeros(len(lengths), np.int32), [[] for _ in lengths]
    for counts in map(np.array, steps):
        slots = counts.nonzero()[0][::-1]
        spans = Spans(slots, starts[slots], counts[slots])
        rows = [
            inputs[slot, start : start + count] for slot, start, count in zip(*spans, strict=True)
        ]
        padding = [torch.zeros_like(rows[0][:1])] * (backend.name == "cuda")
        x, work = given_to(backend, torch.cat(rows + padding)), recurrent.plan(spans)
        batch = Batch(None, None, ints(work, backend.device), int(max(counts)) == 1, None, None)
        out = backend.recur(x[:, :width], x[:, width:], params, weights, state, batch)
        parts = out[: counts.sum()].float().cpu().clone().split(spans.counts.tolist())
        for slot, part in zip(slots, parts, strict=True):
            outputs[slot].append(part)
        starts += counts
    return torch.cat([part for each in outputs for part in each])


def errors(backend, *case):
    """Of each row, as a share of its size, or of the usual size if terms cancel."""
    want = results(ReferenceBackend(backend.device), *case)
    sizes = want.norm(dim=1)
    return (results(backend, *case) - want).norm(dim=1) / sizes.clamp(min=sizes.median())


@pytest.mark.parametrize("params", SMALL, ids=str)
def test_on_the_cpu_a_token_has_the_same_bits_however_prompts_are_cut(params):
    assert errors(CpuBackend(), params, SHORT).max() < 1e-5
    whole = results(CpuBackend(), params, [np.sum(SHORT, 0)])
    assert torch.equal(results(CpuBackend(), params, SHORT), whole)


@pytest.mark.parametrize("params", SMALL, ids=str)
def test_the_gpu_kernels(params):
    for steps in SHORT, [[2], [1]]:  # A lone slot's tensors have strides of their own.
        assert errors(cuda_backend(), params, steps).max() < 4 * torch.finfo(torch.float16).eps


@gpu
@pytest.mark.parametrize("params", REAL, ids=str)
def test_the_gpu_kernels_at_real_shapes(params):
    backend, eps = cuda_backend(torch.bfloat16), torch.finfo(torch.bfloat16).eps
    usual = errors(backend, params, LONG)
    print(f"errors: median {usual.median():.4f}, most {usual.max():.4f}")
    assert usual.median() < eps and usual.max() < 4 * eps
    # Equal keys make the triangular system as hard as it can be.
    assert errors(backend, params, LONG, True).max() < 8 * eps
