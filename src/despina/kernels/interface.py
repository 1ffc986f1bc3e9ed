"""The kernel seam: the operations of a decoder, at the grain at which backends fuse them.

A step's tokens are the rows of every activation, whichever sequences they belong to.

Two layouts are fixed when weights are loaded, so that values which are combined lie side by side:
RoPE rotates the pairs (0, 1), (2, 3), ... of a head, and gate/up rows alternate gate, up, gate, up.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from despina.kernels.quantised import Matrix
from despina.kernels.sampling import SamplingState

Int32Array = NDArray[np.int32]
StateShapes = tuple[tuple[tuple[int, ...], torch.dtype], ...]


@dataclass(frozen=True, slots=True)
class LowRank:
    """Adapters side by side."""

    down: Tensor  # [ranks, in]
    up: Tensor  # [ranks, out]
    foreign: Tensor  # [most rows, ranks]: whether it belongs to another adapter than the row's.

    def add(self, x: Tensor, product: Tensor) -> Tensor:
        return product.addmm_((x @ self.down.T).masked_fill_(self.foreign[: len(x)], 0), self.up)


@dataclass(frozen=True, slots=True)
class Projection:
    """x @ weight.T + bias. An embedding table is one too, so that a tied head shares its weight."""

    weight: Tensor  # In the layout of the backend that made it.
    bias: Tensor | None
    out_features: int
    in_features: int
    # If x is only this rank's columns: adds up the results of all ranks. It may overwrite them.
    reduce: Callable[[Tensor], Tensor] | None = None
    order: Tensor | None = None  # The weight is for x[:, order].
    low_rank: LowRank | None = None


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm, with the weight `weight * gain`."""

    weight: Tensor
    eps: float
    gain: float = 1.0


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Tensor  # fp32, as is the bias.
    bias: Tensor
    eps: float


class Activation(NamedTuple):
    """gate * sigmoid(gate * (slope + cubic * gate**2)) * (up + shift). The default is SwiGLU.

    With a limit, the gate is first held below it, and up within it.
    """

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float = 0.0
    relu2: bool = False  # Instead there is no gate, and each value x becomes relu(x)**2.

    def width(self, projection: Projection) -> int:
        return projection.out_features // (1 if self.relu2 else 2)


SWIGLU, RELU2 = Activation(), Activation(relu2=True)
GEGLU = Activation(math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)  # GELU by tanh.


@dataclass(frozen=True, slots=True, kw_only=True)
class Router:
    """It chooses the experts with the highest score + correction. Its vectors are fp32 [expert]."""

    projection: Projection  # A logit for each expert, then perhaps a shared one's gate and padding.
    plain_norm: Norm | None  # If given, the stream is read through this, whose weights are 1.
    bias: Tensor | None  # Of the logits.
    correction: Tensor | None
    scales: Tensor  # An expert's weight is its score, perhaps renormalised, times its scale.
    top_k: int
    sigmoid: bool  # The scores are the logits' sigmoids, or else their softmax.
    renormalise: bool
    num_groups: int  # Only the `top_groups` groups with the largest sums of their best two count.
    top_groups: int
    ours: range  # This rank's experts.


@dataclass(frozen=True, slots=True)
class Routes:
    experts: Tensor  # int32 [rows, top_k], counted from this rank's first. -1 is not one of its.
    weights: Tensor  # fp32 [rows, top_k], and then a shared expert's gate, if it has one.


@dataclass(frozen=True, slots=True)
class ExpertWeights:
    """One rank's routed experts."""

    gate_up: Projection  # Each is from `Backend.stack`.
    down: Projection
    count: int
    activation: Activation
    reduce: Callable[[Tensor], Tensor] | None  # As a projection's.


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """One rank's attention. The QKV projection gives all queries, then keys, then values."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None = None  # A row attends to so many positions, its own included, or to all.
    cap: float = 0.0  # Unless it is 0, a score becomes cap * tanh(score / cap).
    scale: float | None = None
    gated: bool = False  # Each query is followed by a gate, whose sigmoid multiplies its result.
    value_norm: bool = False  # Beside the QK norms, values get one too, which has no weight.
    latent_dim: int = 0  # Unless it is 0, only keys are cached. A value is so many of a key's last.

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def query_width(self) -> int:
        """Of a row's queries, with their gates."""
        return (1 + self.gated) * self.num_heads * self.head_dim

    @property
    def softmax_scale(self) -> float:
        return float(self.scale or self.head_dim**-0.5)

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads


@dataclass(frozen=True, slots=True)
class RecurrentParams:
    """One rank's heads of a recurrent layer. kernels/recurrent.py has the definition."""

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    delta_rule: bool
    max_drafts: int = 0  # So many of a slot's last tokens can be taken back.

    @property
    def width(self) -> int:
        """Of all values, as of the output and its gate."""
        return self.num_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, then keys, then values."""
        return 2 * self.num_key_heads * self.key_dim + self.width

    @property
    def norm_width(self) -> int:
        return self.value_dim if self.delta_rule else self.width // self.num_key_heads


class RecurrentWeights(NamedTuple):
    """All fp32, and contiguous."""

    conv: Tensor  # [conv_size, channels]. The last row is for the token itself.
    conv_bias: Tensor
    rate: Tensor  # [heads], as are the next two. It is negative.
    dt_bias: Tensor
    skip: Tensor
    norm: Tensor  # [width]
    eps: float


@dataclass(frozen=True, slots=True)
class Residual:
    """The residual stream, and its norm for the projection that reads it next."""

    values: Tensor  # [rows, hidden]
    normed: Tensor  # [rows, hidden]


# Outputs side by side, each with a norm of its own. They stand for the sum of those norms.
Branches = tuple[tuple[Tensor, Norm], tuple[Tensor, Norm]]


class PerLayerTable(NamedTuple):
    """One layer's share of Gemma 4's second embedding table, and how that is read."""

    table: Tensor  # [vocabulary, width], perhaps with gaps between rows.
    norm: Norm
    activation: Activation


class Spans(NamedTuple):
    """Span i is `counts[i]` consecutive tokens of a sequence, in as many consecutive rows.

    A draft token is a span of its own, just after its slot's previous span. With drafts, a stream
    may stand up to `2 * max_drafts` before its `start`. `Batch.positions` has the truth.
    """

    slots: Int32Array
    starts: Int32Array  # The position of the first token.
    counts: Int32Array


class MediaRows(NamedTuple):
    """Some rows of a step that stand for one image or sound."""

    rows: slice
    slot: int
    span: tuple[int, int]  # Their first position, and the one after their last.
    levels: Tensor | None  # Its encoder's results for them, if this rank has the encoder.


@dataclass(frozen=True, slots=True)
class Batch:
    """Where each row of a step belongs. All tensors are int32 and on the device."""

    slots: Tensor  # [rows]; -1 marks the padding of a captured graph.
    positions: Tensor  # [rows]
    work: Tensor  # From the planner of the layer's mixer.
    decode_only: bool  # Every span is one token.
    tokens: Tensor  # [slot, position]
    block_tables: Tensor  # [slot, position // block_size]
    prompt_embeddings: Tensor | None = None  # Floats, for each row whose id is past the table.
    rope_positions: Tensor | None = None  # [rows], if RoPE does not go by `positions`.
    media: Sequence[MediaRows] = ()  # A step that has any is not replayed.


class Backend(Protocol):
    name: Literal["cuda", "cpu", "reference"]
    device: torch.device
    dtype: torch.dtype  # Of activations, and of the KV cache unless that is fp8.
    block_size: int  # Tokens in a KV block.

    def projection(self, weight: Matrix, bias: Tensor | None) -> Projection:
        """Take over a [out, in] weight that is already on the device, keeping its precision."""

    def stack(self, weight: Matrix, bias: Tensor | None, count: int) -> Projection:
        """The same for the rows of `count` experts, one after another. Its sizes are of one."""

    def norm(self, weight: Tensor, eps: float) -> Norm: ...

    def attention_work(self, spans: Spans, params: AttentionParams) -> Int32Array:
        """Divide a step's attention into work items."""

    def embed(
        self, batch: Batch, table: Projection | None, norm: Norm, scale: float = 1.0
    ) -> Residual:
        """Start the stream from `batch.tokens[slots, positions]`. `scale` is for the table.

        With no table, every row is a prompt embedding.
        """

    def renormed(self, stream: Residual, norm: Norm) -> Residual:
        """The same stream through another norm, to be read and not added to."""

    def normed(self, stream: Residual) -> Tensor:
        """The stream's norm. Only a backend may read `stream.normed`, which can lack a factor."""

    def copy(self, x: Tensor, out: Tensor) -> None: ...

    def project(self, x: Tensor | Residual, projection: Projection) -> Tensor:
        """A new tensor, with the bias, and reduced. A stream is read through its norm."""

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
        """Project, norm each query and key head, rotate them, and store the keys and values.

        A projection that gives only queries stores nothing.
        rope: fp32 [position, pair, (cos, sin)], for so many of a head's first pairs.
        cache: one layer's [block, (key, value), kv head, block_size * dim], perhaps with gaps
        between blocks. The order within the last dimension is the backend's own.
        Returns the queries, [rows, params.query_width].
        """

    def place(
        self, projected: Tensor, params: AttentionParams, rope: Tensor, cache: Tensor, batch: Batch
    ) -> Tensor:
        """The rest of `qkv`, for a GEMM that was made elsewhere. It may be overwritten."""

    def attend(
        self,
        queries: Tensor,
        params: AttentionParams,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the cache. The result lasts until the next call.

        sinks: fp32 [num_heads], each the score of one more position, whose value is zero.
        """

    def keys_and_values(self, pages: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """From a sequence's blocks of a cache, two of [KV head, position, dim]."""

    def recurrent_state(self, params: RecurrentParams) -> StateShapes:
        """What `recur` keeps for each slot."""

    def recur(
        self,
        projected: Tensor,
        gates: Tensor,
        params: RecurrentParams,
        weights: RecurrentWeights,
        state: tuple[Tensor, ...],
        batch: Batch,
    ) -> Tensor:
        """A recurrent layer between its projections. The result lasts until the next call.

        projected: [rows, channels + width], the convolution's inputs and then the output's gate.
        gates: [rows, heads] of a, and then as many of b for the delta rule. Rows may have gaps.
        """

    def compress(
        self,
        projected: Tensor,
        norms: tuple[Norm | None, Norm],
        params: AttentionParams,
        rope: Tensor,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Store the keys of latent attention, and return the queries' part of `projected`.

        A row is that part, then a key's values to rotate, and then its latent. `norms` are for the
        first and the last. cache: [block, 1, 1, block_size * head_dim].
        """

    def project_heads(
        self, x: Tensor, heads: int, each: Projection, rope: Tensor | None, batch: Batch
    ) -> Tensor:
        """Multiply each head of x by its own rows of a weight that is not quantised.

        With `rope`, a head begins with some more values, which are rotated and stay in front. The
        result lasts until the next call.
        """

    def per_layer_input(
        self, gates: Tensor, projected: Tensor, layer: PerLayerTable, batch: Batch
    ) -> Tensor:
        """activation(gates) * (norm(projected) + table[token]). `projected` may have gaps.

        A prompt embedding, which has no token, takes the table's first row.
        """

    def glu(self, stream: Residual, gate_up: Projection, activation: Activation = SWIGLU) -> Tensor:
        """[rows, activation.width(gate_up)]"""

    def add(
        self,
        x: Tensor | Branches,
        stream: Residual,
        norm: Norm,
        post_norm: Norm | None = None,
        scale: float = 1.0,
    ) -> Residual:
        """Add x, or its `post_norm`, to the stream, and norm the sum. Both are used up.

        Only with a `post_norm` may x be `Branches`, or the sum be multiplied by a `scale`.
        """

    def project_add(
        self, x: Tensor, projection: Projection, stream: Residual, norm: Norm
    ) -> Residual:
        """`project` and `add` in one."""

    def route(self, stream: Residual, router: Router) -> Routes:
        """Its result must go to `experts` or `experts_add` before it is called again."""

    def experts(
        self, stream: Residual, routes: Routes, experts: ExpertWeights, shared: Tensor | None
    ) -> Tensor:
        """The weighted sum of each row's experts and of a shared expert's output, reduced."""

    def experts_add(
        self,
        stream: Residual,
        routes: Routes,
        experts: ExpertWeights,
        shared: Tensor | None,
        norm: Norm,
    ) -> Residual:
        """`experts` and `add` in one."""

    def packed_work(self, lengths: Int32Array) -> Int32Array:
        """Divide the work of `attend_packed`, for sequences whose rows follow one another."""

    def attend_packed(
        self, x: Tensor, qkv: Projection, params: AttentionParams, work: Tensor
    ) -> Tensor:
        """An encoder's QKV projection and attention: bidirectional, with no cache and no RoPE.

        Every query head has a KV head of its own. The result lasts until the next call.
        """

    def project_gelu(self, x: Tensor, projection: Projection) -> Tensor:
        """The exact GELU of a projection. The result lasts until the next call."""

    def project_norm(
        self, x: Tensor, projection: Projection, residual: Tensor, norm: LayerNorm, out: Tensor
    ) -> Tensor:
        """Add a projection to `residual`, and write the sum's norm to `out`, which may be that."""

    def pick(self, stream: Residual, x: Tensor, rows: Tensor) -> tuple[Residual, Tensor]:
        """Copies of those rows (int32) of both, for `project_add`. They have no norm yet."""

    def logits(self, stream: Residual, rows: Tensor, head: Projection, cap: float = 0.0) -> Tensor:
        """fp32 [len(rows), vocabulary] for the given rows (int32) of the stream.

        Unless `cap` is 0, a logit becomes cap * tanh(logit / cap).
        """

    def own_logits(self, logits: Tensor) -> Tensor:
        """Logits that were made elsewhere, as `logits` would have given them."""

    def apply_bitmask(self, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
        """In `logits[rows[i]]`, a token gets -inf unless its bit is set in `bitmask[i]`.

        That is int32, with 32 tokens to a word and the lowest bit first.
        """

    def sample(
        self, logits: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor, state: SamplingState
    ) -> Tensor:
        """Choose `tokens[slots[i], positions[i]]` from `logits[i]`, which may be overwritten.

        Stores the choices there, and returns them as int32.
        """
