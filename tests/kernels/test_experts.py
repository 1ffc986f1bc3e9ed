"""Each backend's mixture of experts against the reference."""

from dataclasses import replace

import pytest
import torch
from kernel_cases import ON_GPU, cuda_backend, given_to, ints, quantised_forms, stream_of

from despina.kernels.cpu import CpuBackend
from despina.kernels.cuda.experts import tiles
from despina.kernels.interface import GEGLU, RELU2, SWIGLU, Activation, ExpertWeights, Router
from despina.kernels.reference import ReferenceBackend

FORMS, gpu = quantised_forms(), pytest.mark.gpu
MIXTURES = {
    "plain": {},
    "grouped": {"sigmoid": True, "correction": True, "num_groups": 3, "top_groups": 2, "shared": 1},
    "gated": {"renormalise": False, "shared": 1, "gate": 8, "ours": range(2, 5)},
    "biased": {"bias": True, "activation": Activation(1.702, 0, 1, 0.9), "post": True},
    "own norm": {"plain_norm": True, "activation": GEGLU},
    "ungated": {"activation": RELU2},
}


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    dtype = torch.bfloat16 if ON_GPU else torch.float16
    return CpuBackend() if request.param == "cpu" else cuda_backend(dtype)


def mixture(backend, rows, hidden, width, count, top_k, form=None, padding=0, **options):
    """Two rounds. The router's inputs are exact in 16 bits, so that all backends choose alike."""
    random, option = torch.Generator().manual_seed(1), options.get
    ours, activation = option("ours", range(count)), option("activation", SWIGLU)

    def normal(*shape):
        return torch.randn(shape, generator=random).bfloat16().float()

    def vector(is_wanted, size=count):
        return normal(size).to(backend.device) / 4 if is_wanted else None

    def stack(columns, depth):
        weight = normal(len(ours) * columns, depth) / 2 ** (depth.bit_length() // 2)
        weight = FORMS[form](weight.to(backend.device)) if form else given_to(backend, weight)
        bias = given_to(backend, normal(len(ours) * columns)) if option("bias") else None
        return backend.stack(weight, bias, len(ours))

    logits = normal(count + option("gate", 0), hidden) / 2 ** (hidden.bit_length() // 2)
    router = Router(
        projection=backend.projection(given_to(backend, logits), None),
        plain_norm=option("plain_norm")
        and backend.norm(given_to(backend, torch.ones(hidden)), 1e-6),
        bias=vector(option("bias")),
        correction=vector(option("correction")),
        scales=vector(True) + 1,
        top_k=top_k,
        sigmoid=option("sigmoid", False),
        renormalise=option("renormalise", True),
        num_groups=option("num_groups", 1),
        top_groups=option("top_groups", 1),
        ours=ours,
    )
    gate_up = stack(width if activation.relu2 else 2 * width, hidden)
    experts = ExpertWeights(gate_up, stack(hidden, width), len(ours), activation, None)
    norm, results = backend.norm(given_to(backend, normal(hidden)), 1e-5), []
    for _ in range(2):
        stream = stream_of(backend, normal(rows, hidden) / 8, 2.0 ** (torch.arange(hidden) % 2))
        if padding and backend.name == "cuda":
            stream = replace(
                stream, slots=ints([0] * (rows - padding) + [-1] * padding, backend.device)
            )
        shared = given_to(backend, normal(rows, hidden)) if option("shared") else None
        routes = backend.route(stream, router)
        if option("post"):
            results.append(backend.experts(stream, routes, experts, shared))
        else:
            stream = backend.experts_add(stream, routes, experts, shared, norm)
            results += [stream.values.clone(), backend.normed(stream).clone()]
    return torch.stack(results).float().cpu(), routes


def assert_same(backend, *shape, tolerance=None, **options):
    backends = backend, ReferenceBackend(backend.device)
    (got, _), (want, _) = (mixture(each, *shape, **options) for each in backends)
    errors = (got - want).norm(dim=-1) / want.norm(dim=-1)
    assert errors.max() <= (tolerance or max(4 * torch.finfo(backend.dtype).eps, 1e-5))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", MIXTURES)
def test_routing_and_experts(backend, name, rows):
    assert_same(backend, rows, 48, 24, 6, 2, **MIXTURES[name])


def test_an_expert_with_more_rows_than_a_tile(backend, monkeypatch):
    monkeypatch.setattr(tiles, "choose_tile", lambda *_: tiles.Tile(16, 32, 32, short_m=8))
    monkeypatch.setattr(tiles, "projects_while_routing", lambda *_: False)
    assert_same(backend, 250 if backend.name == "cpu" else 18, 32, 16, 2, 2)


@pytest.mark.parametrize("form", ["int4", "int8", "fp8 by 128", "fp4 by 32"])
def test_quantised_experts(backend, form):
    assert_same(backend, 1 if "int" in form else 2, 160, 24, 2, 1, form, bias=True)


@gpu  # The interpreter rounds to fp8 wrongly.
@pytest.mark.parametrize("form", ["fp8", "fp8 by 128"])
def test_activations_in_fp8(form, monkeypatch):
    monkeypatch.setattr(tiles, "quantises_activations", lambda *_: True)
    assert_same(cuda_backend(), 3, 160, 144, 3, 2, form, tolerance=0.08)


def test_padding_reads_no_expert():
    _, routes = mixture(cuda_backend(), 4, 48, 24, 6, 2, padding=3)
    assert (routes.experts >= 0).sum(1).tolist() == [2, 0, 0, 0]


@gpu
@pytest.mark.parametrize("rows", [1, 4, 32, 256, 1024])
@pytest.mark.parametrize("form", [None, "int4", "fp8 by 128", "fp4 by 32"])
def test_large_mixtures(form, rows):
    tolerance = 0.08 if form == "fp8 by 128" and rows > 64 else None
    backend, options = cuda_backend(torch.bfloat16), {"bias": True} if form else MIXTURES["grouped"]
    assert_same(backend, rows, 832, 448, 24, 4, form, tolerance=tolerance, **options)
