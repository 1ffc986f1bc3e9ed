"""The GPU kernels against the reference: on a GPU, or else in Triton's interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from kernel_cases import ATTENTION_SHAPES, ON_GPU, Layer, cuda_backend, given_to, ints, stream_of

from despina.kernels.cuda import tiles
from despina.kernels.cuda.tiles import Tile
from despina.kernels.interface import Heads
from despina.kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend()
gpu = pytest.mark.gpu


@pytest.fixture(params=[torch.float16, pytest.param(torch.bfloat16, marks=gpu)], ids=str)
def backend(request):
    torch.manual_seed(0)
    return cuda_backend(request.param)


def assert_close(got, want, dtype):
    """Each row is within a few roundings of its size, or of the usual size if terms cancel."""
    error, size = (got.float().cpu() - want).norm(dim=-1), want.norm(dim=-1)
    size = size.clamp(min=size[size > 0].median())
    assert (error / size).max() <= 4 * torch.finfo(dtype).eps


def feed_forward(backend, rows, hidden, inner, vocab_size):
    """Two rounds, since the stream's buffers of squares take turns."""
    random = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=random)

    def projection(columns, depth, biased=True):
        weight, bias = (given_to(backend, x) for x in (normal(columns, depth), normal(columns)))
        return backend.projection(weight / depth**0.5, bias if biased else None)

    stream, results = stream_of(backend, normal(rows, hidden) * 30, normal(hidden) * 3), []
    for biased in (True, False):
        results.append(backend.swiglu(stream, projection(2 * inner, hidden, biased)))
        norm = backend.norm(given_to(backend, normal(hidden) / 5), 1e-5)
        stream = backend.project_add(results[-1], projection(hidden, inner, biased), stream, norm)
        results.append(stream.values.clone())
    head = projection(vocab_size, hidden, biased=False)
    return [*results, backend.logits(stream, ints(range(rows)[::-2], backend.device), head)]


def assert_same_feed_forward(backend, *shape):
    for got, want in zip(
        feed_forward(backend, *shape), feed_forward(REFERENCE, *shape), strict=True
    ):
        assert_close(got, want, backend.dtype)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 64, 96, 50),
        (19, 100, 37, 333),
        *(
            pytest.param((rows, *model), marks=gpu)
            for rows in (1, 16, 32, 48, 96, 128, 256, 512, 1024)
            for model in [(896, 4864, 9000), (4096, 14336, 32001)]
        ),
    ],
    ids=str,
)
def test_products_match_the_reference(backend, shape):
    assert_same_feed_forward(backend, *shape)


@pytest.mark.parametrize(
    "tile",
    [Tile(16, 32, 32, splits=4), Tile(128, 64, 64, splits=2), Tile(16, 16, 16), None],
    ids=str,
)
def test_any_tile_gives_the_same_products(backend, tile, monkeypatch):
    def choose(card, rows, columns, depth):
        return Tile(64, 64, 64) if columns == 70 and not ON_GPU else tile  # cuBLAS alone has fp32.

    monkeypatch.setattr(tiles, "choose_tile", choose)
    assert_same_feed_forward(backend, 270 if tile is None or ON_GPU else 20, 48, 88, 70)


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize(
    ("heads", "window"),
    [*ATTENTION_SHAPES, *(pytest.param(Heads(40, 8, dim), None, marks=gpu) for dim in (128, 256))],
    ids=str,
)
def test_attention_matches_the_reference(backend, heads, window, qk_norm):
    layer = Layer(heads, window, [402 if ON_GPU or window == 300 else 142, 1, 68], qk_norm)

    def next_count(slot, start):
        return 1 if start + 3 >= layer.lengths[slot] else 65 if slot else layer.lengths[0] // 2 - 1

    got = layer.run(backend, next_count, stale=torch.nan)
    assert_close(got, layer.run(REFERENCE, next_count), backend.dtype)


@gpu
def test_a_long_context_in_many_parts(backend):
    layer = Layer(Heads(14, 2, 64), None, [9003, 10])

    def next_count(slot, start):
        return 1 if slot or start >= 9000 else 1000

    assert_close(layer.run(backend, next_count), layer.run(REFERENCE, next_count), backend.dtype)


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_kernels_compile_within_the_cards_shared_memory(capability, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script = Path(__file__).with_name("compile_for.py")
    subprocess.run([sys.executable, script, str(capability)], check=True)
