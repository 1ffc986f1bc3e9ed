"""The decoder of every family that despina has a file for, built from its `ModelSpec`."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from despina.kernels.interface import Batch, LowRank, MediaRows, Norm, Residual
from despina.models.decoder import Decoder, Hidden, LayerCache, Unfinished
from despina.models.layers.attention import Attention
from despina.models.layers.block import Block, FeedForward, Mixer
from despina.models.layers.experts import Experts
from despina.models.layers.gemma import ExpertsBesideMlp, PerLayerInput, input_projection
from despina.models.layers.latent import LatentAttention
from despina.models.layers.mlp import Mlp
from despina.models.layers.multimodal_rope import MultimodalRope
from despina.models.layers.recurrent import DeltaNet, Mamba
from despina.models.specs import AttentionSpec, BlockSpec, MlpSpec
from despina.models.specs.experts import ExpertsSpec
from despina.models.specs.gemma import ExpertsBesideMlpSpec, PerLayerInputSpec
from despina.models.specs.latent import LatentAttentionSpec
from despina.models.specs.recurrent import DeltaNetSpec, MambaSpec
from despina.models.weights.linear import Linear
from despina.models.weights.loader import Loader

NORMED = -1  # As a tap: the last layer's result, after the final norm.

_BLOCKS: dict[type[BlockSpec], Any] = {
    AttentionSpec: Attention,
    MlpSpec: Mlp,
    ExpertsSpec: Experts,
    DeltaNetSpec: DeltaNet,
    MambaSpec: Mamba,
    ExpertsBesideMlpSpec: ExpertsBesideMlp,
    LatentAttentionSpec: LatentAttention,
    PerLayerInputSpec: PerLayerInput,
}


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward | None
    per_layer_input: PerLayerInput | None

    def finish(self, stream: Residual, mixed: Tensor) -> Residual:
        """The mixer's output and the feed-forward, in which each row stands alone."""
        stream = self.mixer.output(mixed, stream)
        return self.feed_forward.forward(stream) if self.feed_forward else stream

    def with_lora(self, low_ranks: dict[Linear, LowRank]) -> "Layer":
        blocks: list[Any] = [block and block.with_lora(low_ranks) for block in self]
        return Layer(*blocks)


class NativeDecoder(Decoder):
    """Its stream is the model's divided by `residual_scale`, which no norm of it can tell."""

    adapted = False  # Adapters go by a row's place in the step, so rows cannot be picked early.

    def __init__(self, load: Loader, on_layer: Callable[[int], None] = lambda _: None) -> None:
        spec, self.backend, self.group = load.spec, load.backend, load.group
        self.vocab_size, self.embedding_size = spec.vocab_size, spec.hidden_size
        self.stages, self._layer_specs = load.stages, [spec.layers[x] for x in load.layers]
        is_first, has_head = self.stages.rank == 0, self.stages.is_last and not spec.pooling
        self.embedding = load.keep("embedding", load.embedding()) if is_first else None
        self.head = load.keep("lm_head", load.head(self.embedding)) if has_head else None
        # Kept from step to step, since graphs need fixed addresses.
        self._logits = torch.empty(0, spec.vocab_size, device=self.backend.device)
        self.input_scale, self._spec = spec.input_scale / spec.residual_scale, spec
        self._input_projection = load.keep("input projection", input_projection(load))
        norms = _stream_norms(load)
        self.first_norm = load.keep("first norm", next(norms))
        self.layers: list[Layer] = []
        for index, layer in zip(load.layers, self._layer_specs, strict=True):
            blocks: list[Any] = [x and _BLOCKS[type(x)](x, load, next(norms)) for x in layer]
            self.layers.append(load.keep(f"layers.{index}", Layer(*blocks)))
            on_layer(len(self.layers))
        self.replayable = self.backend.name == "cuda" or all(x.replayable for x in self.blocks)
        self.keeps = [layer.mixer.keeps for layer in self.layers]
        self.planners = [layer.mixer.planner for layer in self.layers]
        if spec.vision and (section := spec.vision.mrope_section):
            attention = next(x for x in spec.blocks if isinstance(x, AttentionSpec))
            table = load.rope_table(attention.rope, attention.head_dim)
            self.multimodal_rope = MultimodalRope(table, section, load.max_seq_len)
        self._running = [*range(len(self.layers))]  # The layers that `forward` runs.
        self.stream_scale = spec.residual_scale
        self._taps: dict[int, list[Tensor]] = {}

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer if block]

    @property
    def linears(self) -> list[Linear]:
        return [x for block in self.blocks for x in block.linears.values()]

    def tap(self, layers: Sequence[int], max_rows: int) -> Tensor:
        """[row, tap, hidden], in which each step leaves the inputs of those layers."""
        shape = max_rows, len(layers), self.embedding_size
        tapped = torch.zeros(shape, dtype=self.backend.dtype, device=self.backend.device)
        for layer, out in zip(layers, tapped.unbind(1), strict=True):
            self._taps.setdefault(layer, []).append(out)
        return tapped

    def abridged(self) -> Self:
        *inner, _ = self._layer_specs  # The last is finished in a way of its own.
        model = copy.copy(self)
        model._running = [*sorted({inner.index(each) for each in inner}), len(inner)]
        return model

    def with_lora(self, low_ranks: dict[Linear, LowRank]) -> Self:
        model = copy.copy(self)
        model.adapted, model.layers = True, [each.with_lora(low_ranks) for each in self.layers]
        return model

    def forward(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> Hidden:
        scale = self._spec.embedding_scale * self.input_scale
        stream = self.backend.embed(batches[0], self.embedding, self.first_norm, scale)
        if self._input_projection:
            inputs = self.backend.project(stream.values, self._input_projection)
        keeps_rows = batches[0].decode_only or self.adapted or bool(self._input_projection)
        keeps_rows |= bool(batches[0].media or self._taps.keys() & {len(self.layers), NORMED})
        for index in self._running:
            if self.on_last_quarter and index == len(self.layers) * 3 // 4:
                self.on_last_quarter()
            self._leave(index, stream)
            layer, batch = self.layers[index], batches[index]
            mixed = layer.mixer.mix(stream, batch, caches[index])
            if layer is self.layers[-1] and self.stages.is_last and not keeps_rows:
                return Unfinished(stream, mixed)
            stream = layer.finish(stream, mixed)
            if layer.per_layer_input:
                stream = layer.per_layer_input.forward(stream, inputs, batch)
            if batch.media:
                stream = self._with_deepstack(stream, batch.media, index)
        self._leave(len(self.layers), stream)
        self._leave(NORMED, stream)
        return stream

    def _leave(self, tap: int, stream: Residual) -> None:
        for out in self._taps.get(tap, ()):
            x = self.backend.normed(stream) if tap == NORMED else stream.values
            self.backend.copy(x, out[: len(x)])

    def _with_deepstack(self, stream: Residual, media: Sequence[MediaRows], index: int) -> Residual:
        """After each of the first layers, an image's rows gain one more level of its tower's."""
        added = torch.zeros_like(stream.values)
        for rows, _, _, levels in media:
            if levels is None or index + 1 >= len(levels):
                return stream
            added[rows] = levels[index + 1]
        *_, last = filter(None, self.layers[index])
        return self.backend.add(added, stream, last.next_norm)

    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor:
        if isinstance(hidden, Unfinished):
            every = torch.arange(len(rows), dtype=rows.dtype, device=rows.device)
            picked = self.backend.pick(*hidden, rows)
            hidden, rows = self.layers[-1].finish(*picked), every
        if not self.head:
            return self.backend.normed(hidden)[rows]
        logits = self.backend.logits(hidden, rows, self.head, self._spec.logit_cap or 0.0)
        if self.group.alone:
            return logits
        if len(self._logits) < len(rows):
            self._logits = logits.new_empty(len(rows), self.vocab_size)
        whole = self._logits[: len(rows)]
        parts = self.group.all_gather(logits)
        for columns, part in zip(whole.split(logits.shape[1], 1), parts, strict=False):
            columns.copy_(part[:, : columns.shape[1]])
        return whole


def _stream_norms(load: Loader) -> Iterator[Norm]:
    """Each block's from this stage's first on, and then the head's."""
    spec = load.spec
    eps = spec.norm_eps / spec.residual_scale**2
    for block in (x for layer in spec.layers[load.layers.start :] for x in layer if x):
        if block.norm:
            yield load.norm(block.norm, spec.hidden_size, eps=eps)
        else:  # It reads the stream as that is.
            yield load.backend.norm(torch.ones(spec.hidden_size, device=load.backend.device), eps)
    yield load.norm(spec.final_norm, spec.hidden_size, lambda x: x * spec.logit_scale, eps)
