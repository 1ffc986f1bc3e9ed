"""Drafters of one layer that read the target's hidden states: MTP and EAGLE-3.

A row joins the hidden state at its position with the embedding of the next token. For the first
draft, that state comes from the target. For each further one, it is the head's own last result.

So where a prefix hit ends, the last row may have been made with another prompt's next token. That
costs a little acceptance, and saves computing the block again.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.errors import StartupError
from despina.kernels.interface import Batch, Norm, Projection, Residual
from despina.kernels.quantised import quantise
from despina.models.decoder import LayerCache
from despina.models.drafters.base import Drafter
from despina.models.drafters.config import Eagle3Options
from despina.models.layers.attention import Attention
from despina.models.layers.latent import LatentAttention
from despina.models.native import NORMED, NativeDecoder
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class HeadLoader(Loader):
    """Its decoder starts from prompt embeddings, and may have the target's output head."""

    shared_head: Projection | None = None
    # Reading the head is most of a draft. As many drafts are accepted in int8, but not in int4.
    rounds_head = False

    def embedding(self) -> None:
        return None

    def head(self, embedding: Projection | None) -> Projection:
        head = self.shared_head or super().head(None)
        if self.rounds_head:
            return self.backend.projection(quantise(head.weight, "int8"), None)
        return head


class _Head(Drafter):
    lookahead = 1
    _recycles_normed = True

    def __init__(
        self, load: HeadLoader, target: NativeDecoder, target_ids: Tensor | None, words_norm: str
    ) -> None:
        super().__init__(NativeDecoder(load), target_ids, target.vocab_size, load.max_num_tokens)
        self._embedding = target.embedding
        self._words_norm = load.norm(words_norm, load.spec.hidden_size)
        self._hidden = torch.zeros_like(self._blank)  # By row of the last call.
        self._layer = self.decoder.layers[0]

    @abstractmethod
    def _from_target(self, rows: int) -> Tensor: ...

    @abstractmethod
    def _inputs(self, hidden: Tensor, batch: Batch) -> tuple[Residual, Tensor | Residual]:
        """The layer's stream, and what its attention reads."""

    def catch_up(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> None:
        rows = len(batches[0].slots)
        hidden = self._hidden[:rows].copy_(self._from_target(rows))
        self._attention.store(self._inputs(hidden, batches[0])[1], batches[0], caches[0])

    def draft(
        self, sources: Tensor, batches: Sequence[Batch], caches: Sequence[LayerCache]
    ) -> Tensor:
        stream, read = self._inputs(self._hidden[sources], batches[0])
        stream = self._layer.finish(stream, self._attention.mix(read, batches[0], caches[0]))
        result = self._ops.normed(stream) if self._recycles_normed else stream.values
        self._hidden[: len(sources)] = result
        return self._for_target(self.decoder.logits(stream, self._every_row[: len(sources)]))

    @property
    def _attention(self) -> Attention | LatentAttention:
        assert isinstance(self._layer.mixer, Attention | LatentAttention)
        return self._layer.mixer

    def _words(self, batch: Batch) -> Tensor:
        ops = self._ops
        return ops.normed(ops.embed(self._reading(batch), self._embedding, self._words_norm))

    def _stream(self, x: Tensor, batch: Batch, norm: Norm) -> Residual:
        """On a GPU, it takes the memory of the last one."""
        return self._ops.embed(replace(batch, prompt_embeddings=x), None, norm)


class Mtp(_Head):
    """Multi-token prediction. Tensors have DeepSeek's names."""

    def __init__(self, load: HeadLoader, target: NativeDecoder) -> None:
        load.shared_head, width = target.head, load.spec.hidden_size
        at = load.spec.layers[0].mixer.module.rpartition(".")[0]
        super().__init__(load, target, None, f"{at}.enorm")
        self._hidden_norm = load.norm(f"{at}.hnorm", width)
        joining = Linear({f"{at}.eh_proj": Axis.whole(width)}, Axis.whole(2 * width))
        self._join, self._tapped = load.projection(joining), target.tap([NORMED], len(self._blank))

    def _from_target(self, rows: int) -> Tensor:
        return self._tapped[:rows, 0]

    def _inputs(self, hidden: Tensor, batch: Batch) -> tuple[Residual, Residual]:
        words = self._words(batch)
        hidden = self._ops.normed(self._stream(hidden, batch, self._hidden_norm))
        joined = self._ops.project(torch.cat([words, hidden], 1), self._join)
        stream = self._stream(joined, batch, self.decoder.first_norm)
        return stream, stream


class Eagle3(_Head):
    def __init__(self, load: HeadLoader, target: NativeDecoder, options: Eagle3Options) -> None:
        weights, spec, taps = load.weights, load.spec, options.eagle_aux_hidden_state_layer_ids
        if spec.vocab_size == target.vocab_size and not weights.has("lm_head.weight"):
            load.shared_head = target.head
        super().__init__(load, target, _target_ids(load, target), "layers.0.input_layernorm")
        self._options, self._recycles_normed = options, options.norm_output
        shape, width = (target.vocab_size, spec.hidden_size), target.embedding_size
        if weights.has("embed_tokens.weight", shape) or spec.hidden_size != width:
            own = weights.get("embed_tokens.weight", shape)
            self._embedding = load.backend.projection(own, None)
        joining = Linear({"fc": Axis.whole(spec.hidden_size)}, Axis.whole(len(taps) * width))
        self._join, self._stream_scale = load.projection(joining), target.stream_scale
        self._input_norms = []  # The weights for all taps as one, and then for each on its own.
        if options.norm_before_fc:
            self._input_norms.append(weights.get("input_norm.weight", (len(taps) * width,))[None])
        if options.fc_norm:
            each = [weights.get(f"fc_norm.{at}.weight", (width,)) for at in range(len(taps))]
            self._input_norms.append(torch.stack(each))
        self._eps, self._tapped = spec.norm_eps, target.tap(taps, len(self._blank))

    def _from_target(self, rows: int) -> Tensor:
        x = self._tapped[:rows]
        x = x if self._stream_scale == 1 else x * self._stream_scale
        for weight in self._input_norms:
            x = F.rms_norm(x.view(rows, *weight.shape), weight.shape[1:], eps=self._eps) * weight
        return self._ops.project(x.flatten(1), self._join)

    def _inputs(self, hidden: Tensor, batch: Batch) -> tuple[Residual, Tensor]:
        words, norm = self._words(batch), self.decoder.first_norm
        stream = self._stream(hidden, batch, norm)
        normed = self._ops.normed(stream)
        if self._options.norm_before_residual:
            stream = self._stream(normed, batch, norm)
        return stream, torch.cat([words, normed], 1)


def _target_ids(load: Loader, target: NativeDecoder) -> Tensor | None:
    """`d2t` holds how far each of the target's ids lies above the head's own."""
    if (size := load.spec.vocab_size) == target.vocab_size:
        return None
    offsets = load.weights.integers("d2t", (size,))
    ids = offsets + torch.arange(size, device=offsets.device)
    if ids.min() < 0 or ids.max() >= target.vocab_size:
        raise StartupError("Its d2t names tokens that this model lacks. It is for another model.")
    return ids
