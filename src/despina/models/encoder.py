"""BERT and its like, on packed rows. To the engine it is a decoder whose layers keep nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from despina.kernels.interface import (
    AttentionParams,
    Backend,
    Batch,
    Int32Array,
    LayerNorm,
    Projection,
    Residual,
    Spans,
)
from despina.kernels.reference import layer_normed
from despina.models.decoder import Decoder, Hidden, LayerCache, StateCache
from despina.models.specs import AttentionSpec, LayerSpec, MlpSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class Encoder(Decoder):
    """Each span is a whole input. An id is a token's, plus `vocab_size` times its segment."""

    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor:
        raise TypeError("An encoder has no LM head.")


class _Layer(NamedTuple):
    qkv: Projection
    out: Projection
    attention_norm: LayerNorm
    up: Projection
    down: Projection
    norm: LayerNorm


class BertEncoder(Encoder):
    def __init__(self, load: Loader, on_layer: Callable[[int], None]) -> None:
        spec, self.backend, self.group = load.spec, load.backend, load.group
        attention, encoder, width = spec.layers[0].mixer, spec.encoder, spec.hidden_size
        assert encoder and isinstance(attention, AttentionSpec)
        self._params = AttentionParams(attention.num_heads, attention.num_heads, attention.head_dim)
        self._words, self._segments, positions = (
            load.weights.get(f"embeddings.{name}_embeddings.weight", (rows, width))
            for name, rows in (
                ("word", spec.vocab_size),
                ("token_type", encoder.num_segments),
                ("position", encoder.first_position + spec.max_position_embeddings),
            )
        )
        self._positions = positions[encoder.first_position :].float()
        self._norm, self._layers = load.layer_norm("embeddings.LayerNorm"), []
        for index, layer in enumerate(spec.layers):
            self._layers.append(_layer(load, f"encoder.layer.{index}", layer))
            on_layer(index + 1)
        self.keeps, self.planners = [StateCache(())], [(_plan, self.backend)]
        self.embedding_size, self.replayable = width, self.backend.name == "cuda"

    def forward(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> Residual:
        ops, (batch,), vocab_size = self.backend, batches, len(self._words)
        ids = batch.tokens[batch.slots, batch.positions]
        x = self._positions[batch.positions] + self._words[ids % vocab_size]
        x = layer_normed(x + self._segments[ids // vocab_size], self._norm).to(ops.dtype)
        for layer in self._layers:
            attended = ops.attend_packed(x, layer.qkv, self._params, batch.work)
            x = ops.project_norm(attended, layer.out, x, layer.attention_norm, x)
            x = ops.project_norm(ops.project_gelu(x, layer.up), layer.down, x, layer.norm, x)
        return Residual(x, x)


def _plan(spans: Spans, backend: Backend) -> Int32Array:
    return backend.packed_work(spans.counts)


def _layer(load: Loader, at: str, spec: LayerSpec) -> _Layer:
    assert isinstance(spec.feed_forward, MlpSpec)
    hidden, inner = Axis.whole(load.spec.hidden_size), Axis.whole(spec.feed_forward.width)

    def dense(module: str, inputs: Axis, outputs: Axis) -> Projection:
        return load.projection(Linear({f"{at}.{module}.dense": outputs}, inputs, bias=True))

    parts = {f"{at}.attention.self.{name}": hidden for name in ("query", "key", "value")}
    return _Layer(
        load.projection(Linear(parts, hidden, bias=True, fuse=lambda *rows: torch.cat(rows))),
        dense("attention.output", hidden, hidden),
        load.layer_norm(f"{at}.attention.output.LayerNorm"),
        dense("intermediate", hidden, inner),
        dense("output", inner, hidden),
        load.layer_norm(f"{at}.output.LayerNorm"),
    )
