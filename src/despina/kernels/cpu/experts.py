"""A mixture of experts: routing, ordering the rows by expert, and the weighted sum."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from despina.kernels.cpu.gemm import BLOCK_ROWS, Epilogue, project
from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.recording import fresh, scratch
from despina.kernels.cpu.rowwise import ITEM_ROWS, rms_norm
from despina.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    Pointer,
    claim,
    fma,
    is_null,
    load_first,
    splat,
    stack_floats,
    store_first,
)
from despina.kernels.interface import ExpertWeights, Residual, Router, Routes


def route(stream: Residual, router: Router) -> Routes:
    x, rows, count = stream.normed, len(stream.normed), len(router.scales)
    if router.plain_norm:
        x = rms_norm(stream.values, router.plain_norm, scratch("router's input", *x.shape))
    logits = scratch("router's logits", rows, router.projection.out_features)
    project(x, router.projection, logits, Epilogue.STORE)
    chosen = fresh(rows, router.top_k).view(torch.int32)
    weights = fresh(rows, router.top_k + logits.shape[1] - count)
    _route.launch(
        *map(_address, (logits, router.bias, router.correction, router.scales, chosen, weights)),
        *(rows, count, logits.shape[1] - count, router.top_k, router.sigmoid, router.renormalise),
        *(router.num_groups, router.top_groups, router.ours.start, router.ours.stop),
        parallel=rows > ITEM_ROWS,
    )
    return Routes(chosen, weights)


def apply_experts(
    x: Tensor, routes: Routes, experts: ExpertWeights, shared: Tensor | None, base: Tensor | None
) -> Tensor:
    """The weighted sum. If there is a `base`, that is added to, and returned."""
    (rows, hidden), top_k = x.shape, routes.experts.shape[1]
    pairs, out = rows * top_k, fresh(rows, hidden) if base is None else base
    ordered = scratch("rows by expert", pairs, hidden)
    places = scratch("places", rows, top_k).view(torch.int32)
    ends = scratch("ends", 1, experts.count).view(torch.int32)
    blocks = scratch("blocks", 1, 1 + 3 * (experts.count + pairs // BLOCK_ROWS)).view(torch.int32)
    tensors = x, routes.experts, ordered, places, ends, blocks
    _sort.launch(*map(_address, tensors), rows, hidden, top_k, experts.count, parallel=False)
    inner, grouped = scratch("experts' inner", pairs, experts.down.in_features), (blocks, rows == 1)
    project(ordered, experts.gate_up, inner, Epilogue.GLU, experts.activation, grouped)
    project(inner, experts.down, ordered, Epilogue.STORE, grouped=grouped)
    _combine.launch(
        *map(_address, (ordered, places, routes.weights, shared, base, out)),
        *(rows, hidden, top_k, routes.weights.shape[1]),
        parallel=rows > ITEM_ROWS,
    )
    return out


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


class RouteJob(NamedTuple):
    logits: Floats  # [rows, num_experts + gates]
    bias: Floats  # Or null, as is `correction`.
    correction: Floats
    scales: Floats
    chosen: Ints  # [rows, top_k]
    weights: Floats  # [rows, top_k + gates]
    rows: int
    num_experts: int
    gates: int  # A shared expert's, and its padding.
    top_k: int
    sigmoid: int
    renormalise: int
    num_groups: int
    top_groups: int
    first: int  # This rank's experts.
    end: int


@Kernel
def _route(shared: Pointer[RouteJob]) -> None:
    job = shared[0]
    scores, ranking = stack_floats(job.num_experts), stack_floats(job.num_experts)
    groups = stack_floats(job.num_groups)
    while True:
        row = claim(shared)
        if row >= job.rows:
            return
        logits = job.logits + row * (job.num_experts + job.gates)
        chosen, weights = job.chosen + row * job.top_k, job.weights + row * (job.top_k + job.gates)
        _score(job, logits, scores, ranking)
        if job.num_groups > 1:
            _drop_groups(job, ranking, groups)
        total = 1e-20
        for place in range(job.top_k):
            expert = _best(ranking, job.num_experts)
            ranking[expert] = -math.inf
            chosen[place] = expert - job.first if job.first <= expert < job.end else -1
            weights[place] = scores[expert] * job.scales[expert]
            total += scores[expert]
        if job.renormalise:
            for place in range(job.top_k):
                weights[place] /= total
        if job.gates:
            weights[job.top_k] = 1 / (1 + math.exp(-logits[job.num_experts]))


@helper
def _score(job: RouteJob, logits: Floats, scores: Floats, ranking: Floats) -> None:
    for at in range(job.num_experts):
        scores[at] = logits[at] if is_null(job.bias) else logits[at] + job.bias[at]
    most, total = scores[_best(scores, job.num_experts)], 0.0
    for at in range(job.num_experts):
        scores[at] = 1 / (1 + math.exp(-scores[at])) if job.sigmoid else math.exp(scores[at] - most)
        total += scores[at]
    for at in range(job.num_experts):
        if not job.sigmoid:
            scores[at] /= total
        ranking[at] = scores[at] if is_null(job.correction) else scores[at] + job.correction[at]


@helper
def _drop_groups(job: RouteJob, ranking: Floats, groups: Floats) -> None:
    size = job.num_experts // job.num_groups
    for group in range(job.num_groups):
        first = second = -math.inf
        for at in range(group * size, (group + 1) * size):
            first, second = max(first, ranking[at]), max(second, min(first, ranking[at]))
        groups[group] = -(first + second)
    for _ in range(job.num_groups - job.top_groups):
        worst = _best(groups, job.num_groups)
        groups[worst] = -math.inf
        for at in range(worst * size, (worst + 1) * size):
            ranking[at] = -math.inf


@helper
def _best(values: Floats, count: int) -> int:
    best = 0
    for at in range(1, count):
        if values[at] > values[best]:
            best = at
    return best


class SortJob(NamedTuple):
    x: Floats
    chosen: Ints  # [rows, top_k]
    ordered: Floats  # A copy of a row for each of its experts.
    places: Ints  # [rows, top_k]: where each copy is, or -1.
    ends: Ints  # [num_experts], to work in.
    blocks: Ints  # As `GemmJob` takes them.
    rows: int
    hidden: int
    top_k: int
    num_experts: int


@Kernel
def _sort(shared: Pointer[SortJob]) -> None:
    """A counting sort, on one thread."""
    job = shared[0]
    for expert in range(job.num_experts):
        job.ends[expert] = 0
    for pair in range(job.rows * job.top_k):
        if job.chosen[pair] >= 0:
            job.ends[job.chosen[pair]] += 1
    start = num_blocks = 0
    for expert in range(job.num_experts):
        end = start + job.ends[expert]
        for first in range(start, end, BLOCK_ROWS):
            block = job.blocks + (1 + 3 * num_blocks)
            block[0], block[1], block[2] = first, min(end - first, BLOCK_ROWS), expert
            num_blocks += 1
        job.ends[expert], start = start, end
    job.blocks[0] = num_blocks
    for pair in range(job.rows * job.top_k):
        expert, job.places[pair] = job.chosen[pair], -1
        if expert >= 0:
            job.places[pair] = place = job.ends[expert]
            job.ends[expert] += 1
            source, copy = job.x + pair // job.top_k * job.hidden, job.ordered + place * job.hidden
            for at in range(0, job.hidden, LANES):
                store_first(copy + at, job.hidden - at, load_first(source + at, job.hidden - at))


class CombineJob(NamedTuple):
    results: Floats
    places: Ints
    weights: Floats  # [rows, num_weights]
    shared_expert: Floats  # Or null, as is `base`.
    base: Floats
    out: Floats
    rows: int
    hidden: int
    top_k: int
    num_weights: int


@Kernel
def _combine(shared: Pointer[CombineJob]) -> None:
    job = shared[0]
    while True:
        row = claim(shared)
        if row >= job.rows:
            return
        places, weights = job.places + row * job.top_k, job.weights + row * job.num_weights
        gate = weights[job.top_k] if job.num_weights > job.top_k else 1.0
        for column in range(0, job.hidden, LANES):
            at, left, total = row * job.hidden + column, job.hidden - column, splat(0.0)
            for each in range(job.top_k):
                if places[each] >= 0:
                    result = load_first(job.results + (places[each] * job.hidden + column), left)
                    total = fma(result, weights[each], total)
            if not is_null(job.shared_expert):
                total = fma(load_first(job.shared_expert + at, left), gate, total)
            if not is_null(job.base):
                total = total + load_first(job.base + at, left)
            store_first(job.out + at, left, total)
