"""Choosing each row's experts. Row i's j-th choice is *pair* i * top_k + j.

Nothing is sorted. With many rows, each pair takes the next place in its expert's list by an atomic
addition. The order within a list differs from run to run, but no result depends on it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.experts import tiles
from despina.kernels.cuda.launch import Launcher, arrives_last, pdl_sync
from despina.kernels.cuda.residual import FusedResidual, RowScale, row_factors
from despina.kernels.interface import Router, Routes

_LOGITS_EACH = tl.constexpr(2)
_LEAST_KEY = tl.constexpr(-(2**31))


class Lists(NamedTuple):
    counts: Tensor  # [expert]. The kernel that sums the experts' results zeroes them again.
    pairs: Tensor  # [expert, most rows]
    STRIDE: tl.constexpr
    COUNT: tl.constexpr  # Of experts.


@dataclass(frozen=True, slots=True)
class ListedRoutes(Routes):
    lists: Lists | None  # None with few rows, where each pair is a tile of its own.
    per_expert: float | None  # If there are lists, their mean length.


class Choice(NamedTuple):
    """A `Router`, and where its choices go."""

    bias: Tensor | None
    correction: Tensor | None
    scales: Tensor
    chosen: Tensor
    weights: Tensor
    FIRST: tl.constexpr  # This rank's experts.
    END: tl.constexpr
    COUNT: tl.constexpr
    GATES: tl.constexpr  # A shared expert's, and its padding.
    TOP_K: tl.constexpr
    SIGMOID: tl.constexpr
    RENORMALISE: tl.constexpr
    GROUPS: tl.constexpr
    TOP_GROUPS: tl.constexpr


def route(
    launch: Launcher, stream: FusedResidual, router: Router, logits: Tensor | None, max_rows: int
) -> ListedRoutes:
    """The logits still lack the stream's row factors. With few rows, this works them out."""
    x = router_input(stream, router)
    weight = router.projection.weight
    ours = router.ours
    lists = None
    (rows, width), count, top_k = x.shape, len(router.scales), router.top_k
    chosen = x.new_empty(rows, top_k, dtype=torch.int32)
    weights = x.new_empty(rows, top_k + len(weight) - count, dtype=torch.float32)
    if not tiles.is_few(rows, router):
        counts = launch.buffer("experts' counts", torch.int32, len(ours))
        pairs = launch.buffer("experts' pairs", torch.int32, len(ours), max_rows)
        lists = Lists(counts, pairs, tl.constexpr(max_rows), tl.constexpr(len(ours)))
    sizes = ours.start, ours.stop, count, len(weight) - count, top_k
    rules = router.sigmoid, router.renormalise, router.num_groups, router.top_groups
    tensors = router.bias, router.correction, router.scales, chosen, weights
    choice = Choice(*tensors, *map(tl.constexpr, (*sizes, *rules)))
    scale = stream.scale._replace(gain=1.0) if router.plain_norm else stream.scale
    if logits is None:
        launch(
            _project_and_route,
            (triton.cdiv(len(weight), _LOGITS_EACH.value), rows),
            *(x, weight, launch.buffer("router's counters", torch.int32, max_rows)),
            *(weights.new_empty(rows, len(weight)), scale, stream.slots, choice, lists, width),
            num_warps=max(triton.next_power_of_2(width) // 2048, 1),
        )
    else:
        launch(_route, (rows,), logits, scale, stream.slots, choice, lists, num_warps=1)
    return ListedRoutes(chosen, weights, lists, rows * top_k / count if lists else None)


def router_input(stream: FusedResidual, router: Router) -> Tensor:
    return stream.values if router.plain_norm else stream.normed


@triton.jit
def _route(
    logits: tl.tensor,
    scale: RowScale,
    slots: tl.tensor,
    choice: Choice,
    lists: "Lists | None",
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    preloaded, squares = _preload(choice, slots + row), tl.load(scale.squares + row)
    pdl_sync(PDL)
    _choose(logits, row, row_factors(squares, scale), choice, lists, preloaded)


@triton.jit
def _project_and_route(
    x: tl.tensor,
    weight: tl.tensor,
    arrivals: tl.tensor,
    logits: tl.tensor,
    scale: RowScale,
    slots: tl.tensor,
    choice: Choice,
    lists: "Lists | None",
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program has a few logits, whose weights wait in its registers. The last one chooses."""
    COLUMNS: tl.constexpr = choice.COUNT + choice.GATES
    row, n = tl.program_id(1), tl.program_id(0) * _LOGITS_EACH + tl.arange(0, _LOGITS_EACH)
    k = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    w = tl.load(weight + n[:, None] * WIDTH + k, (n < COLUMNS)[:, None] & (k < WIDTH), 0.0)
    preloaded = _preload(choice, slots + row)
    pdl_sync(PDL)
    xs, squares = tl.load(x + row * WIDTH + k, k < WIDTH, 0.0), tl.load(scale.squares + row)
    tl.store(
        logits + row * COLUMNS + n, tl.sum(w.to(tl.float32) * xs.to(tl.float32), 1), n < COLUMNS
    )
    if arrives_last(arrivals + row, tl.num_programs(0)):
        _choose(logits, row, row_factors(squares, scale), choice, lists, preloaded)


@triton.jit
def _preload(choice: Choice, slot: tl.tensor) -> tl.tuple:
    e = tl.arange(0, triton.next_power_of_2(choice.COUNT))
    exists = e < choice.COUNT
    biases = 0.0 if choice.bias is None else tl.load(choice.bias + e, exists, 0.0)
    corrections = 0.0 if choice.correction is None else tl.load(choice.correction + e, exists, 0.0)
    return biases, corrections, tl.load(choice.scales + e, exists, 0.0), tl.load(slot) < 0


@triton.jit
def _choose(
    logits: tl.tensor,
    row: tl.tensor,
    row_factor: tl.tensor,
    choice: Choice,
    lists: "Lists | None",
    preloaded: tl.tuple,
) -> None:
    COUNT: tl.constexpr = choice.COUNT
    TOP_K: tl.constexpr = choice.TOP_K
    biases, corrections, factors, is_padding = preloaded
    e = tl.arange(0, triton.next_power_of_2(COUNT))
    exists, logits = e < COUNT, logits + row * (COUNT + choice.GATES)
    x = tl.load(logits + e, exists, 0.0, cache_modifier=".cg") * row_factor + biases
    if choice.GATES:
        gate = tl.load(logits + COUNT, cache_modifier=".cg") * row_factor
    if choice.SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.where(exists, tl.exp(x - tl.max(tl.where(exists, x, float("-inf")))), 0.0)
        if choice.correction is not None or not choice.RENORMALISE:
            scores /= tl.sum(scores)
    ranking = x if choice.correction is None and choice.GROUPS == 1 else scores + corrections
    if choice.GROUPS > 1:
        exists &= _in_best_group(ranking, e, COUNT, choice.GROUPS, choice.TOP_GROUPS)
    place = _ranks(ranking, e, exists, TOP_K)
    is_chosen, local = place < TOP_K, e - choice.FIRST
    if choice.RENORMALISE:
        factors /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    is_ours = is_chosen & (local >= 0) & (e < choice.END) & ~is_padding
    tl.store(choice.chosen + row * TOP_K + place, tl.where(is_ours, local, -1), is_chosen)
    weights = choice.weights + row * (TOP_K + choice.GATES)
    tl.store(weights + place, scores * factors, is_chosen)
    if choice.GATES:
        tl.store(weights + TOP_K, tl.sigmoid(gate))
    if lists is not None:
        listed = tl.atomic_add(lists.counts + local, 1, is_ours, sem="relaxed")
        tl.store(lists.pairs + local * lists.STRIDE + listed, row * TOP_K + place, is_ours)


@triton.jit
def _ranks(values: tl.tensor, index: tl.tensor, allowed: tl.tensor, TOP: tl.constexpr) -> tl.tensor:
    """0 for the largest value, and so on up to TOP for all the rest.

    As integers, even NaNs have an order, and a warp reduces them in one instruction.
    """
    bits = values.to(tl.int32, bitcast=True)
    keys = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _LEAST_KEY + 1)
    keys, ranks = tl.where(allowed, keys, _LEAST_KEY), tl.full(index.shape, TOP, tl.int32)
    for rank in tl.static_range(TOP):
        is_best = index == tl.min(tl.where(keys == tl.max(keys), index, index.shape[0]))
        keys, ranks = tl.where(is_best, _LEAST_KEY, keys), tl.where(is_best, rank, ranks)
    return ranks


@triton.jit
def _in_best_group(
    ranking: tl.tensor,
    e: tl.tensor,
    COUNT: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> tl.tensor:
    group = tl.arange(0, triton.next_power_of_2(GROUPS))
    is_member = group[:, None] == e[None, :] // (COUNT // GROUPS)
    members = tl.where(is_member, ranking[None, :], float("-inf"))
    best, where = tl.max(members, 1, return_indices=True)
    second = tl.max(tl.where(e[None, :] == where[:, None], float("-inf"), members), 1)
    is_kept = _ranks(best + second, group, group < GROUPS, TOP_GROUPS) < TOP_GROUPS
    return tl.max((is_member & is_kept[:, None]).to(tl.int32), 0) > 0
