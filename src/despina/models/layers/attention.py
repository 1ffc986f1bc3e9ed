"""Grouped-query attention over the paged KV cache."""

from functools import partial

import torch
from torch import Tensor

from despina.kernels.interface import AttentionParams, Batch, Norm, Residual
from despina.models.decoder import LayerCache, PagedCache
from despina.models.layers.block import Mixer
from despina.models.sharding import split_heads
from despina.models.specs import AttentionSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class Attention(Mixer):
    def __init__(self, spec: AttentionSpec, load: Loader, next_norm: Norm) -> None:
        at, dim, hidden = spec.module, spec.head_dim, Axis.whole(spec.hidden_size)
        rank, ranks = load.group.rank, load.group.size
        heads = split_heads(spec.num_heads, rank, ranks)
        kv_heads = split_heads(spec.num_kv_heads, rank, ranks)
        self.params = AttentionParams(
            len(heads), len(kv_heads), dim, spec.window, spec.cap, spec.scale, spec.output_gate
        )
        self.keeps = PagedCache(2, spec.num_kv_heads, kv_heads, dim, spec.window)
        self.planner = load.backend.attention_work, self.params
        results = Axis(spec.num_heads, heads).times(dim)
        queries = results.times(1 + spec.output_gate)
        keys = Axis(spec.num_kv_heads, kv_heads).times(dim)
        paired = partial(_paired, spec.rope.rotary_dim(dim) if spec.rope else 0, dim)
        paired_queries = partial(_paired, paired.args[0], dim * (1 + spec.output_gate))
        qkv = Linear(
            {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys},
            hidden,
            spec.qkv_bias,
            lambda q, k, v: torch.cat([paired_queries(q), paired(k), v]),
        )
        out = Linear({f"{at}.o_proj": hidden}, results, spec.out_bias, row_parallel=True)
        super().__init__(spec, load, next_norm, qkv=qkv, out=out)
        self._rope, self._qk_norms = load.rope_table(spec.rope, dim), None
        if spec.qk_norm:
            query_norm, key_norm = (load.norm(f"{at}.{x}_norm", dim, paired) for x in "qk")
            self._qk_norms = query_norm, key_norm
        self._sinks = None
        if spec.sinks:
            self._sinks = load.weights.get(f"{at}.sinks", (spec.num_heads,), (heads,)).float()

    def mix(self, stream: Residual, batch: Batch, cache: LayerCache) -> Tensor:
        qkv, params, (pages,) = self.projections["qkv"], self.params, cache
        queries = self.ops.qkv(stream, qkv, self._qk_norms, params, self._rope, pages, batch)
        return self.ops.attend(queries, params, pages, batch, self._sinks)


def _paired(rotary_dim: int, head_dim: int, rows: Tensor) -> Tensor:
    """RoPE rotates row i of a stored head with row i + rotary_dim / 2. Make them neighbours."""
    order = torch.arange(head_dim, device=rows.device)
    order[:rotary_dim] = order[:rotary_dim].view(2, rotary_dim // 2).T.flatten().clone()
    heads: Tensor = rows.unflatten(0, (-1, head_dim))
    return heads[:, order].flatten(0, 1)
