"""Plain PyTorch for every operation: what the fast kernels are tested against, and the fallback."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels import encoder, recurrent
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
from despina.kernels.quantised import FP8, FP8_MAX, Matrix
from despina.kernels.routing import choose_experts
from despina.kernels.sampling import (
    LOGIT_LIMIT,
    RULE,
    RULE_WORDS,
    SETTINGS,
    SamplingState,
    gumbel_noise,
)


class ReferenceBackend:
    """Computes in fp32. A KV block is [token, dim]."""

    name: Literal["cuda", "cpu", "reference"] = "reference"
    dtype = torch.float32

    def __init__(self, device: str = "cpu", block_size: int = 16) -> None:
        self.device = torch.device(device)
        self.block_size = block_size

    def projection(self, weight: Matrix, bias: Tensor | None) -> Projection:
        plain = weight.float() if isinstance(weight, Tensor) else weight.dequantised()
        return Projection(plain, None if bias is None else bias.float(), len(plain), plain.shape[1])

    def stack(self, weight: Matrix, bias: Tensor | None, count: int) -> Projection:
        return replace(self.projection(weight, bias), out_features=weight.shape[0] // count)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return Norm(weight.float(), eps)

    def attention_work(self, spans: Spans, params: AttentionParams) -> Int32Array:
        return spans.counts

    def embed(
        self, batch: Batch, table: Projection | None, norm: Norm, scale: float = 1.0
    ) -> Residual:
        values = embedded(batch, table, lambda table, token_ids: table.weight[token_ids] * scale)
        return Residual(values, _rms_norm(values, norm))

    def renormed(self, stream: Residual, norm: Norm) -> Residual:
        return Residual(stream.values, _rms_norm(stream.values, norm))

    def normed(self, stream: Residual) -> Tensor:
        return stream.normed

    def copy(self, x: Tensor, out: Tensor) -> None:
        out.copy_(x)

    def project(self, x: Tensor | Residual, projection: Projection) -> Tensor:
        projected = _project(x.normed if isinstance(x, Residual) else x, projection)
        return projection.reduce(projected) if projection.reduce else projected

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
        return self.place(self.project(x, projection), params, rope, cache, batch, qk_norms)

    def place(
        self,
        projected: Tensor,
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
        qk_norms: tuple[Norm, Norm] | None = None,
    ) -> Tensor:
        q, gates = _queries_and_gates(projected[:, : params.query_width], params)
        positions = batch.positions if batch.rope_positions is None else batch.rope_positions
        turn, rest = rope[positions, None], projected[:, params.query_width :]
        q = _rotate(_rms_norm(q, qk_norms[0]) if qk_norms else q, turn)
        if rest.numel():
            k, v = rest.unflatten(1, (2, -1, params.head_dim)).unbind(1)
            if qk_norms:
                k = _rms_norm(k, qk_norms[1])
                v = F.rms_norm(v, v.shape[2:], eps=qk_norms[1].eps) if params.value_norm else v
            self._store(torch.stack([_rotate(k, turn), v], dim=1), cache, batch)
        return torch.cat([q, gates], dim=2).flatten(1)

    def _store(self, stored: Tensor, cache: Tensor, batch: Batch) -> None:
        """stored: [row, part, KV head, dim]"""
        blocks = batch.block_tables[batch.slots, batch.positions // self.block_size]
        pages = cache.unflatten(-1, (self.block_size, -1))
        if cache.dtype == FP8:
            stored = stored.clamp(-FP8_MAX, FP8_MAX).to(FP8)
        pages[blocks, :, :, batch.positions % self.block_size] = stored

    def attend(
        self,
        queries: Tensor,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        queries, gates = _queries_and_gates(queries, params)
        by_span = (x.split(batch.work.tolist()) for x in (batch.slots, batch.positions, queries))
        results = []
        for slots, places, q in zip(*by_span, strict=True):
            slot, start, count = int(slots[0]), int(places[0]), len(q)
            end = start + count
            first = max(start + 1 - (params.window or end), 0)  # Older blocks may be given away.
            positions = torch.arange(first, end, device=self.device)
            blocks = batch.block_tables[slot, positions // self.block_size]
            pages = cache.unflatten(-1, (self.block_size, params.head_dim))
            # [part, head, position, dim]
            parts = pages[blocks, :, :, positions % self.block_size].float().permute(1, 2, 0, 3)
            k, v = parts[0], parts[-1, ..., -params.value_dim :]
            distance = positions[-count:, None] - positions
            visible = (distance >= 0) & (distance < (params.window or end))
            grouped = q.transpose(0, 1).unflatten(0, (params.num_kv_heads, -1))
            scores = grouped @ k[:, None].mT * params.softmax_scale
            if params.cap:
                scores = params.cap * (scores / params.cap).tanh()
            scores = scores.masked_fill(~visible, -torch.inf)
            attended = scores.softmax(-1) @ v[:, None]
            if sinks is not None:
                by_head = sinks.view(params.num_kv_heads, -1, 1, 1)
                attended *= (scores.logsumexp(-1, keepdim=True) - by_head).sigmoid()
            results.append(attended.permute(2, 0, 1, 3).flatten(1))
        return torch.cat(results) * (gates.flatten(1).sigmoid() if params.gated else 1)

    def keys_and_values(self, pages: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        return by_position(pages[:, 0], dim), by_position(pages[:, 1], dim)

    def recurrent_state(self, params: RecurrentParams) -> StateShapes:
        return recurrent.state_shapes(params, self.dtype)

    def recur(
        self,
        projected: Tensor,
        gates: Tensor,
        params: RecurrentParams,
        weights: RecurrentWeights,
        state: tuple[Tensor, ...],
        batch: Batch,
    ) -> Tensor:
        return recurrent.recur(projected, gates, params, weights, state, batch)

    def compress(
        self,
        projected: Tensor,
        norms: tuple[Norm | None, Norm],
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        widths = params.head_dim - params.latent_dim, params.latent_dim
        queries, rotated, latent = projected.split([projected.shape[1] - sum(widths), *widths], 1)
        keys = torch.cat([_rotate(rotated, rope[batch.positions]), _rms_norm(latent, norms[1])], 1)
        self._store(keys[:, None, None], cache, batch)
        return _rms_norm(queries, norms[0]) if norms[0] else queries

    def project_heads(
        self, x: Tensor, heads: int, each: Projection, rope: Tensor | None, batch: Batch
    ) -> Tensor:
        x, weight = x.unflatten(1, (heads, -1)), each.weight.unflatten(0, (heads, -1))
        rotated, rest = x[..., : -each.in_features], x[..., -each.in_features :]
        if rope is not None:
            rotated = _rotate(rotated, rope[batch.positions, None])
        return torch.cat([rotated, torch.einsum("mhk,hnk->mhn", rest, weight)], 2).flatten(1)

    def per_layer_input(
        self, gates: Tensor, projected: Tensor, layer: PerLayerTable, batch: Batch
    ) -> Tensor:
        own = _rms_norm(projected, layer.norm) + table_rows(layer.table, batch)
        return activated(torch.stack([gates, own], 2).flatten(1), layer.activation)

    def glu(self, stream: Residual, gate_up: Projection, activation: Activation = SWIGLU) -> Tensor:
        return activated(_project(stream.normed, gate_up), activation)

    def add(
        self,
        x: Tensor | Branches,
        stream: Residual,
        norm: Norm,
        post_norm: Norm | None = None,
        scale: float = 1.0,
    ) -> Residual:
        if isinstance(x, tuple):
            x = _rms_norm(*x[0]) + _rms_norm(*x[1])
        values = (stream.values + (_rms_norm(x, post_norm) if post_norm else x)) * scale
        return Residual(values, _rms_norm(values, norm))

    def project_add(
        self, x: Tensor, projection: Projection, stream: Residual, norm: Norm
    ) -> Residual:
        return self.add(self.project(x, projection), stream, norm)

    def route(self, stream: Residual, router: Router) -> Routes:
        x = _rms_norm(stream.values, router.plain_norm) if router.plain_norm else stream.normed
        return choose_experts(_project(x, router.projection), router)

    def experts(
        self, stream: Residual, routes: Routes, experts: ExpertWeights, shared: Tensor | None
    ) -> Tensor:
        out, top_k = torch.zeros_like(stream.values), routes.experts.shape[1]
        for expert in routes.experts[routes.experts >= 0].unique().tolist():
            rows, places = (routes.experts == expert).nonzero().T
            gate_up = _project_by(expert, stream.normed[rows], experts.gate_up)
            result = _project_by(expert, activated(gate_up, experts.activation), experts.down)
            out.index_add_(0, rows, result * routes.weights[rows, places, None])
        if shared is not None:
            out += shared * routes.weights[:, top_k:].prod(1, keepdim=True)
        return experts.reduce(out) if experts.reduce else out

    def experts_add(
        self,
        stream: Residual,
        routes: Routes,
        experts: ExpertWeights,
        shared: Tensor | None,
        norm: Norm,
    ) -> Residual:
        return self.add(self.experts(stream, routes, experts, shared), stream, norm)

    def packed_work(self, lengths: Int32Array) -> Int32Array:
        return encoder.plan(lengths, int(lengths.max()))

    def attend_packed(
        self, x: Tensor, qkv: Projection, params: AttentionParams, work: Tensor
    ) -> Tensor:
        return encoder.attend(_project(x, qkv), params, work)

    def project_gelu(self, x: Tensor, projection: Projection) -> Tensor:
        return F.gelu(_project(x, projection))

    def project_norm(
        self, x: Tensor, projection: Projection, residual: Tensor, norm: LayerNorm, out: Tensor
    ) -> Tensor:
        return out.copy_(layer_normed(residual.add_(_project(x, projection)), norm))

    def pick(self, stream: Residual, x: Tensor, rows: Tensor) -> tuple[Residual, Tensor]:
        return picked(stream, x, rows)

    def logits(self, stream: Residual, rows: Tensor, head: Projection, cap: float = 0.0) -> Tensor:
        return capped(_project(stream.normed[rows], head), cap)

    def own_logits(self, logits: Tensor) -> Tensor:
        return logits.float()

    def apply_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        mask_logits(logits, rows, bitmask)

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor, state: SamplingState
    ) -> Tensor:
        chosen = []
        for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
            settings = state.settings[slot].cpu().numpy().view(SETTINGS)[0]
            edit_logits(row, tokens[slot, :position], settings, state.rules[slot])
            chosen.append(_draw(row, position, settings))
        result = torch.tensor(chosen, dtype=torch.int32, device=self.device)
        tokens[slots, positions] = result
        return result


def activated(gate_up: Tensor, activation: Activation) -> Tensor:
    if activation.relu2:
        return gate_up.relu().square()
    gate, up = gate_up[..., 0::2], gate_up[..., 1::2]
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    weight = (gate * (activation.slope + activation.cubic * gate * gate)).sigmoid()
    return gate * weight * (up + activation.shift)


def by_position(pages: Tensor, dim: int) -> Tensor:
    """From [block, head, token * dim], [head, position, dim]."""
    return pages.transpose(0, 1).reshape(pages.shape[1], -1, dim)


def layer_normed(x: Tensor, norm: LayerNorm) -> Tensor:
    """In fp32."""
    return F.layer_norm(x.float(), norm.weight.shape, norm.weight, norm.bias, norm.eps)


def capped(logits: Tensor, cap: float) -> Tensor:
    """In place."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def table_rows(table: Tensor, batch: Batch) -> Tensor:
    token_ids = batch.tokens[batch.slots, batch.positions]
    return table[token_ids * (token_ids < len(table))]


def picked(stream: Residual, x: Tensor, rows: Tensor) -> tuple[Residual, Tensor]:
    values = stream.values.index_select(0, rows)
    return Residual(values, torch.empty_like(values)), x.index_select(0, rows)


def embedded(
    batch: Batch, table: Projection | None, look_up: Callable[[Projection, Tensor], Tensor]
) -> Tensor:
    if table is None:
        assert batch.prompt_embeddings is not None
        return batch.prompt_embeddings[: len(batch.slots)].clone()
    token_ids = batch.tokens[batch.slots, batch.positions]
    if batch.prompt_embeddings is None or (is_word := token_ids < table.out_features).all():
        return look_up(table, token_ids)
    return look_up(table, token_ids * is_word).where(
        is_word[:, None], batch.prompt_embeddings[: len(token_ids)]
    )


def mask_logits(logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
    bits = (1 << torch.arange(8, device=logits.device)).to(torch.uint8)
    is_banned = (bitmask.view(torch.uint8)[:, :, None] & bits).flatten(1) == 0
    logits[rows] = logits[rows].masked_fill_(is_banned[:, : logits.shape[1]], -torch.inf)


def edit_logits(logits: Tensor, history: Tensor, settings: np.void, rules: Tensor | None) -> None:
    """Apply one sequence's penalties and rules to its logits, in place."""
    repetition, presence, frequency = (
        float(settings[f"{kind}_penalty"]) for kind in ("repetition", "presence", "frequency")
    )
    if repetition != 1:
        seen = logits[words_seen := history[history < len(logits)]]
        logits[words_seen] = torch.where(seen > 0, seen / repetition, seen * repetition)
    if presence or frequency:
        generated, counts = history[int(settings["prompt_len"]) :].unique(return_counts=True)
        logits[generated] -= presence + frequency * counts
    if rules is not None:
        words, before = rules.cpu().numpy(), history.cpu().numpy()
        table = words[: settings["num_rules"] * RULE_WORDS].view(RULE)
        applies = table["until"] > len(before)
        lengths, back = table["prefix_len"], 1
        applies &= lengths <= len(before)
        unsettled = np.flatnonzero(applies & (lengths > 0))
        while len(unsettled):  # Compare each prefix from its end, while it matches.
            matches = (
                words[table["prefix_start"][unsettled] + lengths[unsettled] - back] == before[-back]
            )
            applies[unsettled] = matches
            unsettled, back = unsettled[matches & (lengths[unsettled] > back)], back + 1
        token_ids, biases = (
            torch.from_numpy(table[field][applies]).to(logits.device) for field in ("token", "bias")
        )
        logits.index_add_(0, token_ids, biases)


def _draw(logits: Tensor, position: int, settings: np.void) -> int:
    logits = logits.nan_to_num(-LOGIT_LIMIT).clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
    if settings["temperature"] == 0:
        return int(logits.argmax())
    scaled = (logits - logits.max()).double() / float(settings["temperature"])
    keep = scaled.exp() >= float(settings["min_p"])
    if settings["top_k"] or settings["top_p"] < 1:
        ranked = scaled.sort(descending=True).values
        if settings["top_k"]:
            ranked = ranked[ranked >= ranked[int(settings["top_k"]) - 1]]
        if settings["top_p"] < 1:
            shares = ranked.softmax(0)
            ranked = ranked[shares.cumsum(0) - shares < float(settings["top_p"])]
        keep &= scaled >= ranked[-1]  # Ties stay or go together.
    noise = torch.from_numpy(gumbel_noise(int(settings["seed"]), position, len(logits)))
    return int(torch.where(keep, scaled + noise.to(logits.device), -torch.inf).argmax())


def _project(x: Tensor, projection: Projection) -> Tensor:
    product = F.linear(x, projection.weight, projection.bias)
    return projection.low_rank.add(x, product) if projection.low_rank else product


def _project_by(expert: int, x: Tensor, stack: Projection) -> Tensor:
    rows = slice(expert * stack.out_features, (expert + 1) * stack.out_features)
    return F.linear(x, stack.weight[rows], None if stack.bias is None else stack.bias[rows])


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)


def _queries_and_gates(both: Tensor, params: AttentionParams) -> tuple[Tensor, Tensor]:
    """Each is [row, head, dim]. Where there are no gates, their dim is 0."""
    heads = both.unflatten(1, (params.num_heads, -1))
    return heads[..., : params.head_dim], heads[..., params.head_dim :]


def _rotate(x: Tensor, turn: Tensor) -> Tensor:
    """turn: [..., pair, (cos, sin)], for the first pairs of x."""
    width = 2 * turn.shape[-2]
    pairs = torch.view_as_complex(x[..., :width].unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.view_as_complex(turn)).flatten(-2)
    return torch.cat([turned, x[..., width:]], -1)
