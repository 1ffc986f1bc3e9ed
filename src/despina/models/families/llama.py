"""The decoder of Llama, which Mistral, Qwen2 and Qwen3 vary by a window, a bias and a norm."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from despina.kernels.interface import Batch, Heads, Residual
from despina.models.decoder import Decoder, Hidden, Unfinished
from despina.models.layers.rope import rope_table
from despina.models.weights.loader import Layer, Loader


class Llama(Decoder):
    replayable = True
    adapted = False  # Adapters go by a row's place in the step, so rows cannot be picked early.

    def __init__(
        self, load: Loader, max_seq_len: int, on_layer: Callable[[int], None] = lambda _: None
    ) -> None:
        config, backend, group = load.config, load.backend, load.group
        self.backend, self.group, self._vocab_size = backend, group, config.vocab_size
        self.layout, shard = load.layout, load.layout.shard
        self.kv_heads, self.embedding_size = shard.kv_heads, config.hidden_size
        self.heads = Heads(len(shard.query_heads), len(shard.kv_heads), config.head_dim)
        self.rope = rope_table(config.rope, config.head_dim, max_seq_len, backend.device)
        self.embedding = load.embedding()
        self.head = load.head(self.embedding)
        self._logits = self.rope.new_empty(0, config.vocab_size)  # Kept, for the graphs' sake.
        self.first_norm = load.norm("model.layers.0.input_layernorm")
        self.layers = []
        for index in range(config.num_hidden_layers):
            self.layers.append(load.layer(index))
            on_layer(index + 1)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def first_layers(self, count: int) -> Self:
        shallow = copy.copy(self)
        shallow.layers = self.layers[:count]
        return shallow

    def forward(self, batch: Batch, cache: Tensor) -> Hidden:
        ops, heads = self.backend, self.heads
        stream = ops.embed(batch, self.embedding, self.first_norm)
        for layer, pages in zip(self.layers, cache, strict=True):
            queries = ops.qkv(stream, layer.qkv, layer.qk_norms, heads, self.rope, pages, batch)
            attended = ops.attend(queries, heads, layer.window, pages, batch)
            if layer is self.layers[-1] and not (batch.decode_only or self.adapted):
                return Unfinished(stream, attended)
            stream = self._after_attention(layer, stream, attended)
        return stream

    def _after_attention(self, layer: Layer, stream: Residual, attended: Tensor) -> Residual:
        ops = self.backend
        stream = ops.project_add(attended, layer.out, stream, layer.mlp_norm)
        inner = ops.swiglu(stream, layer.gate_up)
        return ops.project_add(inner, layer.down, stream, layer.next_norm)

    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor:
        if isinstance(hidden, Unfinished):
            every = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
            picked = self.backend.pick(*hidden, rows)
            hidden, rows = self._after_attention(self.layers[-1], *picked), every
        logits = self.backend.logits(hidden, rows, self.head)
        if self.group.alone:
            return logits
        if len(self._logits) < len(rows):
            self._logits = logits.new_empty(len(rows), self._vocab_size)
        whole = self._logits[: len(rows)]
        for columns, part in zip(
            whole.split(logits.shape[1], 1), self.group.gather(logits), strict=False
        ):
            columns.copy_(part[:, : columns.shape[1]])
        return whole
