"""The decoder of Llama, which Mistral, Qwen2 and Qwen3 vary by a window, a bias and a norm."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from despina.kernels.interface import Backend, Batch, Heads, Norm, Projection, Residual
from despina.models.config import ModelConfig
from despina.models.rope import rope_table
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


class Llama:
    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend,
        max_seq_len: int,
        on_layer: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.config, self.backend = config, backend
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        self.rope = rope_table(config.rope, config.head_dim, max_seq_len, backend.device)
        load = _Loader(config, weights, backend)
        self.embedding = load.table("model.embed_tokens")
        self.head = self.embedding if config.tie_word_embeddings else load.table("lm_head")
        self.first_norm = load.norm("model.layers.0.input_layernorm")
        self.layers = []
        for index in range(config.num_hidden_layers):
            self.layers.append(load.layer(index))
            on_layer(index + 1)

    def first_layers(self, count: int) -> Self:
        """A shallower model on the same weights. It launches the same kernels."""
        shallow = copy.copy(self)
        shallow.layers = self.layers[:count]
        return shallow

    def new_cache(self, num_blocks: int) -> Tensor:
        """[layer, block, (key, value), kv head, block_size * dim]"""
        heads, backend = self.heads, self.backend
        shape = (len(self.layers), num_blocks, 2, heads.num_kv, backend.block_size * heads.dim)
        return torch.zeros(shape, dtype=backend.dtype, device=backend.device)

    def forward(self, batch: Batch, cache: Tensor) -> Residual:
        ops, heads = self.backend, self.heads
        stream = ops.embed(batch, self.embedding, self.first_norm)
        for layer, pages in zip(self.layers, cache, strict=True):
            queries = ops.qkv(stream, layer.qkv, layer.qk_norms, heads, self.rope, pages, batch)
            attended = ops.attend(queries, heads, layer.window, pages, batch)
            stream = ops.project_add(attended, layer.out, stream, layer.mlp_norm)
            inner = ops.swiglu(stream, layer.gate_up)
            stream = ops.project_add(inner, layer.down, stream, layer.next_norm)
        return stream

    def logits(self, stream: Residual, rows: Tensor) -> Tensor:
        return self.backend.logits(stream, rows, self.head)


class _Loader:
    """Turns a checkpoint's tensors into the fused layouts of the kernel interface."""

    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend) -> None:
        self._config, self._weights, self._backend = config, weights, backend

    def table(self, name: str) -> Projection:
        shape = (self._config.vocab_size, self._config.hidden_size)
        return self._backend.projection(self._weights.get(f"{name}.weight", *shape), None)

    def norm(self, name: str) -> Norm:
        weight = self._weights.get(f"{name}.weight", self._config.hidden_size)
        return self._backend.norm(weight, self._config.rms_norm_eps)

    def layer(self, index: int) -> Layer:
        config, at = self._config, f"model.layers.{index}"
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = (
            n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
        )
        last = index + 1 == config.num_hidden_layers
        return Layer(
            qkv=self._projection(
                {f"{at}.self_attn.{x}_proj": size for x, size in (("q", q), ("k", kv), ("v", kv))},
                hidden,
                config.qkv_bias,
                lambda q, k, v: torch.cat([self._paired(q), self._paired(k), v]),
            ),
            qk_norms=(self._head_norm(at, "q"), self._head_norm(at, "k"))
            if config.qk_norm
            else None,
            window=config.window(index),
            out=self._projection({f"{at}.self_attn.o_proj": hidden}, q, config.attention_bias),
            mlp_norm=self.norm(f"{at}.post_attention_layernorm"),
            gate_up=self._projection(
                {f"{at}.mlp.gate_proj": inner, f"{at}.mlp.up_proj": inner},
                hidden,
                config.mlp_bias,
                lambda gate, up: torch.stack([gate, up], dim=1).flatten(0, 1),
            ),
            down=self._projection({f"{at}.mlp.down_proj": hidden}, inner, config.mlp_bias),
            next_norm=self.norm(
                "model.norm" if last else f"model.layers.{index + 1}.input_layernorm"
            ),
        )

    def _projection(
        self,
        parts: dict[str, int],  # Each part's name and number of outputs.
        in_features: int,
        biased: bool,
        fuse: Callable[..., Tensor] = lambda only: only,
    ) -> Projection:
        def fused(kind: str, *columns: int) -> Tensor:
            get = self._weights.get
            return fuse(*(get(f"{name}.{kind}", size, *columns) for name, size in parts.items()))

        bias = fused("bias") if biased else None
        return self._backend.projection(fused("weight", in_features), bias)

    def _head_norm(self, layer: str, kind: str) -> Norm:
        weight = self._weights.get(f"{layer}.self_attn.{kind}_norm.weight", self._config.head_dim)
        return self._backend.norm(self._paired(weight), self._config.rms_norm_eps)

    def _paired(self, rows: Tensor) -> Tensor:
        """A checkpoint's RoPE turns row i of a head with row i + dim / 2. Make them neighbours."""
        halves: Tensor = rows.unflatten(0, (-1, 2, self._config.head_dim // 2))
        return halves.transpose(1, 2).flatten(0, 2)
