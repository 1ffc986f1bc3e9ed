"""Drawing tokens without a sort.

One pass over the logits, by many programs, sums up each *group* of tokens. Then one program for
each row takes the best noisy token. If top-k, top-p or min-p would not keep that token, they keep
none as low, so it draws again among the higher ones, reading only the groups that could win.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, follow
from despina.kernels.cuda.sampling.penalties import edit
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
_LISTED_GROUPS = tl.constexpr(64)  # In each turn of a later one.
_LIMIT = tl.constexpr(LOGIT_LIMIT)


def sample(
    launch: Launcher,
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    tokens: Tensor,
    state: SamplingState,
) -> Tensor:
    edit(launch, logits, slots, positions, tokens, state.settings)
    (rows, vocab_size), max_rows = logits.shape, len(state.settings)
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
    launch(_pick, (rows,), *common, lists, *results, vocab_size, groups, num_warps=16)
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
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row)
    temperature = float_setting(settings, tl.maximum(slot, 0), TEMPERATURE)
    follow(CHAINED)
    if slot >= 0:
        group = tl.program_id(0) * _SCANNED_GROUPS + tl.arange(0, _SCANNED_GROUPS)
        ids = group[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
        x = _load_logits(logits + row * VOCAB, ids, ids < VOCAB)
        tops, saved = tl.max(x, 1), sums + row * 3 * GROUPS + group
        scores = x - tl.maximum(tops, -_LIMIT)[:, None]
        if temperature > 0:
            scores *= _coldness(temperature)
            tl.store(saved + GROUPS, tl.sum(tl.exp(scores), 1))
            scores += _noise(_noise_keys(settings, slot, tl.load(positions + row)), ids)
        best, winner = tl.max(scores, 1, return_indices=True)
        tl.store(saved, tops)
        tl.store(saved + 2 * GROUPS, best)
        tl.store(winners + row * GROUPS + group, group * _GROUP + winner)


@triton.jit
def _pick(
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
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    if slot < 0:
        follow(CHAINED)
        return
    temperature = float_setting(settings, slot, TEMPERATURE)
    top_k, top_p = int_setting(settings, slot, TOP_K), float_setting(settings, slot, TOP_P)
    min_p, coldness = float_setting(settings, slot, MIN_P), _coldness(temperature)
    follow(CHAINED)
    group = tl.arange(0, GROUPS)
    saved, held = sums + row * 3 * GROUPS + group, group * _GROUP < VOCAB
    tops = tl.load(saved, held, float("-inf"))
    top = tl.max(tops)
    shifts = (tops - top) * coldness
    scores = shifts + tl.load(saved + 2 * GROUPS, held, 0.0)
    token = tl.load(winners + row * GROUPS + tl.argmax(scores, 0))

    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        view = logits + row * VOCAB, lists + row * GROUPS, _rank(tops), top, coldness
        winning = _load_logits(logits + row * VOCAB, tl.load(winners + row * GROUPS + group), held)
        mass = tl.sum(tl.exp(shifts) * tl.load(saved + GROUPS, held, 0.0))
        floor = _rank(tl.maximum(top + temperature * tl.log(min_p), -_LIMIT))
        if top_k > 0:
            kth, mass = _kth_rank(view, top_k, VOCAB)
            floor = tl.maximum(floor, kth)
        keys, kept = _noise_keys(settings, slot, position), False
        while not kept:
            rank = _rank(_load_logits(logits + row * VOCAB, token, True))
            kept = rank >= floor
            if kept & (top_p < 1):
                floor = rank + 1
                _, mass_above = _measure(view, _list_groups(view, floor, True), floor, VOCAB)
                kept = mass_above < top_p * mass
            if not kept:
                to_beat = tl.max(tl.where(_rank(winning) >= floor, scores, float("-inf")))
                token = _draw(
                    view, _list_groups(view, floor, scores >= to_beat), floor, keys, VOCAB
                )
    tl.store(tokens + slot.to(tl.int64) * tokens_stride + position, token)
    tl.store(chosen + row, token)


@triton.jit
def _kth_rank(view: tl.tuple, k: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """A rank that just the best k tokens and their ties reach, and the mass of those."""
    _, _, group_ranks, top, _ = view
    low, high, found = _rank(tl.full((), -_LIMIT, tl.float32)), _rank(top) + 1, k + 1
    # If k groups reach a rank, so do k tokens: a bound that takes no reading.
    while (found != k) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        found = tl.sum((group_ranks >= middle).to(tl.int32))
        low, high = tl.where(found >= k, middle, low), tl.where(found >= k, high, middle)
    listed, high = _list_groups(view, low, True), _rank(top) + 1
    count, mass = _measure(view, listed, low, VOCAB)
    while (count != k) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        count_there, mass_there = _measure(view, listed, middle, VOCAB)
        if count_there >= k:
            low, count, mass = middle, count_there, mass_there
        else:
            high = middle
    return low, mass


@triton.jit
def _list_groups(view: tl.tuple, floor: tl.tensor, among: tl.tensor) -> tl.tensor:
    """List the groups in which a token reaches the rank, and count them."""
    _, listing, group_ranks, _, _ = view
    reaches = ((group_ranks >= floor) & among).to(tl.int32)
    tl.debug_barrier()
    tl.store(listing + tl.cumsum(reaches) - 1, tl.arange(0, reaches.shape[0]), reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _listed_tokens(
    view: tl.tuple,
    start: tl.tensor,
    listed: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tuple:
    """For some listed groups: token ids, which of them reach the floor, and their scores."""
    logits, listing, _, top, coldness = view
    index = start + tl.arange(0, _LISTED_GROUPS)
    ids = tl.load(listing + index, index < listed, VOCAB)[:, None] * _GROUP + tl.arange(0, _GROUP)
    x = _load_logits(logits, ids, ids < VOCAB)
    return ids, _rank(x) >= floor, (x - top) * coldness


@triton.jit
def _measure(view: tl.tuple, listed: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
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
    view: tl.tuple,
    listed: tl.tensor,
    floor: tl.tensor,
    keys: tl.tuple,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    best = tl.full((_LISTED_GROUPS, _GROUP), float("-inf"), tl.float32)
    best_ids = tl.zeros((_LISTED_GROUPS, _GROUP), tl.int32)
    for start in range(0, listed, _LISTED_GROUPS):
        ids, reaches, scores = _listed_tokens(view, start, listed, floor, VOCAB)
        scores += _noise(keys, ids)
        better = reaches & (scores > best)
        best, best_ids = tl.where(better, scores, best), tl.where(better, ids, best_ids)
    return tl.min(tl.where(best == tl.max(best), best_ids, VOCAB))


@triton.jit
def _load_logits(logits: tl.tensor, ids: tl.tensor, held: tl.tensor) -> tl.tensor:
    x = tl.load(logits + ids, held, 0.0)
    return tl.where(held, tl.where(x > -_LIMIT, tl.minimum(x, _LIMIT), -_LIMIT), float("-inf"))


@triton.jit
def _rank(x: tl.tensor) -> tl.tensor:
    """An integer in the order of the floats, so that a range of them can be halved exactly."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _coldness(temperature: tl.tensor) -> tl.tensor:
    return tl.where(temperature > 0, 1 / tl.maximum(temperature, 1e-30), 1.0)


@triton.jit
def _noise_keys(settings: tl.tensor, slot: tl.tensor, position: tl.tensor) -> tl.tuple:
    seed = long_setting(settings, slot, SEED)
    first = _mix(_mix(position.to(tl.uint32)) ^ seed.to(tl.uint32))
    return first, _mix(first + (seed >> 32).to(tl.uint32) + 0x9E3779B9)


@triton.jit
def _noise(keys: tl.tuple, ids: tl.tensor) -> tl.tensor:
    """`gumbel_noise`."""
    first, second = keys
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))  # 1 - u would lose a small u's digits.
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
