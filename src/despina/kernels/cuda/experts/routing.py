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

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.residual import FusedResidual, RowScale, row_factors
from despina.kernels.interface import Router, Routes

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


def route(
    launch: Launcher, logits: Tensor, stream: FusedResidual, router: Router, max_rows: int | None
) -> ListedRoutes:
    """The logits still lack the stream's row factors. Without `max_rows`, no lists are made."""
    (rows, columns), count, ours, lists = logits.shape, len(router.scales), router.ours, None
    chosen = logits.new_empty(rows, router.top_k, dtype=torch.int32)
    weights = logits.new_empty(rows, router.top_k + columns - count)
    if max_rows:
        counts = launch.buffer("experts' counts", torch.int32, len(ours))
        pairs = launch.buffer("experts' pairs", torch.int32, len(ours), max_rows)
        lists = Lists(counts, pairs, tl.constexpr(max_rows), tl.constexpr(len(ours)))
    scale = stream.scale._replace(gain=1.0) if router.plain_norm else stream.scale
    launch(
        _route,
        (rows,),
        *(logits, scale, stream.slots, router.bias, router.correction, router.scales),
        *(chosen, weights, lists, ours.start, ours.stop),
        COUNT=count,
        GATES=columns - count,
        TOP_K=router.top_k,
        SIGMOID=router.sigmoid,
        RENORMALISE=router.renormalise,
        GROUPS=router.num_groups,
        TOP_GROUPS=router.top_groups,
        num_warps=1,
    )
    return ListedRoutes(chosen, weights, lists, lists and rows * router.top_k / count)


@triton.jit(do_not_specialize=["first", "end"])
def _route(
    logits: tl.tensor,
    scale: RowScale,
    slots: tl.tensor,
    bias: "tl.tensor | None",
    correction: "tl.tensor | None",
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    lists: "Lists | None",
    first: tl.tensor,
    end: tl.tensor,
    COUNT: tl.constexpr,
    GATES: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, e = tl.program_id(0), tl.arange(0, triton.next_power_of_2(COUNT))
    exists = e < COUNT
    biases = 0.0 if bias is None else tl.load(bias + e, exists, 0.0)
    corrections = 0.0 if correction is None else tl.load(correction + e, exists, 0.0)
    factors, is_padding = tl.load(scales + e, exists, 0.0), tl.load(slots + row) < 0
    row_factor = row_factors(tl.load(scale.squares + row), scale)
    pdl_sync(PDL)
    logits += row * (COUNT + GATES)
    x = tl.where(exists, tl.load(logits + e, exists, 0.0) * row_factor + biases, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        if correction is not None or not RENORMALISE:
            scores /= tl.sum(scores)
    ranking = x if correction is None and GROUPS == 1 else scores + corrections
    if GROUPS > 1:
        exists &= _in_best_group(ranking, e, COUNT, GROUPS, TOP_GROUPS)
    place = _ranks(ranking, e, exists, TOP_K)
    is_chosen = place < TOP_K
    if RENORMALISE:
        factors /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    is_ours = is_chosen & (e >= first) & (e < end) & ~is_padding
    tl.store(chosen + row * TOP_K + place, tl.where(is_ours, e - first, -1), is_chosen)
    weights += row * (TOP_K + GATES)
    tl.store(weights + place, scores * factors, is_chosen)
    if GATES:
        tl.store(weights + TOP_K, tl.sigmoid(tl.load(logits + COUNT) * row_factor))
    if lists is not None:
        listed = tl.atomic_add(lists.counts + e - first, 1, is_ours, sem="relaxed")
        tl.store(lists.pairs + (e - first) * lists.STRIDE + listed, row * TOP_K + place, is_ours)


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
