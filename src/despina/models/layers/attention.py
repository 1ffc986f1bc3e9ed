"""Grouped-query attention over the paged KV cache."""

from functools import partial

import torch
from torch import Tensor

from despina.kernels.interface import AttentionParams, Batch, Norm, Residual
from despina.models.layers.block import Mixer
from despina.models.sharding import split_heads
from despina.models.specs import AttentionSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class Attention(Mixer):
    def __init__(self, spec: AttentionSpec, load: Loader, next_norm: Norm) -> None:
        at, dim, hidden = spec.module, spec.head_dim, Axis.whole(spec.hidden_size)
        heads, kv_heads = split_heads(spec, load.group.rank, load.group.size)
        self.params = AttentionParams(len(heads), len(kv_heads), dim, spec.window, scale=spec.scale)
        queries = Axis(spec.num_heads, heads).times(dim)
        keys = Axis(spec.num_kv_heads, kv_heads).times(dim)
        paired = partial(_paired, dim)
        qkv = Linear(
            {f"{at}.q_proj": queries, f"{at}.k_proj": keys, f"{at}.v_proj": keys},
            hidden,
            spec.qkv_bias,
            lambda q, k, v: torch.cat([paired(q), paired(k), v]),
        )
        out = Linear({f"{at}.o_proj": hidden}, queries, spec.out_bias, row_parallel=True)
        super().__init__(load, next_norm, qkv=qkv, out=out)
        self._rope, self._qk_norms = load.rope_table(spec.rope, dim), None
        if spec.qk_norm:
            query_norm, key_norm = (load.norm(f"{at}.{x}_norm", dim, paired) for x in "qk")
            self._qk_norms = query_norm, key_norm

    def mix(self, stream: Residual, batch: Batch, cache: Tensor) -> Tensor:
        qkv, params = self.projections["qkv"], self.params
        queries = self.ops.qkv(stream, qkv, self._qk_norms, params, self._rope, cache, batch)
        return self.ops.attend(queries, params, cache, batch)


def _paired(head_dim: int, rows: Tensor) -> Tensor:
    """A checkpoint's RoPE turns row i of a head with row i + dim / 2. Make them neighbours."""
    halves: Tensor = rows.unflatten(0, (-1, 2, head_dim // 2))
    return halves.transpose(1, 2).flatten(0, 2)
