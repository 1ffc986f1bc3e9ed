"""Grouped-query attention over the paged KV cache."""

from functools import partial

import torch
from torch import Tensor

from despina.kernels.bidirectional import attend_both_ways
from despina.kernels.interface import AttentionParams, Batch, Norm, Residual
from despina.models.decoder import LayerCache, PagedCache, SharedCache
from despina.models.layers.block import Mixer
from despina.models.sharding import split_heads
from despina.models.specs import AttentionSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class Attention(Mixer):
    def __init__(self, spec: AttentionSpec, load: Loader, next_norm: Norm) -> None:
        at, dim, hidden = spec.module, spec.head_dim, Axis.whole(spec.hidden_size)
        heads, kv_heads = (
            Axis(count, split_heads(count, load.group.rank, load.group.size))
            for count in (spec.num_heads, spec.num_kv_heads)
        )
        out = Linear({f"{at}.o_proj": hidden}, heads.times(dim), spec.out_bias, row_parallel=True)
        super().__init__(spec, load, next_norm, qkv=_qkv(spec, heads, kv_heads), out=out)
        self.params = AttentionParams(
            *(len(heads.ours), len(kv_heads.ours), dim, spec.window, spec.cap, spec.scale),
            gated=spec.output_gate,
            value_norm=spec.value_norm,
        )
        self.planner = load.backend.attention_work, self.params
        self.keeps = PagedCache(2, spec.num_kv_heads, kv_heads.ours, dim, spec.window)
        if spec.kv_layer is not None:
            self.keeps = SharedCache(spec.kv_layer)
        self._rope, self._qk_norms, self._sinks = load.rope_table(spec.rope, dim), None, None
        self._bidirectional = spec.bidirectional
        if spec.qk_norm:
            norm = partial(load.norm, size=dim, change=partial(paired, spec.rotary_dim, dim))
            query_norm = norm(f"{at}.q_norm")
            self._qk_norms = (
                query_norm,
                norm(f"{at}.k_norm") if spec.kv_layer is None else query_norm,
            )
        if spec.sinks:
            sinks = load.weights.floats(f"{at}.sinks", (spec.num_heads,))
            self._sinks = sinks[heads.ours.start : heads.ours.stop].clone()

    def store(self, x: Tensor | Residual, batch: Batch, cache: LayerCache) -> Tensor:
        """The keys and values. Returns the queries."""
        qkv, (pages,) = self.projections["qkv"], cache
        return self.ops.qkv(x, qkv, self._qk_norms, self.params, self._rope, pages, batch)

    def mix(self, stream: Tensor | Residual, batch: Batch, cache: LayerCache) -> Tensor:
        queries, params, (pages,) = self.store(stream, batch, cache), self.params, cache
        attended = self.ops.attend(queries, params, pages, batch, self._sinks)
        for media in batch.media if self._bidirectional else ():
            attended[media.rows] = attend_both_ways(self.ops, queries, params, pages, batch, media)
        return attended


def _qkv(spec: AttentionSpec, heads: Axis, kv_heads: Axis) -> Linear:
    at, dim, query_dim = spec.module, spec.head_dim, spec.head_dim * (1 + spec.output_gate)

    def fuse(queries: Tensor, *others: Tensor) -> Tensor:
        """Keys that serve as values too are there twice, since values get no RoPE."""
        stored = [paired(spec.rotary_dim, dim, others[0]), others[-1]] if others else []
        return torch.cat([paired(spec.rotary_dim, query_dim, queries), *stored])

    parts = {f"{at}.q_proj": heads.times(query_dim)}
    parts |= {f"{at}.{name}": kv_heads.times(dim) for name in spec.kv_projections}
    return Linear(parts, Axis.whole(spec.input_size or spec.hidden_size), spec.qkv_bias, fuse)


def paired(rotary_dim: int, head_dim: int, rows: Tensor) -> Tensor:
    """RoPE rotates row i of a stored head with row i + rotary_dim / 2. Make them neighbours."""
    order = torch.arange(head_dim, device=rows.device)
    order[:rotary_dim] = order[:rotary_dim].view(2, rotary_dim // 2).T.flatten().clone()
    heads: Tensor = rows.unflatten(0, (-1, head_dim))
    return heads[:, order].flatten(0, 1)
