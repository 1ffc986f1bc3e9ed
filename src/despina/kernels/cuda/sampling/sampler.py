"""Gumbel-max sampling, with top-k, top-p and min-p by rejection instead of a sort.

A first kernel summarises each group of 128 logits. Then one program for each row takes the token
with the best noisy score. If the filters reject that token, they reject all lower logits too, so
the program draws again among the higher ones, reading only the groups that could win.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.sampling.penalties import apply_penalties
from despina.kernels.cuda.sampling.settings import (
    MIN_P,
    SEED,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    float_setting,
    int_setting,
    long_setting,
)
from despina.kernels.sampling import LOGIT_LIMIT, SamplingState

_GROUP = tl.constexpr(128)
_SCANNED_GROUPS = tl.constexpr(16)  # By each program of the first pass.
_LISTED_GROUPS = tl.constexpr(64)  # In each iteration of a later pass.
_LIMIT = tl.constexpr(LOGIT_LIMIT)


def sample(
    launch: Launcher,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    tokens: Tensor,
    state: SamplingState,
) -> Tensor:
    apply_penalties(launch, logits, slots, positions, tokens, state.settings)
    (rows, vocab_size), max_rows = logits.shape, launch.max_samples
    programs = triton.cdiv(vocab_size, _GROUP.value * _SCANNED_GROUPS.value)
    groups = triton.next_power_of_2(programs * _SCANNED_GROUPS.value)
    # For each group: its largest logit; and relative to that, its mass and its best noisy score.
    sums = launch.buffer("groups' sums", torch.float32, max_rows, 3, groups)
    winners = launch.buffer("groups' winners", torch.int32, max_rows, groups)
    lists = launch.buffer("lists of groups", torch.int32, max_rows, groups)
    chosen = launch.buffer("chosen", torch.int32, max_rows)[:rows]
    common = logits, slots, positions, state.settings, sums, winners
    launch(_scan, (programs, rows), *common, vocab_size, groups)
    results = tokens, tokens.stride(0), chosen
    launch(_sample, (rows,), *common, lists, *results, vocab_size, groups, num_warps=16)
    return chosen


@triton.jit
def _scan(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    winners: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row)
    temperature = float_setting(settings, tl.maximum(slot, 0), TEMPERATURE)
    pdl_sync(PDL)
    if slot >= 0:
        group = tl.program_id(0) * _SCANNED_GROUPS + tl.arange(0, _SCANNED_GROUPS)
        ids = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
        x = _load_logits(logits + row * VOCAB, ids, ids < VOCAB)
        group_max, saved = tl.max(x, 1), sums + row * 3 * GROUPS + group
        scores = x - tl.maximum(group_max, -_LIMIT)[:, None]
        if temperature > 0:
            scores *= _inv_temp(temperature)
            tl.store(saved + GROUPS, tl.sum(tl.exp(scores), 1))
            scores += _gumbel(_noise_seeds(settings, slot, tl.load(positions + row)), ids)
        best, winner = tl.max(scores, 1, return_indices=True)
        tl.store(saved, group_max)
        tl.store(saved + 2 * GROUPS, best)
        tl.store(winners + row * GROUPS + group, group * _GROUP + winner)


@triton.jit
def _sample(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    settings: tl.tensor,
    sums: tl.tensor,
    winners: tl.tensor,
    lists: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    chosen: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if slot < 0:
        pdl_sync(PDL)
        return
    temperature = float_setting(settings, slot, TEMPERATURE)
    top_k, top_p = int_setting(settings, slot, TOP_K), float_setting(settings, slot, TOP_P)
    min_p, inv_temp = float_setting(settings, slot, MIN_P), _inv_temp(temperature)
    pdl_sync(PDL)
    group = tl.arange(0, GROUPS)
    saved, mask = sums + row * 3 * GROUPS + group, group * _GROUP < VOCAB
    group_max = tl.load(saved, mask, float("-inf"))
    row_max = tl.max(group_max)
    shifts = (group_max - row_max) * inv_temp
    scores = shifts + tl.load(saved + 2 * GROUPS, mask, 0.0)
    token = tl.load(winners + row * GROUPS + tl.argmax(scores, 0))

    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        view = logits + row * VOCAB, lists + row * GROUPS, _sort_key(group_max), row_max, inv_temp
        winning = _load_logits(logits + row * VOCAB, tl.load(winners + row * GROUPS + group), mask)
        mass = tl.sum(tl.exp(shifts) * tl.load(saved + GROUPS, mask, 0.0))
        floor = _sort_key(tl.maximum(row_max + temperature * tl.log(min_p), -_LIMIT))
        if top_k > 0:
            kth, mass = _top_k_floor(view, top_k, VOCAB)
            floor = tl.maximum(floor, kth)
        seeds, kept = _noise_seeds(settings, slot, position), False
        while not kept:
            key = _sort_key(_load_logits(logits + row * VOCAB, token, True))
            kept = key >= floor
            if kept & (top_p < 1):
                floor = key + 1
                _, mass_above = _count_and_mass(view, _list_groups(view, floor, True), floor, VOCAB)
                kept = mass_above < top_p * mass
            if not kept:
                to_beat = tl.max(tl.where(_sort_key(winning) >= floor, scores, float("-inf")))
                token = _draw(
                    view, _list_groups(view, floor, scores >= to_beat), floor, seeds, VOCAB
                )
    tl.store(tokens + slot.to(tl.int64) * tokens_stride + position, token)
    tl.store(chosen + row, token)


@triton.jit
def _top_k_floor(view: tl.tuple, k: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """The sort key that only the top k tokens and their ties reach, and their total mass."""
    _, _, group_keys, row_max, _ = view
    low, high, found = _sort_key(tl.full((), -_LIMIT, tl.float32)), _sort_key(row_max) + 1, k + 1
    # If k groups reach a key, so do k tokens. That gives a lower bound without reading logits.
    while (found != k) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        found = tl.sum((group_keys >= middle).to(tl.int32))
        low, high = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle)
    listed, high = _list_groups(view, low, True), _sort_key(row_max) + 1
    count, mass = _count_and_mass(view, listed, low, VOCAB)
    while (count != k) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        count_there, mass_there = _count_and_mass(view, listed, middle, VOCAB)
        if count_there >= k:
            low, count, mass = middle, count_there, mass_there
        else:
            high = middle
    return low, mass


@triton.jit
def _list_groups(view: tl.tuple, floor: tl.tensor, among: tl.tensor) -> tl.tensor:
    """List the groups in which a token reaches the floor, and count them."""
    _, listing, group_keys, _, _ = view
    reaches = ((group_keys >= floor) & among).to(tl.int32)
    tl.debug_barrier()
    tl.store(listing + tl.cumsum(reaches) - 1, tl.arange(0, reaches.shape[0]), reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _listed_tokens(
    view: tl.tuple, start: tl.tensor, listed: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr
) -> tl.tuple:
    """For some listed groups: token ids, which of them reach the floor, and their scores."""
    logits, listing, _, row_max, inv_temp = view
    index = start + tl.arange(0, _LISTED_GROUPS)
    ids = tl.load(listing + index, index < listed, VOCAB)[:, None] * _GROUP + tl.arange(0, _GROUP)
    x = _load_logits(logits, ids, ids < VOCAB)
    return ids, _sort_key(x) >= floor, (x - row_max) * inv_temp


@triton.jit
def _count_and_mass(
    view: tl.tuple, listed: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr
) -> tl.tuple:
    """The number and the mass of the tokens that reach the floor."""
    counts = tl.zeros((_LISTED_GROUPS, _GROUP), tl.int32)
    masses = tl.zeros((_LISTED_GROUPS, _GROUP), tl.float32)
    for start in tl.range(0, listed, _LISTED_GROUPS, loop_unroll_factor=4):
        _, reaches, scores = _listed_tokens(view, start, listed, floor, VOCAB)
        counts += reaches.to(tl.int32)
        masses += tl.where(reaches, tl.exp(scores), 0.0)
    return tl.sum(counts), tl.sum(masses)


@triton.jit
def _draw(
    view: tl.tuple, listed: tl.tensor, floor: tl.tensor, seeds: tl.tuple, VOCAB: tl.constexpr
) -> tl.tensor:
    best = tl.full((_LISTED_GROUPS, _GROUP), float("-inf"), tl.float32)
    best_ids = tl.zeros((_LISTED_GROUPS, _GROUP), tl.int32)
    for start in range(0, listed, _LISTED_GROUPS):
        ids, reaches, scores = _listed_tokens(view, start, listed, floor, VOCAB)
        scores += _gumbel(seeds, ids)
        better = reaches & (scores > best)
        best, best_ids = tl.where(better, scores, best), tl.where(better, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCAB))


@triton.jit
def _load_logits(logits: tl.tensor, ids: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(logits + ids, mask, 0.0)
    return tl.where(mask, tl.where(x > -_LIMIT, tl.minimum(x, _LIMIT), -_LIMIT), float("-inf"))


@triton.jit
def _sort_key(x: tl.tensor) -> tl.tensor:
    """An integer that sorts as the float does, so that a range can be bisected exactly."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _inv_temp(temperature: tl.tensor) -> tl.tensor:
    return tl.where(temperature > 0, 1 / tl.maximum(temperature, 1e-30), 1.0)


@triton.jit
def _noise_seeds(settings: tl.tensor, slot: tl.tensor, position: tl.tensor) -> tl.tuple:
    seed = long_setting(settings, slot, SEED)
    first = _mix(_mix(position.to(tl.uint32)) ^ seed.to(tl.uint32))
    return first, _mix(first + (seed >> 32).to(tl.uint32) + 0x9E3779B9)


@triton.jit
def _gumbel(seeds: tl.tuple, ids: tl.tensor) -> tl.tensor:
    """The same noise as `kernels.sampling.gumbel_noise`."""
    first, second = seeds
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))  # 1 - u would lose a small u's digits.
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
