"""compile_for.py CAPABILITY: with no GPU, compile what a large model launches on that card."""

import itertools
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from despina.engine.execute.graphs import _sizes
from despina.kernels.cuda import Card, CudaBackend, Policy, compiling_ahead
from despina.kernels.interface import (
    SWIGLU,
    AttentionParams,
    Batch,
    ExpertWeights,
    LayerNorm,
    Norm,
    RecurrentParams,
    RecurrentWeights,
    Router,
)
from despina.kernels.quantised import quantise
from despina.kernels.sampling import SETTINGS_WORDS, SamplingState

CARDS = {80: Card(80, 108, 166912), 89: Card(89, 128, 101376), 90: Card(90, 132, 232448)}
CARDS |= {100: Card(100, 148, 232448), 120: Card(120, 170, 101376)}
HIDDEN, INNER, HEADS, VOCAB_SIZE = 4096, 14336, AttentionParams(32, 8, 128), 128256
RECURRENT = RecurrentParams(16, 32, 128, 128, 4, True), RecurrentParams(8, 64, 128, 64, 4, False)
OTHER_HEADS = [
    AttentionParams(16, 8, 256, window=1024, gated=True),
    AttentionParams(16, 2, 512),
    AttentionParams(20, 1, 576, latent_dim=512),
]
MAX_ROWS, SLOTS = 8192, 512


def launch_a_step(backend, rows, kind=None):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def projection(*shape):
        weight = empty(*shape)
        is_rounded = kind and shape[0] != VOCAB_SIZE
        return backend.projection(quantise(weight, kind) if is_rounded else weight, None)

    numbers, table = empty(rows, dtype=torch.int32), empty(SLOTS, 4096, dtype=torch.int32)
    batch, cache = Batch(numbers, numbers, numbers, False, table, table), empty(9, 2, 8, 64 * 128)
    norm = Norm(empty(HIDDEN, dtype=torch.float32), 1e-5)
    stream = backend.embed(batch, projection(VOCAB_SIZE, HIDDEN), norm)
    qkv, rope = projection(48 * 128, HIDDEN), empty(4096, 64, 2, dtype=torch.float32)
    attended = backend.attend(
        backend.qkv(stream, qkv, None, HEADS, rope, cache, batch), HEADS, cache, batch
    )
    stream = backend.project_add(attended, projection(HIDDEN, HIDDEN), stream, norm)
    inner = backend.glu(stream, projection(2 * INNER, HIDDEN))
    stream = backend.project_add(inner, projection(HIDDEN, INNER), stream, norm)
    if rows <= SLOTS:
        logits = backend.logits(stream, numbers, projection(VOCAB_SIZE, HIDDEN))
        state = SamplingState(empty(SLOTS, SETTINGS_WORDS, dtype=torch.int32), [])
        backend.apply_bitmask(logits, numbers, table)
        backend.sample(logits, numbers, numbers, table, state)


def launch_a_small_weight(backend, num_rows, kind=None):
    x = torch.empty(1024, 512, dtype=torch.bfloat16, device="meta")
    rows = torch.empty(num_rows, dtype=torch.int32, device="meta")
    norm = Norm(torch.empty(512, device="meta"), 1e-5)
    batch = Batch(rows, rows, rows, False, rows[None], rows[None])
    stream = backend.embed(batch, backend.projection(x, None), norm)
    backend.glu(stream, backend.projection(quantise(x, kind) if kind else x, None))


def launch_a_recurrent_layer(backend, params, rows, decode_only):
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    slots = empty(SLOTS, 2**26, dtype=torch.uint8)
    state = tuple(slots.view(dtype) for _, dtype in backend.recurrent_state(params))
    x = empty(rows, params.channels + params.width + 2 * params.num_heads, dtype=torch.bfloat16)
    numbers = empty(64, dtype=torch.int32)
    batch = Batch(None, numbers, numbers, decode_only, None, None)
    backend.recur(x, x, params, RecurrentWeights(*[empty(64)] * 6, 1e-6), state, batch)


def launch_a_mixture(backend, rows, kind, group=None):
    def stack(*shape):
        weight = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return backend.stack(quantise(weight, kind, group) if kind else weight, None, 64)

    table = torch.empty(64, 2048, dtype=torch.bfloat16, device="meta")
    numbers = torch.empty(rows, dtype=torch.int32, device="meta")
    norm, table = Norm(table[0].float(), 1e-5), backend.projection(table, None)
    vectors = dict.fromkeys(["bias", "correction", "scales"], norm.weight[:64])
    rules = {"top_k": 8, "sigmoid": True, "renormalise": True, "num_groups": 4, "top_groups": 2}
    router = Router(projection=table, plain_norm=None, ours=range(64), **vectors, **rules)
    experts = ExpertWeights(stack(64 * 1536, 2048), stack(64 * 2048, 768), 64, SWIGLU, None)
    stream = backend.embed(
        Batch(numbers, numbers, numbers, False, numbers[None], None), table, norm
    )
    backend.experts_add(stream, backend.route(stream, router), experts, None, norm)


def launch_other_attention(backend, heads, rows=1024):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    numbers, table = empty(rows, dtype=torch.int32), empty(SLOTS, 4096, dtype=torch.int32)
    batch = Batch(numbers, numbers, numbers, False, table, table)
    cache = empty(9, 3, heads.num_kv_heads, 64 * heads.head_dim)[:, : 1 if heads.latent_dim else 2]
    sinks = empty(heads.num_heads, dtype=torch.float32) if heads.window else None
    attended = backend.attend(empty(rows, heads.query_width), heads, cache, batch, sinks)
    if heads.latent_dim:
        expand = backend.projection(empty(heads.num_heads * 256, heads.latent_dim), None)
        backend.project_heads(attended, heads.num_heads, expand, None, batch)


def launch_an_encoder_layer(backend, rows, hidden, num_heads):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def projection(*shape):
        return backend.projection(empty(*shape), empty(shape[0]))

    x, heads = empty(rows, hidden), AttentionParams(num_heads, num_heads, hidden // num_heads)
    norm = LayerNorm(*[empty(hidden, dtype=torch.float32)] * 2, 1e-5)
    backend.attend_packed(x, projection(3 * hidden, hidden), heads, empty(64, dtype=torch.int32))
    inner = backend.project_gelu(x, projection(4 * hidden, hidden))
    backend.project_norm(inner, projection(hidden, 4 * hidden), x, norm, x)


def main(card):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
            launcher_cls=lambda source, metadata: None,
        )
    )
    backend = CudaBackend(torch.device("meta"), torch.bfloat16, MAX_ROWS, SLOTS, card)
    with compiling_ahead() as kernels:
        # sm_80 and sm_100 have the tiles of sm_89 and sm_120, with more shared memory.
        for rows in (1, 64, 1024) if card.capability in (80, 100) else _sizes(1, MAX_ROWS):
            launch_a_step(backend, rows)
        for kind, rows in itertools.product(("int4", "fp8"), (1, 128, 256, 1024)):
            launch_a_step(backend, rows, kind)
        launch_a_small_weight(backend, 1024, "int4")  # A large step unpacks it on every card.
        launch_a_small_weight(backend, 1)
        launch_an_encoder_layer(backend, MAX_ROWS, 2048, 32)
        for rows, *form in (
            (1, None),
            (128, None),
            (4096, None),
            (4096, "fp8", 128),
            (256, "fp4", 32),
        ):
            launch_a_mixture(backend, rows, *form)
        for params, decode_only in itertools.product(RECURRENT, (True, False)):
            launch_a_recurrent_layer(backend, params, 256, decode_only)
        if card.capability > 80:  # sm_89 launches the same as sm_80, with less shared memory.
            for heads in OTHER_HEADS:
                launch_other_attention(backend, heads)
        if card.capability in (90, 120):
            policy = Policy(max_drafts=3, deterministic=True)
            backend = CudaBackend(
                torch.device("meta"), torch.bfloat16, MAX_ROWS, SLOTS, card, policy
            )
            for rows in (1, 1024):
                launch_a_step(backend, rows)
            launch_a_recurrent_layer(backend, replace(RECURRENT[0], max_drafts=3), 256, True)
    hoppers = {"_gemm_hopper", "_prefill_attention_hopper", "_wide_attention_hopper"}
    own = hoppers if card.has_wgmma else set()
    own |= {"_gemv"} if card.hopper else set()
    names = {kernel.name for kernel in kernels}
    assert {"_gemm", "_epilogue", "_paged_attention", "_sample", "_unpack", *own} <= names
    for kernel in kernels:
        print(kernel.name, kernel.metadata.shared)
    assert max(kernel.metadata.shared for kernel in kernels) <= card.shared_bytes
    return kernels


if __name__ == "__main__":
    main(CARDS[int(sys.argv[1])])
