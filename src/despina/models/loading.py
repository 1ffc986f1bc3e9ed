"""From a checkpoint's tensors to one rank's layers, in the fused layouts of the kernels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.interface import Backend, Norm, Projection
from despina.models.config import ModelConfig
from despina.models.group import Group
from despina.models.sharding import shard_of
from despina.models.weights import Weights


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Projection
    qk_norms: tuple[Norm, Norm] | None
    window: int | None
    out: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection
    next_norm: Norm  # Of the next layer's input, or of the last layer's output.


@dataclass(frozen=True)
class _Axis:
    size: int
    ours: range


class Loader:
    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend, group: Group):
        self._config, self._weights, self._backend, self._group = config, weights, backend, group
        shard, dim = shard_of(config, group.rank, group.size), config.head_dim
        self._queries, self._keys = (
            _Axis(count * dim, range(ours.start * dim, ours.stop * dim))
            for count, ours in (
                (config.num_attention_heads, shard.query_heads),
                (config.num_key_value_heads, shard.kv_heads),
            )
        )
        self._hidden = _Axis(config.hidden_size, range(config.hidden_size))
        self._inner = _Axis(config.intermediate_size, shard.inner)
        self._words = _Axis(config.vocab_size, shard.vocabulary)

    def embedding(self) -> Projection:
        """All of it, which saves the ranks an exchange in every step."""
        shape = self._words.size, self._hidden.size
        return self._backend.projection(self._weights.get("model.embed_tokens.weight", shape), None)

    def head(self) -> Projection:
        name = "model.embed_tokens" if self._config.tie_word_embeddings else "lm_head"
        words = self._words
        weight = self._weights.get(f"{name}.weight", (words.size, self._hidden.size), (words.ours,))
        if padding := -(-words.size // self._group.size) - len(weight):  # To the others' width.
            weight = F.pad(weight, (0, 0, 0, padding))
        return self._backend.projection(weight, None)

    def norm(self, name: str) -> Norm:
        weight = self._weights.get(f"{name}.weight", (self._hidden.size,))
        return self._backend.norm(weight, self._config.rms_norm_eps)

    def layer(self, index: int) -> Layer:
        config, at = self._config, f"model.layers.{index}"
        qkv = {"q": self._queries, "k": self._keys, "v": self._keys}
        last = index + 1 == config.num_hidden_layers
        return Layer(
            qkv=self._projection(
                {f"{at}.self_attn.{x}_proj": outputs for x, outputs in qkv.items()},
                self._hidden,
                config.qkv_bias,
                lambda q, k, v: torch.cat([self._paired(q), self._paired(k), v]),
            ),
            qk_norms=(self._head_norm(at, "q"), self._head_norm(at, "k"))
            if config.qk_norm
            else None,
            window=config.window(index),
            out=self._summed(f"{at}.self_attn.o_proj", self._queries, config.attention_bias),
            mlp_norm=self.norm(f"{at}.post_attention_layernorm"),
            gate_up=self._projection(
                {f"{at}.mlp.{x}_proj": self._inner for x in ("gate", "up")},
                self._hidden,
                config.mlp_bias,
                lambda gate, up: torch.stack([gate, up], dim=1).flatten(0, 1),
            ),
            down=self._summed(f"{at}.mlp.down_proj", self._inner, config.mlp_bias),
            next_norm=self.norm(
                "model.norm" if last else f"model.layers.{index + 1}.input_layernorm"
            ),
        )

    def _summed(self, name: str, inputs: _Axis, biased: bool) -> Projection:
        """Each rank has some of the inputs, and only the first has the bias."""
        part = self._projection({name: self._hidden}, inputs, biased and not self._group.rank)
        return part if self._group.alone else replace(part, reduce=self._group.sum)

    def _projection(
        self,
        parts: dict[str, _Axis],  # Each part's name and outputs.
        inputs: _Axis,
        biased: bool,
        fuse: Callable[..., Tensor] = lambda only: only,
    ) -> Projection:
        def fused(kind: str, *more: _Axis) -> Tensor:
            return fuse(*(self._get(f"{name}.{kind}", axis, *more) for name, axis in parts.items()))

        return self._backend.projection(fused("weight", inputs), fused("bias") if biased else None)

    def _get(self, name: str, *axes: _Axis) -> Tensor:
        return self._weights.get(name, (*(x.size for x in axes),), (*(x.ours for x in axes),))

    def _head_norm(self, layer: str, kind: str) -> Norm:
        name = f"{layer}.self_attn.{kind}_norm.weight"
        weight = self._weights.get(name, (self._config.head_dim,))
        return self._backend.norm(self._paired(weight), self._config.rms_norm_eps)

    def _paired(self, rows: Tensor) -> Tensor:
        """A checkpoint's RoPE turns row i of a head with row i + dim / 2. Make them neighbours."""
        halves: Tensor = rows.unflatten(0, (-1, 2, self._config.head_dim // 2))
        return halves.transpose(1, 2).flatten(0, 2)
