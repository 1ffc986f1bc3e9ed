"""The `Backend` for NVIDIA GPUs."""

import math
from dataclasses import replace
from typing import Literal

import torch
import triton.language as tl
from torch import Tensor

from despina.kernels import encoder
from despina.kernels.cuda import epilogues
from despina.kernels.cuda.attention import latent, paged_attention, work
from despina.kernels.cuda.attention.packed_attention import QUERIES_EACH, attend_packed
from despina.kernels.cuda.epilogues import Epilogue, HeadNorms, RopeCache
from despina.kernels.cuda.experts import routing
from despina.kernels.cuda.experts import tiles as expert_tiles
from despina.kernels.cuda.experts.mixture import apply_experts
from despina.kernels.cuda.launch import Card, Launcher, Policy
from despina.kernels.cuda.layer_norm import add_layer_norm
from despina.kernels.cuda.linear import gemm, tiles
from despina.kernels.cuda.linear.dispatch import Dispatcher
from despina.kernels.cuda.linear.packed import PANEL, Packed, pack
from despina.kernels.cuda.per_layer_input import per_layer_input
from despina.kernels.cuda.recurrent.layer import recur
from despina.kernels.cuda.recurrent.state import state_shapes
from despina.kernels.cuda.residual import FusedResidual, RowScale, add_normed, embed, gather_rows
from despina.kernels.cuda.sampling import sampler
from despina.kernels.cuda.sampling.bitmask import apply_bitmask
from despina.kernels.interface import (
    SWIGLU,
    Activation,
    AttentionParams,
    Batch,
    Branches,
    ExpertWeights,
    Int32Array,
    LayerNorm,
    Norm,
    PerLayerTable,
    Projection,
    RecurrentParams,
    RecurrentWeights,
    Residual,
    Router,
    Routes,
    Spans,
    StateShapes,
)
from despina.kernels.quantised import Matrix, padded_stack
from despina.kernels.reference import by_position
from despina.kernels.sampling import SamplingState


class CudaBackend:
    """With few rows, a layer is five launches: four GEMMs with fused epilogues, and attention.

    The residual stream, attention's output, the logits and the sampled tokens live in buffers that
    the next step reuses.
    """

    name: Literal["cuda", "cpu", "reference"] = "cuda"
    block_size = work.BLOCK_SIZE

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        max_rows: int,
        max_samples: int,
        card: Card | None = None,
        policy: Policy | None = None,
    ) -> None:
        self.device, self.dtype = device, dtype
        self._max_rows, self._max_samples = max_rows, max_samples
        self._card, self._policy = card or Card.of(device), policy or Policy()
        self._launch = Launcher(device, self._card, self._policy, max_samples)
        self._linear = Dispatcher(self._launch)

    @property
    def has_unpacked(self) -> bool:
        return self._linear.has_unpacked

    def projection(self, weight: Matrix, bias: Tensor | None) -> Projection:
        if isinstance(weight, Tensor):
            return Projection(weight.contiguous(), bias, len(weight), weight.shape[1])
        return pack(weight, bias, self.dtype)

    def stack(self, weight: Matrix, bias: Tensor | None, count: int) -> Projection:
        padded = padded_stack(weight, bias, count, 1 if isinstance(weight, Tensor) else PANEL)
        return replace(self.projection(*padded), out_features=weight.shape[0] // count)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        # The residual is multiplied by the weight before it is normalised, and must fit in fp16.
        gain = 2.0 ** math.frexp(float(weight.abs().max()))[1]
        return Norm(weight.float() / gain, eps, gain)

    def attention_work(self, spans: Spans, params: AttentionParams) -> Int32Array:
        return work.plan(self._card, self._policy, spans, params)

    def embed(
        self, batch: Batch, table: Projection | None, norm: Norm, scale: float = 1.0
    ) -> Residual:
        words = (
            table.weight if table else norm.weight.new_empty(0, len(norm.weight), dtype=self.dtype)
        )
        return embed(self._launch, batch, words, norm, scale, self._max_rows)

    def renormed(self, stream: Residual, norm: Norm) -> Residual:
        assert isinstance(stream, FusedResidual)
        normed = gather_rows(self._launch, stream.values, None, None, norm.weight)
        return replace(
            stream, normed=normed, scale=stream.scale._replace(eps=norm.eps, gain=norm.gain)
        )

    def normed(self, stream: Residual) -> Tensor:
        assert isinstance(stream, FusedResidual)
        return gather_rows(self._launch, stream.normed, stream.scale, None)

    def copy(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def project(self, x: Tensor | Residual, projection: Projection) -> Tensor:
        x, scale = _rows_and_scale(x)
        out = x.new_empty(len(x), projection.out_features)
        if scale is None and projection.bias is None:
            self._linear.multiply(x, projection, out)
        else:
            self._linear.project(x, scale, projection, epilogues.store(out))
        return projection.reduce(out) if projection.reduce else out

    def qkv(
        self,
        x: Tensor | Residual,
        projection: Projection,
        qk_norms: tuple[Norm, Norm] | None,
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        x, scale = _rows_and_scale(x)
        queries, epilogue = self._rope_epilogue(x, qk_norms, params, rope, cache, batch)
        is_plain = not (isinstance(projection, Packed) or projection.low_rank)
        shape = len(x), projection.out_features, projection.in_features, params.head_dim
        may_fuse = is_plain and not self._policy.deterministic
        if qk_norms and may_fuse and (tile := tiles.choose_head_tile(self._card, *shape)):
            gemm.matmul(self._launch, x, scale, projection, epilogue, tile)
        elif qk_norms:
            result = self._linear.multiply(
                x, projection, x.new_empty(len(x), projection.out_features)
            )
            gemm.apply_epilogue(
                self._launch, result, scale, projection.bias, epilogue, params.head_dim
            )
        else:
            self._linear.project(x, scale, projection, epilogue)
        return queries

    def place(
        self, projected: Tensor, params: AttentionParams, rope: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        queries, epilogue = self._rope_epilogue(projected, None, params, rope, cache, batch)
        gemm.apply_epilogue(self._launch, projected, None, None, epilogue)
        return queries

    def attend(
        self,
        queries: Tensor,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, width = len(queries), params.num_heads * params.value_dim
        out = self._launch.buffer("attended", queries.dtype, self._max_rows, width)[:rows]
        paged_attention.attend(self._launch, queries, params, cache, batch, sinks, out)
        return out

    def keys_and_values(self, pages: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        return by_position(pages[:, 0], dim), by_position(pages[:, 1], dim)

    def recurrent_state(self, params: RecurrentParams) -> StateShapes:
        return state_shapes(params, self.dtype)

    def recur(
        self,
        projected: Tensor,
        gates: Tensor,
        params: RecurrentParams,
        weights: RecurrentWeights,
        state: tuple[Tensor, ...],
        batch: Batch,
    ) -> Tensor:
        return recur(self._launch, projected, gates, params, weights, state, batch, self._max_rows)

    def compress(
        self,
        projected: Tensor,
        norms: tuple[Norm | None, Norm],
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        return latent.compress(self._launch, projected, norms, params, rope, cache, batch)

    def project_heads(
        self, x: Tensor, heads: int, each: Projection, rope: Tensor | None, batch: Batch
    ) -> Tensor:
        return latent.project_heads(self._launch, x, heads, each, rope, batch, self._max_rows)

    def per_layer_input(
        self, gates: Tensor, projected: Tensor, layer: PerLayerTable, batch: Batch
    ) -> Tensor:
        return per_layer_input(self._launch, gates, projected, layer, batch)

    def glu(self, stream: Residual, gate_up: Projection, activation: Activation = SWIGLU) -> Tensor:
        assert isinstance(stream, FusedResidual)
        out = stream.normed.new_empty(len(stream.normed), activation.width(gate_up))
        self._linear.project(stream.normed, stream.scale, gate_up, epilogues.glu(out, activation))
        return out

    def add(
        self,
        x: Tensor | Branches,
        stream: Residual,
        norm: Norm,
        post_norm: Norm | None = None,
        scale: float = 1.0,
    ) -> Residual:
        assert isinstance(stream, FusedResidual)
        if post_norm:
            add_normed(self._launch, x, post_norm, stream, norm, scale)
        else:
            assert isinstance(x, Tensor) and scale == 1
            gemm.apply_epilogue(self._launch, x, None, None, self._residual_add(stream, norm))
        return stream.after(norm)

    def project_add(
        self, x: Tensor, projection: Projection, stream: Residual, norm: Norm
    ) -> Residual:
        assert isinstance(stream, FusedResidual)
        if projection.reduce:
            return self.add(self.project(x, projection), stream, norm)
        self._linear.project(x, None, projection, self._residual_add(stream, norm))
        return stream.after(norm)

    def route(self, stream: Residual, router: Router) -> Routes:
        assert isinstance(stream, FusedResidual)
        x, weight, logits = routing.router_input(stream, router), router.projection, None
        if self._policy.deterministic or not expert_tiles.projects_while_routing(len(x), router):
            logits = x.new_empty(len(x), weight.out_features, dtype=torch.float32)
            self._linear.multiply(x, weight, logits)
        return routing.route(self._launch, stream, router, logits, self._max_rows)

    def experts(
        self, stream: Residual, routes: Routes, experts: ExpertWeights, shared: Tensor | None
    ) -> Tensor:
        out = torch.empty_like(stream.values)
        apply_experts(self._launch, stream, routes, experts, shared, epilogues.store(out))
        return experts.reduce(out) if experts.reduce else out

    def experts_add(
        self,
        stream: Residual,
        routes: Routes,
        experts: ExpertWeights,
        shared: Tensor | None,
        norm: Norm,
    ) -> Residual:
        assert isinstance(stream, FusedResidual)
        if experts.reduce:
            return self.add(self.experts(stream, routes, experts, shared), stream, norm)
        epilogue = self._residual_add(stream, norm)
        apply_experts(self._launch, stream, routes, experts, shared, epilogue)
        return stream.after(norm)

    def packed_work(self, lengths: Int32Array) -> Int32Array:
        return encoder.plan(lengths, QUERIES_EACH)

    def attend_packed(
        self, x: Tensor, qkv: Projection, params: AttentionParams, work: Tensor
    ) -> Tensor:
        if isinstance(qkv, Packed) or self._linear.tile(len(x), *qkv.weight.shape):
            projected = self.project(x, qkv)
        else:  # cuBLAS adds the bias for nothing.
            projected = torch.nn.functional.linear(x, qkv.weight, qkv.bias)
        return attend_packed(self._launch, projected, params, work)

    def project_gelu(self, x: Tensor, projection: Projection) -> Tensor:
        out = x.new_empty(len(x), projection.out_features)
        self._linear.project(x, None, projection, epilogues.gelu(out))
        return out

    def project_norm(
        self, x: Tensor, projection: Projection, residual: Tensor, norm: LayerNorm, out: Tensor
    ) -> Tensor:
        update = self._linear.multiply(x, projection, torch.empty_like(residual))
        return add_layer_norm(self._launch, update, projection.bias, residual, norm, out)

    def pick(self, stream: Residual, x: Tensor, rows: Tensor) -> tuple[Residual, Tensor]:
        assert isinstance(stream, FusedResidual)
        aligned = len(rows) + len(rows) % 2  # To 16 bytes.
        squares, spare = x.new_zeros(2, aligned, dtype=torch.float64)
        values = gather_rows(self._launch, stream.values, None, rows)
        scale = stream.scale._replace(squares=squares)
        x = gather_rows(self._launch, x, None, rows)  # Last, since no epilogue preloads it.
        return FusedResidual(values, torch.empty_like(values), scale, spare, rows), x

    def logits(self, stream: Residual, rows: Tensor, head: Projection, cap: float = 0.0) -> Tensor:
        assert isinstance(stream, FusedResidual)
        out = self._logits_buffer(len(rows), head.out_features)
        x = gather_rows(self._launch, stream.normed, stream.scale, rows)
        self._linear.multiply(x, head, out)
        if cap:
            gemm.apply_epilogue(self._launch, out, None, None, epilogues.softcap(out, cap))
        return out

    def own_logits(self, logits: Tensor) -> Tensor:
        return self._logits_buffer(*logits.shape).copy_(logits)

    def apply_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        apply_bitmask(self._launch, logits, rows, bitmask)

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor, state: SamplingState
    ) -> Tensor:
        return sampler.sample(self._launch, logits, slots, positions, tokens, state)

    def _logits_buffer(self, rows: int, columns: int) -> Tensor:
        return self._launch.buffer("logits", torch.float32, self._max_samples, columns)[:rows]

    def _residual_add(self, stream: FusedResidual, norm: Norm) -> Epilogue:
        return epilogues.residual_add(stream, norm, exact=self._policy.deterministic)

    def _rope_epilogue(
        self,
        x: Tensor,
        qk_norms: tuple[Norm, Norm] | None,
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> tuple[Tensor, Epilogue]:
        """Allocate the queries, and make the epilogue that writes them and the KV cache."""
        queries, norms = x.new_empty(len(x), params.query_width), None
        if qk_norms:
            query, key = qk_norms
            norms = HeadNorms(query.weight, key.weight, query.eps, query.gain, key.gain)
        tables = batch.block_tables
        heads = (
            params.num_heads,
            params.num_kv_heads,
            params.head_dim,
            params.gated,
            params.value_norm,
        )
        sizes = map(tl.constexpr, (*heads, 2 * rope.shape[1], self.block_size, cache.stride(0)))
        pointers = queries, cache, rope, batch.slots, batch.positions, tables, tables.stride(0)
        return queries, epilogues.rope_and_cache(
            RopeCache(*pointers, batch.rope_positions, norms, *sizes)
        )


def _rows_and_scale(x: Tensor | Residual) -> tuple[Tensor, RowScale | None]:
    if isinstance(x, FusedResidual):
        return x.normed, x.scale
    assert isinstance(x, Tensor)
    return x, None
