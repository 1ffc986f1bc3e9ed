"""The CPU kernels against the reference, and against themselves in other batches."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from kernel_cases import ATTENTION_SHAPES, Layer, ints, quantised_forms, sandwich

from despina.kernels.cpu import CpuBackend, unavailable_reason
from despina.kernels.interface import AttentionParams, Batch, Residual, Spans
from despina.kernels.reference import ReferenceBackend

pytestmark = pytest.mark.skipif(bool(unavailable_reason()), reason=str(unavailable_reason()))

CPU, REFERENCE = CpuBackend(), ReferenceBackend()
FORMATS = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5)


def gemms(backend, x, weight, bias, residual):
    """What each operation that ends a projection gives."""
    projection = backend.projection(weight, bias)
    norm = backend.norm(torch.linspace(0.5, 2, len(weight)).to(weight.dtype), 1e-5)
    stream = Residual(residual.clone(), torch.empty_like(residual))
    added = backend.project_add(x, projection, stream, norm)
    even = len(weight) // 2 * 2
    gate_up = backend.projection(weight[:even], None if bias is None else bias[:even])
    return [
        backend.logits(Residual(x, x), ints(range(len(x))), projection),
        added.values,
        added.normed,
        backend.glu(Residual(x, x), gate_up),
    ]


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [(1, 2, 1), (3, 17, 5), (5, 32001, 24), (13, 576, 576), (97, 70, 2051), (200, 610, 33)],
)
def test_gemms_match_the_reference(dtype, has_bias, rows, columns, depth):
    weight = (torch.randn(columns, depth) / depth**0.5).to(dtype)
    bias = torch.randn(columns).to(dtype) if has_bias else None
    arguments = torch.randn(rows, depth), weight, bias, torch.randn(rows, columns)
    assert_close(gemms(CPU, *arguments), gemms(REFERENCE, *arguments))


@pytest.mark.parametrize("dtype", FORMATS)
def test_gemms_of_a_row_are_the_same_bits_in_any_batch(dtype):
    weight, bias = torch.randn(301, 1700).to(dtype), torch.randn(301)
    x, residual = torch.randn(130, 1700), torch.randn(130, 301)
    together = gemms(CPU, x, weight, bias, residual)
    for count in [*range(1, 15), 50, 97]:
        rows = torch.randperm(130)[:count]
        with threads(1 + count % 3):
            apart = gemms(CPU, x[rows], weight, bias, residual[rows])
        assert all(torch.equal(a, b[rows]) for a, b in zip(apart, together, strict=True))


@pytest.mark.parametrize("dtype", FORMATS)
def test_weights_keep_their_size_and_every_bit(dtype):
    weight = (torch.randn(96, 40) * torch.logspace(-7, 3, 40)).to(dtype)
    projection, identity = CPU.projection(weight, None), torch.eye(40)
    assert projection.weight.nbytes == weight.nbytes
    got = CPU.logits(Residual(identity, identity), ints(range(40)), projection)
    assert torch.equal(got.T, weight.float())


def test_swiglu_is_accurate_for_gates_of_any_size():
    gates = torch.cat([torch.linspace(-80, 80, 4001), torch.tensor([-1e4, -89, 89, 1e4, 1e30])])
    weight = torch.stack([gates, torch.ones_like(gates)], dim=1).view(-1, 1)
    one = torch.ones(1, 1)
    got = CPU.glu(Residual(one, one), CPU.projection(weight, None))[0]
    want = torch.nn.functional.silu(gates.double()).float()
    torch.testing.assert_close(got, want, rtol=4e-7, atol=1e-30)


def test_gemmas_operations_match_the_reference():
    assert_close(sandwich(CPU, 37, 100), sandwich(REFERENCE, 37, 100))


def test_logits_of_no_rows():
    x, head = torch.randn(3, 8), CPU.projection(torch.randn(50, 8), None)
    assert CPU.logits(Residual(x, x), ints([]), head).shape == (0, 50)


@pytest.mark.parametrize("dtype", FORMATS)
def test_embedding_matches_the_reference(dtype):
    weight, gains = torch.randn(101, 37).to(dtype), torch.randn(37).to(dtype)
    tokens = ints(np.random.default_rng(0).permutation(202).reshape(2, 101) % 101)
    batch = Batch(ints([1] * 101 + [0] * 101), ints([*range(101)] * 2), None, False, tokens, None)
    got, want = (
        backend.embed(batch, backend.projection(weight, None), backend.norm(gains, 1e-6))
        for backend in (CPU, REFERENCE)
    )
    assert torch.equal(got.values, want.values)
    assert_close(got.normed, want.normed)


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize("heads", ATTENTION_SHAPES)
def test_attention_matches_the_reference(heads, qk_norm):
    layer = Layer(heads, [600, 1, 70], qk_norm, sinks=qk_norm)

    def next_count(slot, start):
        return 199 if slot == 0 else 65 if start == 0 else 1

    assert_close(layer.run(CPU, next_count), layer.run(REFERENCE, next_count))


@pytest.mark.parametrize("heads", ATTENTION_SHAPES)
def test_attention_is_the_same_bits_however_it_is_divided(heads):
    layer = Layer(heads, [800, 40, 257], sinks=heads.gated)
    at_once = layer.run(CPU, lambda slot, start: 800)
    random = np.random.default_rng(0)
    with threads(1):
        assert torch.equal(layer.run(CPU, lambda slot, start: 1), at_once)
    with threads(3):
        uneven = layer.run(CPU, lambda slot, start: int(random.choice([1, 1, 1, 2, 5, 31, 90])))
    assert torch.equal(uneven, at_once)


def test_one_long_sequence_gives_every_thread_work():
    spans = Spans(*np.array([[0], [8000], [1]], np.int32))
    with threads(8):
        num_tasks = CPU.attention_work(spans, AttentionParams(8, 1, 64))[0]
    assert num_tasks >= 8


@pytest.mark.parametrize("form", quantised_forms())
@pytest.mark.parametrize(("columns", "depth"), [(70, 300), (33, 1700)])
def test_quantised_gemms_match_the_reference_in_any_batch(form, columns, depth):
    weight, bias = quantised_forms()[form](torch.randn(columns, depth)), torch.randn(columns)
    x, projection = torch.randn(100, depth), CPU.projection(weight, bias)
    got = CPU.logits(Residual(x, x), torch.arange(100), projection)
    torch.testing.assert_close(got, x @ weight.dequantised().T + bias, rtol=1e-4, atol=1e-3)
    assert torch.equal(CPU.logits(Residual(x, x), torch.tensor([7]), projection)[0], got[7])
