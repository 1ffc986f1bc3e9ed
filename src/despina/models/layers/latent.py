"""Multi-head latent attention (MLA), over a cache of one latent and one rotated key a position.

The up-projections are absorbed: a head's query is multiplied by that of its keys, and its result
by that of its values. So all heads attend to the cached rows themselves, as to one KV head.
"""

import torch
from torch import Tensor

from despina.kernels.interface import AttentionParams, Batch, Norm, Residual
from despina.models.decoder import LayerCache, PagedCache
from despina.models.layers.attention import paired
from despina.models.layers.block import Mixer
from despina.models.sharding import split_heads
from despina.models.specs.latent import LatentAttentionSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader

_EPS = 1e-6  # Of the latents' norms, whatever the config says of the others.


class LatentAttention(Mixer):
    """Ranks divide the heads, and each has the whole cache. `kv_b_proj` is kept in 16 bits."""

    def __init__(self, spec: LatentAttentionSpec, load: Loader, next_norm: Norm) -> None:
        at, latent, ops = spec.module, spec.latent_dim, load.backend
        heads = Axis(spec.num_heads, split_heads(spec.num_heads, load.group.rank, load.group.size))
        super().__init__(spec, load, next_norm, **_linears(spec, heads))
        key_dim = spec.rotary_dim + latent
        self.params = AttentionParams(
            len(heads.ours), 1, key_dim, scale=spec.scale, latent_dim=latent
        )
        self.keeps = PagedCache(1, 1, range(1), key_dim)
        self.planner = ops.attention_work, self.params
        self._rope = load.rope_table(spec.rope, spec.rotary_dim)
        self._norms = (
            load.norm(f"{at}.q_a_layernorm", spec.query_rank, eps=_EPS)
            if spec.query_rank
            else None,
            load.norm(f"{at}.kv_a_layernorm", latent, eps=_EPS),
        )
        widths = [spec.plain_dim, spec.value_dim]
        up = load.plain(
            load.matrix(f"{at}.kv_b_proj", heads.times(sum(widths)), Axis.whole(latent))
        )
        to_keys, to_values = up.unflatten(0, (len(heads.ours), -1)).split(widths, 1)
        self._absorb = ops.projection(to_keys.mT.flatten(0, 1), None)
        self._expand = ops.projection(to_values.flatten(0, 1).clone(), None)

    def store(self, x: Tensor | Residual, batch: Batch, cache: LayerCache) -> Tensor:
        """The latents. Returns the queries' part of the same projection."""
        projected, (pages,) = self.ops.project(x, self.projections["down"]), cache
        return self.ops.compress(projected, self._norms, self.params, self._rope, pages, batch)

    def mix(self, stream: Tensor | Residual, batch: Batch, cache: LayerCache) -> Tensor:
        ops, params, (pages,) = self.ops, self.params, cache
        queries = self.store(stream, batch, cache)
        if up := self.projections.get("queries"):
            queries = ops.project(queries, up)
        queries = ops.project_heads(queries, params.num_heads, self._absorb, self._rope, batch)
        attended = ops.attend(queries, params, pages, batch)
        return ops.project_heads(attended, params.num_heads, self._expand, None, batch)


def _linears(spec: LatentAttentionSpec, heads: Axis) -> dict[str, Linear]:
    at, rotary, hidden = spec.module, spec.rotary_dim, Axis.whole(spec.hidden_size)
    query_dim, key_dim = spec.plain_dim + rotary, spec.latent_dim + rotary

    def rotary_first(rows: Tensor, dim: int) -> Tensor:
        """A checkpoint has the rotated values last in each head."""
        rolled = rows.unflatten(0, (-1, dim)).roll(rotary, 1).flatten(0, 1)
        return rolled if spec.interleaved else paired(rotary, dim, rolled)

    def down(queries: Tensor, keys: Tensor) -> Tensor:
        queries = queries if spec.query_rank else rotary_first(queries, query_dim)
        return torch.cat([queries, rotary_first(keys, key_dim)])

    parts, linears = {f"{at}.q_proj": heads.times(query_dim)}, {}
    if spec.query_rank:
        rank, up = Axis.whole(spec.query_rank), {f"{at}.q_b_proj": heads.times(query_dim)}
        parts = {f"{at}.q_a_proj": rank}
        linears["queries"] = Linear(up, rank, fuse=lambda rows: rotary_first(rows, query_dim))
    parts[f"{at}.kv_a_proj_with_mqa"] = Axis.whole(key_dim)
    values = heads.times(spec.value_dim)
    return linears | {
        "down": Linear(parts, hidden, spec.bias, down),
        "out": Linear({f"{at}.o_proj": hidden}, values, spec.bias, row_parallel=True),
    }
