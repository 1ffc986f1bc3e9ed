"""The `Backend` for CPUs."""

import platform
from functools import partial
from typing import Literal

import torch
from numba.core import config
from torch import Tensor

from despina.kernels import encoder
from despina.kernels.cpu import attention, latent, sampling
from despina.kernels.cpu.encoder import QUERIES_EACH, attend_packed, layer_norm
from despina.kernels.cpu.experts import apply_experts, route
from despina.kernels.cpu.gemm import Epilogue, project
from despina.kernels.cpu.launch import openmp_parallel
from despina.kernels.cpu.panels import pack, pack_stack, weight_rows
from despina.kernels.cpu.per_layer_input import per_layer_input
from despina.kernels.cpu.recording import fresh, perform, scratch
from despina.kernels.cpu.recurrent import recur
from despina.kernels.cpu.rowwise import rms_norm, rope_and_cache
from despina.kernels.cpu.vectors import CPU_FEATURES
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
from despina.kernels.quantised import Matrix
from despina.kernels.recurrent import state_shapes
from despina.kernels.reference import by_position, capped, embedded, mask_logits, picked
from despina.kernels.sampling import SamplingState


def unavailable_reason() -> str | None:
    """Why `CpuBackend` cannot run here, if it cannot."""
    if getattr(config, "DISABLE_JIT", False):
        return "NUMBA_DISABLE_JIT is set"
    if not openmp_parallel:
        return "this build of PyTorch has no OpenMP runtime to share"
    missing = {"avx2", "fma", "f16c"} - CPU_FEATURES
    if missing and platform.machine().lower() in ("x86_64", "amd64"):
        return f"this CPU lacks {', '.join(sorted(missing)).upper()}"
    return None


class CpuBackend:
    """Computes in fp32. Batch-invariant: a row has the same bits in any batch or thread count.

    The kernels take raw addresses, so the last dimension of every tensor must be contiguous.
    """

    name: Literal["cuda", "cpu", "reference"] = "cpu"
    device = torch.device("cpu")
    dtype = torch.float32
    block_size = attention.BLOCK_SIZE

    def projection(self, weight: Matrix, bias: Tensor | None) -> Projection:
        return pack(weight, bias)

    def stack(self, weight: Matrix, bias: Tensor | None, count: int) -> Projection:
        return pack_stack(weight, bias, count)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return Norm(weight.float().contiguous(), eps)

    def attention_work(self, spans: Spans, params: AttentionParams) -> Int32Array:
        return attention.plan(spans, params)

    def embed(
        self, batch: Batch, table: Projection | None, norm: Norm, scale: float = 1.0
    ) -> Residual:
        assert batch.slots.is_contiguous() and batch.positions.is_contiguous()
        shape = len(batch.slots), len(norm.weight)
        values, normed = scratch("values", *shape), scratch("normed", *shape)
        perform(lambda: values.copy_(embedded(batch, table, lambda *of: weight_rows(*of) * scale)))
        return Residual(values, rms_norm(values, norm, normed))

    def renormed(self, stream: Residual, norm: Norm) -> Residual:
        normed = scratch("renormed", *stream.values.shape)
        return Residual(stream.values, rms_norm(stream.values, norm, normed))

    def normed(self, stream: Residual) -> Tensor:
        return stream.normed

    def copy(self, x: Tensor, out: Tensor) -> None:
        perform(partial(out.copy_, x))

    def project(self, x: Tensor | Residual, projection: Projection) -> Tensor:
        x = x.normed if isinstance(x, Residual) else x
        out = project(x, projection, fresh(len(x), projection.out_features), Epilogue.STORE)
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
        x = x.normed if isinstance(x, Residual) else x
        projected = project(
            x, projection, scratch("qkv", len(x), projection.out_features), Epilogue.STORE
        )
        return self.place(projected, params, rope, cache, batch, qk_norms)

    def place(
        self,
        projected: Tensor,
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
        qk_norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        queries = scratch("queries", len(projected), params.query_width)
        return rope_and_cache(projected, qk_norms, params, rope, cache, batch, queries)

    def attend(
        self,
        queries: Tensor,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        out = scratch("attended", len(queries), params.num_heads * params.value_dim)
        perform(lambda: attention.attend(queries, params, cache, batch, sinks, out))
        return out

    def keys_and_values(self, pages: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        keys = pages[:, 0].unflatten(2, (dim, -1)).mT.flatten(2)
        return by_position(keys, dim), by_position(pages[:, 1], dim)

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
        return recur(projected, gates, params, weights, state, batch)

    def compress(
        self,
        projected: Tensor,
        norms: tuple[Norm | None, Norm],
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        return latent.compress(projected, norms, params, rope, cache, batch)

    def project_heads(
        self, x: Tensor, heads: int, each: Projection, rope: Tensor | None, batch: Batch
    ) -> Tensor:
        return latent.project_heads(x, heads, each, rope, batch)

    def per_layer_input(
        self, gates: Tensor, projected: Tensor, layer: PerLayerTable, batch: Batch
    ) -> Tensor:
        return per_layer_input(gates, projected, layer, batch)

    def glu(self, stream: Residual, gate_up: Projection, activation: Activation = SWIGLU) -> Tensor:
        out = scratch("inner", len(stream.normed), activation.width(gate_up))
        return project(stream.normed, gate_up, out, Epilogue.GLU, activation)

    def add(
        self,
        x: Tensor | Branches,
        stream: Residual,
        norm: Norm,
        post_norm: Norm | None = None,
        scale: float = 1.0,
    ) -> Residual:
        if isinstance(x, tuple):
            x, other = (rms_norm(branch, own_norm, branch) for branch, own_norm in x)
            perform(partial(x.add_, other))
        if post_norm:
            rms_norm(x, post_norm, x)
        perform(partial(stream.values.add_, x))
        if scale != 1:
            perform(partial(stream.values.mul_, scale))
        rms_norm(stream.values, norm, stream.normed)
        return stream

    def project_add(
        self, x: Tensor, projection: Projection, stream: Residual, norm: Norm
    ) -> Residual:
        if projection.reduce:
            return self.add(self.project(x, projection), stream, norm)
        project(x, projection, stream.values, Epilogue.ADD)
        rms_norm(stream.values, norm, stream.normed)
        return stream

    def route(self, stream: Residual, router: Router) -> Routes:
        return route(stream, router)

    def experts(
        self, stream: Residual, routes: Routes, experts: ExpertWeights, shared: Tensor | None
    ) -> Tensor:
        out = apply_experts(stream.normed, routes, experts, shared, None)
        return experts.reduce(out) if experts.reduce else out

    def experts_add(
        self,
        stream: Residual,
        routes: Routes,
        experts: ExpertWeights,
        shared: Tensor | None,
        norm: Norm,
    ) -> Residual:
        if experts.reduce:
            return self.add(self.experts(stream, routes, experts, shared), stream, norm)
        apply_experts(stream.normed, routes, experts, shared, stream.values)
        rms_norm(stream.values, norm, stream.normed)
        return stream

    def packed_work(self, lengths: Int32Array) -> Int32Array:
        return encoder.plan(lengths, QUERIES_EACH)

    def attend_packed(
        self, x: Tensor, qkv: Projection, params: AttentionParams, work: Tensor
    ) -> Tensor:
        projected = project(x, qkv, scratch("qkv", len(x), qkv.out_features), Epilogue.STORE)
        out = scratch("attended", len(x), params.query_width)
        return attend_packed(projected, params, work, out)

    def project_gelu(self, x: Tensor, projection: Projection) -> Tensor:
        out = scratch("inner", len(x), projection.out_features)
        return project(x, projection, out, Epilogue.GELU)

    def project_norm(
        self, x: Tensor, projection: Projection, residual: Tensor, norm: LayerNorm, out: Tensor
    ) -> Tensor:
        return layer_norm(project(x, projection, residual, Epilogue.ADD), norm, out)

    def pick(self, stream: Residual, x: Tensor, rows: Tensor) -> tuple[Residual, Tensor]:
        return picked(stream, x, rows)

    def logits(self, stream: Residual, rows: Tensor, head: Projection, cap: float = 0.0) -> Tensor:
        x = stream.normed.index_select(0, rows)
        return capped(project(x, head, x.new_empty(len(x), head.out_features), Epilogue.STORE), cap)

    def own_logits(self, logits: Tensor) -> Tensor:
        return logits.float().contiguous()

    def apply_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        mask_logits(logits, rows, bitmask)

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor, state: SamplingState
    ) -> Tensor:
        return sampling.sample(logits, slots.contiguous(), positions.contiguous(), tokens, state)
