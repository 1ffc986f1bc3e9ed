"""Whisper, as a decoder whose prompts begin with a window of sound.

A layer has one paged cache. The window's rows only store their keys and values there, for
cross-attention. The text follows in the next blocks, so self-attention reads the same block table
from a later column. To the engine, the two attentions are two layers that share their pages.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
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
from despina.models.decoder import Decoder, Encoding, Hidden, LayerCache, PagedCache, SharedCache
from despina.models.specs import AttentionSpec, LayerSpec, MlpSpec
from despina.models.timestamps import TimestampRules
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class _CrossAttention(NamedTuple):
    norm: LayerNorm
    query: Projection
    kv: Projection
    out: Projection


class _Layer:
    """Each norm comes before the block that it is named for."""

    def __init__(self, load: Loader, spec: LayerSpec, *, decodes: bool) -> None:
        assert isinstance(spec.feed_forward, MlpSpec)
        at, width = spec.mixer.module, load.spec.hidden_size
        hidden, inner = Axis.whole(width), Axis.whole(spec.feed_forward.width)

        def dense(module: str, inputs: Axis = hidden, outputs: Axis = hidden) -> Projection:
            return load.projection(Linear({f"{at}.{module}": outputs}, inputs, bias=True))

        def fused(module: str, parts: str) -> Projection:
            """Keys have no bias."""
            names = [f"{at}.{module}.{part}_proj" for part in parts]
            matrices = {name: load.matrix(name, hidden, hidden) for name in names}
            biases = [load.weights.get(f"{x}.bias", (width,)) for x in names if "k_proj" not in x]
            biases.insert(parts.index("k"), torch.zeros_like(biases[0]))
            weight = load.rounded(load.joined(lambda *rows: torch.cat(rows), matrices))
            return load.backend.projection(weight, torch.cat(biases))

        self.norm = load.layer_norm(f"{at}.self_attn_layer_norm")
        self.qkv, self.out = fused("self_attn", "qkv"), dense("self_attn.out_proj")
        self.mlp_norm = load.layer_norm(f"{at}.final_layer_norm")
        self.up, self.down = dense("fc1", outputs=inner), dense("fc2", inputs=inner)
        if decodes:
            self.cross = _CrossAttention(
                load.layer_norm(f"{at}.encoder_attn_layer_norm"),
                dense("encoder_attn.q_proj"),
                fused("encoder_attn", "kv"),
                dense("encoder_attn.out_proj"),
            )


class _Encoder:
    def __init__(self, load: Loader) -> None:
        speech, width, self._ops = load.spec.speech, load.spec.hidden_size, load.backend
        assert speech

        def tensor(name: str, *shape: int) -> Tensor:
            return load.weights.floats(f"encoder.{name}", shape).to(self._ops.dtype)

        self._convolutions = [
            (tensor(f"conv{n}.weight", width, inputs, 3), tensor(f"conv{n}.bias", width))
            for n, inputs in ((1, speech.info.num_mel_bins), (2, width))
        ]
        self._positions = tensor("embed_positions.weight", speech.info.num_positions, width)
        self._layers = [_Layer(load, each, decodes=False) for each in speech.layers]
        self._norms = [*(x.norm for x in self._layers), load.layer_norm("encoder.layer_norm")]
        self._params, self._num_tokens = _params(speech.layers), speech.info.num_tokens
        work = self._ops.packed_work(np.array([len(self._positions)], np.int32))
        self._work = torch.from_numpy(work).to(self._ops.device)

    def encode(self, mel: Tensor) -> Encoding:
        ops = self._ops
        for stride, (weight, bias) in enumerate(self._convolutions, 1):
            mel = F.gelu(F.conv1d(mel, weight, bias, stride, padding=1))
        stream = (mel.T + self._positions).contiguous()
        x = layer_normed(stream, self._norms[0]).to(ops.dtype)
        for done, layer in enumerate(self._layers, 1):
            attended = ops.attend_packed(x, layer.qkv, self._params, self._work)
            ops.project_norm(attended, layer.out, stream, layer.mlp_norm, x)
            inner = ops.project_gelu(x, layer.up)
            ops.project_norm(inner, layer.down, stream, self._norms[done], x)
            yield done / len(self._layers)
        return F.pad(x, (0, 0, 0, self._num_tokens - len(x)))[None]


@dataclass(frozen=True)
class _Planning:
    backend: Backend
    params: AttentionParams
    first_text: int  # Its position in a sequence.
    last_sound: int

    def text(self, spans: Spans) -> Spans:
        starts = np.maximum(spans.starts, self.first_text)
        counts = spans.starts + spans.counts - starts
        return Spans(*(x[counts > 0] for x in (spans.slots, starts - self.first_text, counts)))


def _plan_self(spans: Spans, planning: _Planning) -> Int32Array:
    return planning.backend.attention_work(planning.text(spans), planning.params)


def _plan_cross(spans: Spans, planning: _Planning) -> Int32Array:
    """Each row of text is a decode that stands at the sound's last position."""
    text = planning.text(spans)
    ones = np.ones(text.counts.sum(), np.int32)
    decodes = Spans(text.slots.repeat(text.counts), ones * planning.last_sound, ones)
    return planning.backend.attention_work(decodes, planning.params)


class WhisperDecoder(Decoder):
    def __init__(self, load: Loader, on_layer: Callable[[int], None]) -> None:
        spec, self.backend, self.group = load.spec, load.backend, load.group
        assert spec.speech
        info, width, params = spec.speech.info, spec.hidden_size, _params(spec.layers)
        self._planning = _Planning(self.backend, params, info.num_tokens, info.num_positions - 1)
        self.encode_media = _Encoder(load).encode
        self.restrict = TimestampRules(info, spec.vocab_size, self.backend.device).apply
        self._words, self._positions = (
            load.weights.get(f"decoder.embed_{name}.weight", (rows, width))
            for name, rows in (
                ("tokens", spec.vocab_size),
                ("positions", spec.max_position_embeddings),
            )
        )
        self._head, self._layers = load.head(None), []
        self.keeps, self.planners = [], []
        for index, layer in enumerate(spec.layers):
            self._layers.append(_Layer(load, layer, decodes=True))
            pages = PagedCache(2, params.num_heads, range(params.num_heads), params.head_dim)
            self.keeps += pages, SharedCache(2 * index)
            self.planners += (_plan_self, self._planning), (_plan_cross, self._planning)
            on_layer(index + 1)
        self._norms = [*(x.norm for x in self._layers), load.layer_norm("decoder.layer_norm")]
        self._no_rope = load.rope_table(None, params.head_dim)
        # Graphs need a fixed address.
        self._hidden = self._words.new_zeros(load.max_num_tokens, width, dtype=self.backend.dtype)
        self.embedding_size, self.replayable = width, self.backend.name == "cuda"

    def forward(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> Residual:
        (batch, cross), pages = batches[:2], [each for (each,) in caches[::2]]
        hidden, rows = self._hidden[: len(batch.slots)], _text_rows(batch)
        for media in batch.media:
            assert media.levels is not None
            slots, positions = (x[media.rows].clone() for x in (batch.slots, batch.positions))
            self._store(media.levels[0], pages, replace(batch, slots=slots, positions=positions))
        if len(slots := batch.slots[rows]):
            text = replace(batch, slots=slots, positions=batch.positions[rows])
            hidden[rows] = self._decode(text, cross.work, pages)
        return Residual(hidden, hidden)

    def logits(self, hidden: Hidden, rows: Tensor) -> Tensor:
        return self.backend.own_logits(self.backend.project(self._hidden[rows], self._head))

    def _store(self, sound: Tensor, pages: list[Tensor], batch: Batch) -> None:
        ops, params = self.backend, self._planning.params
        for layer, cache in zip(self._layers, pages, strict=True):
            projected = F.pad(ops.project(sound, layer.cross.kv), (params.query_width, 0))
            ops.place(projected, params, self._no_rope, cache, batch)

    def _decode(self, batch: Batch, cross_work: Tensor, pages: list[Tensor]) -> Tensor:
        ops, params, first_text = self.backend, self._planning.params, self._planning.first_text
        # Padding has any id, and position 0.
        ids = batch.tokens[batch.slots, batch.positions] % len(self._words)
        positions = (batch.positions - first_text).clamp_(min=0)
        tables = batch.block_tables[:, first_text // ops.block_size :]
        own = replace(batch, positions=positions, block_tables=tables)
        last_sound = torch.full_like(positions, self._planning.last_sound)
        cross = replace(batch, positions=last_sound, work=cross_work)
        stream = self._words[ids].to(ops.dtype) + self._positions[positions]
        x = layer_normed(stream, self._norms[0]).to(ops.dtype)
        for layer, cache, next_norm in zip(self._layers, pages, self._norms[1:], strict=True):
            queries = ops.place(ops.project(x, layer.qkv), params, self._no_rope, cache, own)
            attended = ops.attend(queries, params, cache, own)
            ops.project_norm(attended, layer.out, stream, layer.cross.norm, x)
            attended = ops.attend(ops.project(x, layer.cross.query), params, cache, cross)
            ops.project_norm(attended, layer.cross.out, stream, layer.mlp_norm, x)
            ops.project_norm(ops.project_gelu(x, layer.up), layer.down, stream, next_norm, x)
        return x


def _text_rows(batch: Batch) -> Tensor | slice:
    if not batch.media:
        return slice(None)
    ends = [0, *(end for x in batch.media for end in (x.rows.start, x.rows.stop)), len(batch.slots)]
    gaps = [*pairwise(ends)][::2]
    return torch.cat([torch.arange(*each, device=batch.slots.device) for each in gaps])


def _params(layers: Sequence[LayerSpec]) -> AttentionParams:
    attention = layers[0].mixer
    assert isinstance(attention, AttentionSpec)
    return AttentionParams(attention.num_heads, attention.num_heads, attention.head_dim)
