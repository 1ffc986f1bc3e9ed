"""Inputs that every backend's kernels are tried on."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from despina.kernels.interface import GEGLU, AttentionParams, Batch, PerLayerTable, Spans
from despina.kernels.quantised import Quantised, quantise

ON_GPU = torch.cuda.is_available()

ATTENTION_SHAPES = [
    AttentionParams(9, 3, 64),
    AttentionParams(4, 4, 8),
    AttentionParams(7, 1, 80, window=300),
    AttentionParams(4, 2, 128, window=33),
    AttentionParams(50, 1, 2, window=1),
    AttentionParams(2, 1, 22, window=256),
    AttentionParams(4, 2, 16, cap=1.5, scale=0.4),
    AttentionParams(6, 2, 24, gated=True, value_norm=True),
    AttentionParams(5, 1, 40, latent_dim=32),
]


def cuda_backend(dtype=torch.float16, **policy):
    """Without a GPU it runs in Triton's interpreter, which has no bf16, as a small Ampere card."""
    from despina.kernels.cuda import Card, CudaBackend, Policy

    device, card = ("cuda", None) if ON_GPU else ("cpu", Card(80, 4, 166912))
    return CudaBackend(torch.device(device), dtype, 1024, 1024, card, Policy(**policy))


def ints(values, device="cpu"):
    return torch.as_tensor(np.asarray(values, np.int32), device=device)


def given_to(backend, tensor):
    return tensor.to(backend.device, backend.dtype)


def stream_of(backend, x, gains=None):
    """A residual stream whose rows are those of x."""
    gains = torch.ones(x.shape[1]) if gains is None else gains
    numbers = ints(range(len(x)), backend.device)
    batch = Batch(torch.zeros_like(numbers), numbers, None, False, numbers[None], None)
    table = backend.projection(given_to(backend, x), None)
    return backend.embed(batch, table, backend.norm(given_to(backend, gains), 1e-6))


class Layer:
    """One layer's attention, over sequences whose inputs are fixed in advance.

    Gated heads are rotated only in part. A latent's heads are 32 wide before and after it.
    """

    def __init__(self, heads, lengths, qk_norm=False, hidden=32, sinks=False):
        self.heads, self.lengths = heads, lengths
        width = heads.query_width + 2 * heads.num_kv_heads * heads.head_dim
        rotated = heads.head_dim // 4 if heads.gated else heads.head_dim - heads.latent_dim
        if heads.latent_dim:
            width = heads.num_heads * (rotated + 32) + heads.head_dim
            self.up_weights = [
                torch.randn(heads.num_heads * columns, depth) / depth**0.5
                for columns, depth in ((heads.latent_dim, 32), (32, heads.latent_dim))
            ]
            self.latent_gains = [
                torch.rand(n) + 0.5 for n in (width - heads.head_dim, heads.latent_dim)
            ]
        self.weight, self.bias = torch.randn(width, hidden) / hidden**0.5, torch.randn(width)
        self.gains = torch.rand(2, heads.head_dim) + 0.5 if qk_norm else None
        self.sinks = torch.randn(heads.num_heads) * 3 + 4 if sinks else None
        self.inputs = torch.randn(len(lengths), max(lengths), hidden)
        angles = torch.rand(max(lengths), rotated // 2) * 6.28
        self.rope = torch.stack([angles.cos(), angles.sin()], dim=-1)

    def run(self, backend, next_count, stale=100, kv_dtype=None, drafts=0):
        """Every position's result, when each step takes `next_count(slot, start)` tokens a slot.

        The cache starts full of junk, as large as `stale`. Up to 1 + `drafts` tokens are a token
        and its drafts, which are planned as if all of the last step's drafts had been accepted.
        """
        heads, num_slots, device = self.heads, len(self.lengths), backend.device
        per_slot = -(-max(self.lengths) // backend.block_size)
        tables = torch.randperm(num_slots * per_slot).int().view(num_slots, per_slot).to(device)
        junk = torch.randn(
            tables.numel(),
            1 if heads.latent_dim else 2,
            heads.num_kv_heads,
            backend.block_size * heads.head_dim,
        )
        cache, rope = (
            given_to(backend, junk * stale).to(kv_dtype or backend.dtype),
            self.rope.to(device),
        )
        if heads.window or heads.latent_dim:  # Other layers' pages lie between its blocks.
            cache = torch.stack([cache.view(torch.uint8)] * 2, 1)[:, 1].view(cache.dtype)
        mix = (self._latent if heads.latent_dim else self._ordinary)(backend, rope, cache)
        width = heads.num_heads * (32 if heads.latent_dim else heads.head_dim)
        results = torch.zeros(num_slots, max(self.lengths), width)
        done = [0] * num_slots
        while done != self.lengths:
            spans = [
                (slot, start, min(next_count(slot, start), length - start))
                for slot, (start, length) in enumerate(zip(done, self.lengths, strict=True))
                if start < length
            ]
            rows = [(slot, start + i) for slot, start, count in spans for i in range(count)]
            slots, positions = (ints(column) for column in zip(*rows, strict=True))
            planned = []
            for slot, start, count in spans:
                singly = [(slot, start + drafts + index, 1) for index in range(count)]
                planned += singly if count <= 1 + drafts else [(slot, start, count)]
            decode_only = len(rows) == len(planned)
            columns = Spans(*np.array(planned, np.int32).T)
            work = ints(backend.attention_work(columns, heads), device)
            batch = Batch(slots.to(device), positions.to(device), work, decode_only, None, tables)
            stream = stream_of(backend, self.inputs[slots, positions])
            results[slots, positions] = mix(stream, batch).float().cpu()
            for slot, _, count in spans:
                done[slot] += count
        return results

    def _ordinary(self, backend, rope, cache):
        projection = backend.projection(*(given_to(backend, x) for x in (self.weight, self.bias)))
        norms, sinks = None, None if self.sinks is None else self.sinks.to(backend.device)
        if self.gains is not None:
            norms = tuple(backend.norm(given_to(backend, each), 1e-6) for each in self.gains)

        def mix(stream, batch):
            queries = backend.qkv(stream, projection, norms, self.heads, rope, cache, batch)
            return backend.attend(queries, self.heads, cache, batch, sinks)

        return mix

    def _latent(self, backend, rope, cache):
        heads, count = self.heads, self.heads.num_heads
        down = backend.projection(*(given_to(backend, x) for x in (self.weight, self.bias)))
        absorb, expand = (backend.projection(given_to(backend, x), None) for x in self.up_weights)
        query_norm, latent_norm = (
            backend.norm(given_to(backend, x), 1e-6) for x in self.latent_gains
        )
        norms = None if self.gains is None else query_norm, latent_norm

        def mix(stream, batch):
            x = backend.compress(backend.project(stream, down), norms, heads, rope, cache, batch)
            x = backend.attend(
                backend.project_heads(x, count, absorb, rope, batch), heads, cache, batch
            )
            return backend.project_heads(x, count, expand, None, batch)

        return mix


def sandwich(backend, rows, hidden):
    """What the operations give that Gemma adds to a layer."""
    random = torch.Generator().manual_seed(1)

    def normal(*shape, size=1.0):
        return given_to(backend, (torch.randn(shape, generator=random) * size).bfloat16())

    def projection(columns, depth):
        return backend.projection(normal(columns, depth, size=depth**-0.5), normal(columns))

    def norm(size=hidden):
        return backend.norm(normal(size, size=3), 1e-5)

    numbers = ints(range(rows), backend.device)
    batch = Batch(torch.zeros_like(numbers), numbers, None, False, numbers.flip(0)[None], None)
    stream = backend.embed(batch, backend.projection(normal(rows, hidden), None), norm(), 7.5)
    results = [backend.normed(stream).clone()]
    inner = backend.glu(stream, projection(96, hidden), GEGLU)
    stream = backend.add(backend.project(inner, projection(hidden, 48)), stream, norm(), norm())
    sources = stream, backend.renormed(stream, norm())
    branches = tuple((backend.project(x, projection(hidden, hidden)), norm()) for x in sources)
    stream = backend.add(branches, stream, norm(), norm(), 0.3)
    results.append(stream.values.clone())
    layer = PerLayerTable(normal(max(rows - 1, 1), 96)[:, 48:], norm(48), GEGLU)
    own = backend.project(stream, projection(96, hidden))[:, 48:]
    gates = backend.project(stream.values, projection(48, hidden))
    results.append(backend.per_layer_input(gates, own, layer, batch))
    head = backend.projection(normal(70, hidden, size=hidden**-0.5), None)
    return [*results, backend.logits(stream, numbers, head, 4.0)]


def quantised_forms():
    """By name, a function from a weight to its quantised form."""

    def regrouped(kind, group, zeros=False, shuffled=False):
        def make(weight):
            pieces = [quantise(each, kind) for each in weight.split(group, 1)]
            codes, scales = (
                torch.cat([getattr(x, name) for x in pieces], 1) for name in ("codes", "scales")
            )
            random = torch.Generator().manual_seed(0)
            offsets = (
                torch.randint(-9, 9, scales.shape, generator=random).float() if zeros else None
            )
            if kind == "int4":
                scales, offsets = (
                    scales[:, : len(pieces)],
                    torch.full((len(codes), len(pieces)), 8.0),
                )
            order = torch.randperm(weight.shape[1], generator=random) if shuffled else None
            return Quantised(kind, codes, scales.bfloat16().float(), offsets, group, order)

        return make

    return {
        **{kind: partial(quantise, kind=kind) for kind in ("int4", "int8", "fp8")},
        "int4 by 128, reordered": regrouped("int4", 128, shuffled=True),
        "int4 by row": regrouped("int4", 2**20),
        "int8 by 32, with zeros": regrouped("int8", 32, zeros=True),
        "fp8 by 128": regrouped("fp8", 128),
        "fp4 by 32": partial(quantise, kind="fp4", group=32),
        "fp4 by 16": partial(quantise, kind="fp4", group=16),
    }


def moved(weight, device):
    tensors = {name: x.to(device) for name, x in vars(weight).items() if torch.is_tensor(x)}
    return replace(weight, **tensors)
