"""The decoder of every family that despina has a file for, built from its `ModelSpec`."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from despina.kernels.interface import Batch, LowRank, Residual
from despina.models.decoder import Decoder, Hidden, Unfinished
from despina.models.layers.attention import Attention
from despina.models.layers.block import FeedForward, Mixer
from despina.models.layers.mlp import Mlp
from despina.models.specs import AttentionSpec, BlockSpec, MlpSpec
from despina.models.weights.linear import Linear
from despina.models.weights.loader import Loader

_BLOCKS: dict[type[BlockSpec], Any] = {AttentionSpec: Attention, MlpSpec: Mlp}


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward

    def finish(self, stream: Residual, mixed: Tensor) -> Residual:
        """The rest of the layer, in which each row stands alone."""
        return self.feed_forward.forward(self.mixer.output(mixed, stream))


class NativeDecoder(Decoder):
    replayable = True
    adapted = False  # Adapters go by a row's place in the step, so rows cannot be picked early.

    def __init__(self, load: Loader, on_layer: Callable[[int], None] = lambda _: None) -> None:
        spec, self.backend, self.group = load.spec, load.backend, load.group
        self._vocab_size, self.embedding_size = spec.vocab_size, spec.hidden_size
        self._embedding = load.embedding()
        self._head = load.head(self._embedding)
        # Kept from step to step, since graphs need fixed addresses.
        self._logits = torch.empty(0, spec.vocab_size, device=self.backend.device)
        names = [*(block.norm for block in spec.blocks), "norm"]
        norms = (load.norm(name, spec.hidden_size) for name in names)
        self._first_norm = next(norms)
        self.layers: list[Layer] = []
        for layer in spec.layers:
            self.layers.append(Layer(*(_BLOCKS[type(x)](x, load, next(norms)) for x in layer)))
            on_layer(len(self.layers))
        self.attention = cast(Attention, self.layers[0].mixer).params

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def linears(self) -> list[Linear]:
        return [x for layer in self.layers for block in layer for x in block.linears.values()]

    def with_layers(self, layers: list[Layer]) -> Self:
        model = copy.copy(self)
        model.layers = layers
        return model

    def first_layers(self, count: int) -> Self:
        return self.with_layers(self.layers[:count])

    def with_lora(self, low_ranks: dict[Linear, LowRank]) -> Self:
        layers = [Layer(a.with_lora(low_ranks), b.with_lora(low_ranks)) for a, b in self.layers]
        model = self.with_layers(layers)
        model.adapted = True
        return model

    def forward(self, batch: Batch, cache: Tensor) -> Hidden:
        stream = self.backend.embed(batch, self._embedding, self._first_norm)
        for layer, pages in zip(self.layers, cache, strict=True):
            mixed = layer.mixer.mix(stream, batch, pages)
            if layer is self.layers[-1] and not (batch.decode_only or self.adapted):
                return Unfinished(stream, mixed)
            stream = layer.finish(stream, mixed)
        return stream

    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor:
        if isinstance(hidden, Unfinished):
            every = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
            picked = self.backend.pick(*hidden, rows)
            hidden, rows = self.layers[-1].finish(*picked), every
        logits = self.backend.logits(hidden, rows, self._head)
        if self.group.alone:
            return logits
        if len(self._logits) < len(rows):
            self._logits = logits.new_empty(len(rows), self._vocab_size)
        whole = self._logits[: len(rows)]
        parts = self.group.all_gather(logits)
        for columns, part in zip(whole.split(logits.shape[1], 1), parts, strict=False):
            columns.copy_(part[:, : columns.shape[1]])
        return whole
