"""Inputs that every backend's kernels are tried on."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from despina.kernels.interface import AttentionParams, Batch, Spans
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
    AttentionParams(6, 2, 24, gated=True),
]


def cuda_backend(dtype=torch.float16):
    """Without a GPU it runs in Triton's interpreter, which has no bf16, as a small Ampere card."""
    from despina.kernels.cuda import Card, CudaBackend

    if ON_GPU:
        return CudaBackend(torch.device("cuda"), dtype, 1024, 1024)
    return CudaBackend(torch.device("cpu"), dtype, 1024, 1024, Card(80, 4, 166912))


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
    """One layer's attention, over sequences whose inputs are fixed in advance."""

    def __init__(self, heads, lengths, qk_norm=False, hidden=32, sinks=False):
        self.heads, self.lengths = heads, lengths
        width = heads.query_width + 2 * heads.num_kv_heads * heads.head_dim
        self.weight, self.bias = torch.randn(width, hidden) / hidden**0.5, torch.randn(width)
        self.gains = torch.rand(2, heads.head_dim) + 0.5 if qk_norm else None
        self.sinks = torch.randn(heads.num_heads) * 3 + 4 if sinks else None
        self.inputs = torch.randn(len(lengths), max(lengths), hidden)
        angles = torch.rand(max(lengths), heads.head_dim // 2) * 6.28
        self.rope = torch.stack([angles.cos(), angles.sin()], dim=-1)

    def run(self, backend, next_count, stale=100, kv_dtype=None):
        """Every position's result, when each step takes `next_count(slot, start)` tokens a slot.

        The cache starts full of junk, as large as `stale`.
        """
        heads, num_slots, device = self.heads, len(self.lengths), backend.device
        per_slot = -(-max(self.lengths) // backend.block_size)
        tables = torch.randperm(num_slots * per_slot).int().view(num_slots, per_slot).to(device)
        junk = torch.randn(
            tables.numel(), 2, heads.num_kv_heads, backend.block_size * heads.head_dim
        )
        cache, rope = (
            given_to(backend, junk * stale).to(kv_dtype or backend.dtype),
            self.rope.to(device),
        )
        projection = backend.projection(*(given_to(backend, x) for x in (self.weight, self.bias)))
        norms, sinks = None, None if self.sinks is None else self.sinks.to(device)
        if self.gains is not None:
            norms = tuple(backend.norm(given_to(backend, each), 1e-6) for each in self.gains)
        results = torch.zeros(num_slots, max(self.lengths), heads.num_heads * heads.head_dim)
        done = [0] * num_slots
        while done != self.lengths:
            spans = [
                (slot, start, min(next_count(slot, start), length - start))
                for slot, (start, length) in enumerate(zip(done, self.lengths, strict=True))
                if start < length
            ]
            rows = [(slot, start + i) for slot, start, count in spans for i in range(count)]
            slots, positions = (ints(column) for column in zip(*rows, strict=True))
            decode_only = len(rows) == len(spans)
            columns = Spans(*np.array(spans, np.int32).T)
            work = ints(backend.attention_work(columns, heads), device)
            batch = Batch(slots.to(device), positions.to(device), work, decode_only, None, tables)
            stream = stream_of(backend, self.inputs[slots, positions])
            queries = backend.qkv(stream, projection, norms, heads, rope, cache, batch)
            attended = backend.attend(queries, heads, cache, batch, sinks)
            results[slots, positions] = attended.float().cpu()
            for slot, _, count in spans:
                done[slot] += count
        return results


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
