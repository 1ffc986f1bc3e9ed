"""The GPU kernels against the reference: on a GPU, or else in Triton's interpreter."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from kernel_cases import (
    ATTENTION_SHAPES,
    ON_GPU,
    Layer,
    cuda_backend,
    given_to,
    ints,
    moved,
    quantised_forms,
    sandwich,
    stream_of,
)

from despina.kernels.cuda import Card, Policy
from despina.kernels.cuda.attention import paged_attention, work
from despina.kernels.cuda.linear import tiles, tiles_hopper
from despina.kernels.cuda.linear.tiles import Tile
from despina.kernels.cuda.linear.tiles_hopper import HopperTile
from despina.kernels.interface import AttentionParams, Batch, Spans
from despina.kernels.quantised import FP8
from despina.kernels.reference import ReferenceBackend

REFERENCE = ReferenceBackend()
FORMS = quantised_forms()
LARGE_SHAPES = {
    "qwen2.5": AttentionParams(40, 8, 128),
    "llama2": AttentionParams(20, 20, 128),
    "falcon": AttentionParams(71, 1, 128),
    "mistral": AttentionParams(8, 2, 128, window=500),
    "gpt-oss": AttentionParams(16, 2, 64, window=128),
    "qwen3.5": AttentionParams(8, 2, 256, gated=True),
    "gemma-sliding": AttentionParams(4, 2, 256, window=300, value_norm=True),
    "gemma-full": AttentionParams(16, 2, 512, value_norm=True),
    "glm-latent": AttentionParams(20, 1, 576, latent_dim=512),
    "deepseek-latent": AttentionParams(128, 1, 576, latent_dim=512),
}
gpu = pytest.mark.gpu
hopper = pytest.mark.skipif(
    not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.fixture(params=[torch.float16, pytest.param(torch.bfloat16, marks=gpu)], ids=str)
def backend(request):
    torch.manual_seed(0)
    return cuda_backend(request.param)


def assert_close(got, want, dtype):
    """Each row is within a few roundings of its size, or of the usual size if terms cancel."""
    error, size = (got.float().cpu() - want).norm(dim=-1), want.norm(dim=-1)
    size = size.clamp(min=size[size > 0].median())
    assert (error / size).max() <= 4 * torch.finfo(dtype).eps


def assert_close_with_an_fp8_cache(got, want):
    # Some keys and values round the other way. With no rounding at all, the error is over 2%.
    assert ((got - want).norm(dim=-1).sum() / want.norm(dim=-1).sum()) < 0.012


def feed_forward(backend, rows, hidden, inner, vocab_size, form=None):
    """Two rounds, since the stream's buffers of squares take turns."""
    random = torch.Generator().manual_seed(1)

    def normal(*shape):
        return torch.randn(shape, generator=random)

    def projection(columns, depth, biased=True):
        weight, bias = normal(columns, depth) / depth**0.5, given_to(backend, normal(columns))
        weight = moved(FORMS[form](weight), backend.device) if form else given_to(backend, weight)
        return backend.projection(weight, bias if biased else None)

    stream, results = stream_of(backend, normal(rows, hidden) * 30, normal(hidden) * 3), []
    for biased in (True, False):
        results.append(backend.glu(stream, projection(2 * inner, hidden, biased)))
        norm = backend.norm(given_to(backend, normal(hidden) / 5), 1e-5)
        stream = backend.project_add(results[-1], projection(hidden, inner, biased), stream, norm)
        results.append(stream.values.clone())
    head, chosen = (
        projection(vocab_size, hidden, biased=False),
        ints(range(rows)[::-2], backend.device),
    )
    few, x = backend.pick(stream, results[0], chosen)
    few = backend.project_add(x, projection(hidden, inner), few, norm)
    results.append(backend.logits(few, ints(range(len(x)), backend.device), head).clone())
    return [*results, backend.logits(stream, chosen, head)]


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
def test_gemms_match_the_reference(backend, shape):
    assert_same_feed_forward(backend, *shape)


@pytest.mark.parametrize(
    "tile",
    [Tile(16, 32, 32, split_k=4), Tile(128, 64, 64, split_k=2), Tile(16, 16, 16), None],
    ids=str,
)
def test_any_tile_gives_the_same_gemms(backend, tile, monkeypatch):
    def choose(card, rows, columns, depth):
        return Tile(64, 64, 64) if columns == 70 and not ON_GPU else tile  # cuBLAS alone has fp32.

    monkeypatch.setattr(tiles, "choose_tile", choose)
    assert_same_feed_forward(backend, 270 if tile is None or ON_GPU else 20, 48, 88, 70)


@pytest.mark.parametrize("tile", [Tile(1, 4, 32), Tile(1, 32, 64)], ids=str)
def test_the_gemv_has_every_epilogue(backend, tile, monkeypatch):
    """No size is a multiple of the tile's."""
    monkeypatch.setattr(tiles, "choose_gemv_tile", lambda *_: tile)
    assert_same_feed_forward(backend, 1, 72, 40, 51)
    layer = Layer(AttentionParams(2, 1, 22), [3], hidden=40)
    got, want = (layer.run(each, lambda *_: 1) for each in (backend, REFERENCE))
    assert_close(got, want, backend.dtype)


@pytest.mark.parametrize("shape", [(5, 100), pytest.param((300, 2816), marks=gpu)], ids=str)
def test_gemmas_operations_match_the_reference(backend, shape):
    for got, want in zip(sandwich(backend, *shape), sandwich(REFERENCE, *shape), strict=True):
        assert_close(got, want, backend.dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 160, 100, 40),
        *(pytest.param((rows, 1024, 2304, 500), marks=gpu) for rows in (1, 16, 48, 256, 1024)),
    ],
    ids=str,
)
def test_dequantised_weights_match_the_reference(backend, shape, form, monkeypatch):
    monkeypatch.setattr(tiles, "quantises_activations", lambda *_: False)
    assert_same_feed_forward(backend, *shape, form)


@hopper
@pytest.mark.parametrize(
    ("form", "tile"),
    [
        *((form, HopperTile(256, 128)) for form in (None, *FORMS)),
        *itertools.product((None, "int4"), [HopperTile(128, 256, 3), HopperTile(32, 128)]),
        ("int8", HopperTile(64, 256, 2)),
    ],
    ids=str,
)
def test_hopper_gemm_matches_the_reference(backend, form, tile, monkeypatch):
    """No size is a multiple of a tile's, and some programs have several tasks."""
    monkeypatch.setattr(tiles, "quantises_activations", lambda *_: False)
    monkeypatch.setattr(tiles_hopper, "choose_hopper_tile", lambda *_: tile)
    assert_same_feed_forward(backend, 900, 1000, 2424, 500, form)


@hopper
@pytest.mark.parametrize("tile", [HopperTile(256, 128), HopperTile(128, 256, 2)], ids=str)
def test_hopper_gemm_applies_rope_and_writes_the_cache(backend, tile, monkeypatch):
    monkeypatch.setattr(tiles_hopper, "choose_hopper_tile", lambda *_: tile)
    layer = Layer(AttentionParams(6, 2, 64), [402, 1, 68], hidden=136)
    got, want = (layer.run(each, lambda slot, start: 290) for each in (backend, REFERENCE))
    assert_close(got, want, backend.dtype)


@pytest.mark.parametrize("form", ["int4", "int8", "fp8 by 128"])
def test_unpacked_weights_match_the_reference(backend, form, monkeypatch):
    monkeypatch.setattr(tiles, "choose_packed_tile", lambda *_: None)
    assert_same_feed_forward(backend, 3, 160, 100, 40, form)


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [
        (33, 64, 300),
        *(
            pytest.param(rows, *shape, marks=gpu)
            for rows in (32, 64, 128, 256, 1024)
            for shape in [(6144, 4096), (896, 4864), (9728, 900)]
        ),
    ],
)
def test_fp8_activations_have_a_scale_for_each_row(backend, rows, columns, depth, monkeypatch):
    """Their values here are such that rounding them loses nothing."""
    monkeypatch.setattr(tiles, "quantises_activations", lambda *_: True)
    x = FORMS["fp8"](torch.randn(rows, depth)).codes.view(FP8).float()
    x *= 2.0 ** (torch.arange(rows)[:, None] % 13 - 12)
    weight = FORMS["fp8"](torch.randn(columns, depth) / depth**0.5)
    projection = backend.projection(moved(weight, backend.device), None)
    stream = stream_of(backend, torch.zeros(rows, columns))
    norm = backend.norm(given_to(backend, torch.ones(columns)), 1e-6)
    got = backend.project_add(given_to(backend, x), projection, stream, norm).values.float().cpu()
    want = x @ weight.dequantised().T
    # The tensor cores add up fp8 products with few bits. Rounding x would cost 2.6%.
    assert ((got - want).norm(dim=1) / want.norm(dim=1)).max() < 0.01


@gpu
@pytest.mark.parametrize("name", ["qwen2.5", "gemma-full", "glm-latent"])
def test_attention_reads_an_fp8_cache(backend, name):
    layer = Layer(LARGE_SHAPES[name], [402, 1, 68])

    def next_count(slot, start):
        return 1 if start + 3 >= layer.lengths[slot] else 65 if slot else 399

    got, want = (layer.run(each, next_count, kv_dtype=FP8) for each in (backend, REFERENCE))
    assert_close_with_an_fp8_cache(got, want)


@pytest.mark.parametrize("qk_norm", [False, True])
@pytest.mark.parametrize(
    "heads",
    [
        *ATTENTION_SHAPES,
        *(pytest.param(AttentionParams(40, 8, dim), marks=gpu) for dim in (128, 256)),
    ],
    ids=str,
)
def test_attention_matches_the_reference(backend, heads, qk_norm):
    layer = Layer(
        heads, [402 if ON_GPU or heads.window == 300 else 142, 1, 68], qk_norm, sinks=qk_norm
    )

    def next_count(slot, start):
        return 1 if start + 3 >= layer.lengths[slot] else 65 if slot else layer.lengths[0] // 2 - 1

    got = layer.run(backend, next_count, stale=torch.nan)
    assert_close(got, layer.run(REFERENCE, next_count), backend.dtype)


@pytest.mark.parametrize("own_launch", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "heads",
    [
        AttentionParams(6, 2, 24, window=200, gated=True),
        *(
            pytest.param(LARGE_SHAPES[name], marks=gpu)
            for name in ("qwen2.5", "qwen3.5", "gpt-oss", "glm-latent")
        ),
    ],
    ids=str,
)
def test_attention_with_drafts(heads, deterministic, own_launch, monkeypatch):
    """`own_launch` is for combining the splits, which wide heads have in either case."""
    monkeypatch.setattr(paged_attention, "_LARGE_PARTIAL" if own_launch else "_FEW_DECODES", 0)
    torch.manual_seed(0)
    backend = cuda_backend(max_drafts=3, deterministic=deterministic)
    layer = Layer(heads, [262, 13], sinks=heads.head_dim <= 64)

    def next_count(slot, start):
        return 1 + start % 4 if slot or start else 250

    got = layer.run(backend, next_count, stale=torch.nan, drafts=3)
    assert_close(got, layer.run(REFERENCE, next_count), backend.dtype)
    if deterministic and ON_GPU:
        assert torch.equal(got, layer.run(backend, lambda *_: 1))
        assert torch.equal(got, layer.run(backend, lambda *_: 300))


@pytest.mark.parametrize(
    ("form", "columns", "depth"),
    [
        ("int8 by 32, with zeros", 64, 128),
        *(pytest.param(form, 4096, 4096, marks=gpu) for form in (None, "fp8 by 128", "fp4 by 32")),
        pytest.param(None, 896, 4864, marks=gpu),
    ],
)
def test_a_deterministic_gemm_has_the_same_bits_for_any_number_of_rows(form, columns, depth):
    """Only on a GPU, since the interpreter's sums are NumPy's."""
    torch.manual_seed(0)
    backend = cuda_backend(deterministic=True)
    weight = torch.randn(columns, depth) / depth**0.5
    stored = moved(FORMS[form](weight), backend.device) if form else given_to(backend, weight)
    projection, x = backend.projection(stored, None), torch.randn(1024, depth)
    before, norm = torch.randn(1024, columns), backend.norm(given_to(backend, weight[:, 0]), 1e-6)

    def result(rows):
        stream = stream_of(backend, before[:rows])
        stream = backend.project_add(given_to(backend, x[:rows]), projection, stream, norm)
        return backend.normed(stream).cpu(), stream.scale.squares[:rows].cpu().clone()

    most, squares = result(1024 if ON_GPU else 3)
    exact = before + x @ (FORMS[form](weight).dequantised().float() if form else weight).T
    assert squares.tolist() == pytest.approx(exact.square().sum(1)[: len(most)].tolist(), rel=2e-3)
    for rows in (1, 16, 32, 64, 128, 256, 512) if ON_GPU else ():
        assert all(map(torch.equal, result(rows), (most[:rows], squares[:rows]))), rows


@gpu
@pytest.mark.parametrize(
    "heads",
    LARGE_SHAPES.values(),
    ids=LARGE_SHAPES,
)
def test_long_prefills_beside_short_ones_and_decodes(backend, heads):
    """Chunks begin and end anywhere in a block, and what lies past their end is NaN."""
    lengths = [1900, 3, 256, 40] if heads.num_heads < 128 else [645, 3, 70, 40]
    layer = Layer(heads, lengths, qk_norm=heads.head_dim > 128, sinks=heads.head_dim == 64)

    def next_count(slot, start):
        if start + 5 >= lengths[slot]:
            return 1
        return [{0: 640, 640: 333, 1436: 459}.get(start, 463), 1, 64, 2 + start][slot]

    got = layer.run(backend, next_count, stale=torch.nan)
    assert_close(got, layer.run(REFERENCE, next_count), backend.dtype)


@pytest.mark.parametrize(
    ("window", "kv_dtype"), [(None, None), (40, None), pytest.param(None, FP8, marks=gpu)]
)
def test_many_decodes_take_half_a_block_at_a_time(backend, window, kv_dtype, monkeypatch):
    """They end on either side of each half's edge, and on a GPU one context is divided."""
    monkeypatch.setattr(work, "_MANY_TASKS", 0)
    heads = AttentionParams(40, 8, 128, window) if ON_GPU else AttentionParams(7, 7, 72, window)
    layer = Layer(heads, [34, 66, 98, 7, 800 if ON_GPU else 130])

    def next_count(slot, start):
        return 1 if start else layer.lengths[slot] - 3

    def decoded(backend, **options):
        results = layer.run(backend, next_count, kv_dtype=kv_dtype, **options)
        return torch.stack([results[slot, end - 3 : end] for slot, end in enumerate(layer.lengths)])

    got, want = decoded(backend, stale=torch.nan), decoded(REFERENCE)
    if kv_dtype:
        assert_close_with_an_fp8_cache(got, want)
    else:
        assert_close(got, want, backend.dtype)


@pytest.mark.parametrize("streams", [1, 64])
def test_keys_are_prefetched_only_in_multiples_of_16_bytes(streams):
    """A block may hold one key, and an fp8 cache has a byte for each of its values."""
    card = Card(90, 132, 232448)
    dims = [64, 72, 80, 120, 128, 136, 256]
    shapes = {
        dim: work.decode_config(card, Policy(), AttentionParams(32, 8, dim), streams, True)
        for dim in dims
    }
    assert [dim for dim in dims if shapes[dim].prefetch] == [64, 80, 128, 256]


def test_large_partials_are_combined_in_another_launch(backend):
    layer = Layer(AttentionParams(4, 1, 256, gated=True), [67, 3], sinks=True)

    def next_count(slot, start):
        return 1 if slot or start else 65

    got = layer.run(backend, next_count, stale=torch.nan)
    assert_close(got, layer.run(REFERENCE, next_count), backend.dtype)


def test_latent_attentions_result_keeps_its_address(backend):
    """The head's graph is captured once, and follows the graph of any number of rows."""
    weight = backend.projection(given_to(backend, torch.randn(64, 32)), None)
    batch = Batch(None, ints(range(9), backend.device), None, False, None, None)
    inputs = (given_to(backend, torch.randn(rows, 64)) for rows in (3, 9))
    few, many = (backend.project_heads(x, 2, weight, None, batch) for x in inputs)
    assert few.data_ptr() == many.data_ptr()


def decode_tasks(heads, positions):
    columns = range(len(positions)), positions, [1] * len(positions)
    plan = work.plan(Card(90, 132, 232448), Policy(), Spans(*np.array(columns, np.int32)), heads)
    return plan[0] * heads.num_kv_heads


def test_only_the_window_is_split():
    assert decode_tasks(AttentionParams(64, 8, 64, window=128), [30000]) == 3 * 8


@pytest.mark.parametrize("streams", [3, 50, 64, 100])
def test_wide_heads_have_no_more_tasks_than_sms(streams):
    positions = np.random.default_rng(0).integers(3000, 4000, streams)
    assert 132 / 2 < decode_tasks(LARGE_SHAPES["glm-latent"], positions) <= 132


@gpu
def test_a_long_context_in_many_splits(backend):
    layer = Layer(AttentionParams(14, 2, 64), [9003, 10])

    def next_count(slot, start):
        return 1 if slot or start >= 9000 else 1000

    assert_close(layer.run(backend, next_count), layer.run(REFERENCE, next_count), backend.dtype)


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_kernels_compile_within_the_cards_shared_memory(capability, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script = Path(__file__).with_name("compile_for.py")
    subprocess.run([sys.executable, script, str(capability)], check=True)
