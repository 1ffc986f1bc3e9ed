"""The kernels of Gated DeltaNet and Mamba-2 against their definition."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from kernel_cases import ON_GPU, cuda_backend, given_to, ints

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
    """[slot's tokens, width] for each slot. With `repeats`, all tokens are alike and none fades.

    With `max_drafts`, a span that is short enough is a token and its drafts. Wrong ones follow.
    """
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
        spans, rows, kept = [], [], []
        for slot in slots:
            start, count, most = starts[slot], counts[slot], params.max_drafts + 1
            kept.append(slice(first := sum(map(len, rows)), first + count))
            rows += [inputs[slot, start : start + count], inputs[slot, : max(most - count, 0)] * -2]
            singly = [(slot, start + index, 1) for index in range(most)]
            spans += singly if count <= most else [(slot, start, count)]
        positions = [start + index for _, start, count in spans for index in range(count)]
        padding = [torch.zeros_like(rows[0][:1])] * (backend.name == "cuda")
        x = given_to(backend, torch.cat(rows + padding))
        work = recurrent.plan(Spans(*np.array(spans, np.int32).T), params.max_drafts)
        places = (ints(each, backend.device) for each in (positions, work))
        batch = Batch(None, *places, len(positions) == len(spans), None, None)
        out = backend.recur(x[:, :width], x[:, width:], params, weights, state, batch)
        for slot, own in zip(slots, kept, strict=True):
            outputs[slot].append(out[own].float().cpu().clone())
        starts += counts
    return torch.cat([part for each in outputs for part in each])


def errors(backend, params, *case):
    """Of each row, as a share of its size, or of the usual size if terms cancel."""
    want = results(ReferenceBackend(backend.device), replace(params, max_drafts=0), *case)
    sizes = want.norm(dim=1)
    return (results(backend, params, *case) - want).norm(dim=1) / sizes.clamp(min=sizes.median())


@pytest.mark.parametrize("params", SMALL, ids=str)
def test_on_the_cpu_a_token_has_the_same_bits_however_prompts_are_cut(params):
    assert errors(CpuBackend(), params, SHORT).max() < 1e-5
    whole = results(CpuBackend(), params, [np.sum(SHORT, 0)])
    assert torch.equal(results(CpuBackend(), params, SHORT), whole)


@pytest.mark.parametrize("params", SMALL, ids=str)
def test_the_gpu_kernels(params):
    for steps in SHORT, [[2], [1]]:  # A lone slot's tensors have strides of their own.
        assert errors(cuda_backend(), params, steps).max() < 4 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize("params", [SMALL[0], *(pytest.param(x, marks=gpu) for x in REAL)], ids=str)
def test_rejected_drafts_leave_nothing(params):
    params, steps = replace(params, max_drafts=3), [[2, 5], [4, 1], [3, 0], [4, 0], [1, 6], [3, 2]]
    steps += [[1, 3], [2, 4], [4, 4]] * 4 * ON_GPU
    for backend in CpuBackend(), ReferenceBackend():
        assert errors(backend, params, steps).max() < 1e-5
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
