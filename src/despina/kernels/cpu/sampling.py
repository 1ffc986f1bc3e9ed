"""Sampling in a few passes over the logits. It draws the same tokens as the reference.

A token's *gap* is how far its logit is below the highest. Top-k, top-p and min-p each come down to
the widest gap that is kept. Gaps are never negative, so they sort as their bits do, and the limits
for top-k and top-p are found by radix selection instead of a sort.
"""

import math
from typing import Annotated, NamedTuple, TypeAlias

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import types
from torch import Tensor

from despina.kernels.cpu.launch import Kernel, helper
from despina.kernels.cpu.vectors import (
    BYTES,
    I8,
    LANES,
    Bytes,
    Floats,
    Ints,
    Pointer,
    Vector,
    any_lane,
    claim,
    exp,
    lane_max,
    lane_numbers,
    load,
    load_first,
    maximum,
    primitive,
    splat,
    store,
    where,
)
from despina.kernels.reference import edit_logits
from despina.kernels.sampling import LOGIT_LIMIT, SETTINGS, SamplingState

Doubles: TypeAlias = Annotated[Pointer[float], types.CPointer(types.float64)]

DIGIT_BITS = 11
# The noise spans less than 26, so a token this many temperatures below the best is never drawn.
# All such tokens together weigh too little to move top-p's limit.
REACH = 40.0
_SETTINGS_BYTES = SETTINGS.itemsize


def sample(
    logits: Tensor, slots: Tensor, positions: Tensor, tokens: Tensor, state: SamplingState
) -> Tensor:
    rows, vocab_size = logits.shape
    assert logits.stride(1) == 1
    table = state.settings.numpy().view(SETTINGS)
    for row, (slot, position) in enumerate(zip(slots.tolist(), positions.tolist(), strict=True)):
        settings, rules = table[slot, 0], state.rules[slot]
        if (
            rules is not None
            or settings["repetition_penalty"] != 1
            or settings["presence_penalty"]
            or settings["frequency_penalty"]
        ):
            edit_logits(logits[row], tokens[slot, :position], settings, rules)

    threads = min(rows, torch.get_num_threads())
    chosen = torch.empty(rows, dtype=torch.int32)
    padded = -(-vocab_size // LANES) * LANES
    scratch = logits.new_empty(threads, 2, padded)
    histograms = torch.empty(threads, 1 << DIGIT_BITS, dtype=torch.float64)
    _sample_rows.launch(
        logits.data_ptr(),
        logits.stride(0),
        slots.data_ptr(),
        positions.data_ptr(),
        tokens.data_ptr(),
        tokens.stride(0),
        state.settings.data_ptr(),
        chosen.data_ptr(),
        scratch.data_ptr(),
        histograms.data_ptr(),
        rows,
        vocab_size,
        padded,
        threads,
        parallel=threads > 1,
    )
    return chosen


class SampleJob(NamedTuple):
    logits: Floats
    logits_stride: int
    slots: Ints
    positions: Ints
    tokens: Ints
    tokens_stride: int
    settings: Bytes
    chosen: Ints
    scratch: Floats  # [share, (gaps, weights), padded]
    histograms: Doubles  # [share, digit]
    rows: int
    vocab_size: int
    padded: int
    shares: int  # Of the rows.


@Kernel
def _sample_rows(shared: Pointer[SampleJob]) -> None:
    job = shared[0]
    while True:
        share = claim(shared)
        if share >= job.shares:
            return
        gaps = job.scratch + share * 2 * job.padded
        weights, histogram = gaps + job.padded, job.histograms + (share << DIGIT_BITS)
        for row in range(share, job.rows, job.shares):
            logits, slot = job.logits + row * job.logits_stride, job.slots[row]
            settings, position = _record(job.settings + slot * _SETTINGS_BYTES), job.positions[row]
            token, highest = _argmax(logits, job.vocab_size)
            temperature = np.float64(settings.temperature)
            if temperature > 0:
                for at in range(0, job.padded, LANES):
                    store(gaps + at, highest - _clamped(logits, at, job.vocab_size))
                    store(weights + at, 1.0)
                widest = min(REACH * temperature, 4 * LOGIT_LIMIT)
                if settings.top_k:
                    widest = _widest_kept(
                        gaps, weights, job.padded, widest, settings.top_k, 0.0, histogram
                    )
                for at in range(0, job.padded, LANES):
                    store(weights + at, exp(load(gaps + at) / -temperature))
                if settings.top_p < 1:
                    widest = _widest_kept(
                        gaps, weights, job.padded, widest, 0, settings.top_p, histogram
                    )
                widest = min(widest, -math.log(np.float64(settings.min_p)) * temperature)
                token = _gumbel_max(
                    gaps, weights, job.padded, widest, temperature, settings.seed, position
                )
            job.chosen[row] = job.tokens[slot * job.tokens_stride + position] = token


@primitive(numba.from_dtype(SETTINGS)(BYTES))
def _record(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.bitcast(address, ir.ArrayType(I8, _SETTINGS_BYTES).as_pointer())


@helper
def _clamped(logits: Floats, at: int, count: int) -> Vector:
    """Logits within their limits, NaN as the lowest, and minus infinity past the end."""
    values = maximum(load_first(logits + at, count - at), -LOGIT_LIMIT)
    values = where(values >= LOGIT_LIMIT, LOGIT_LIMIT, values)
    return values if at + LANES <= count else where(lane_numbers() >= count - at, -np.inf, values)


@helper
def _argmax(logits: Floats, count: int) -> tuple[int, float]:
    """The first of the highest logits, and its value."""
    highest, found_at = splat(-np.inf), splat(0.0)
    for at in range(0, count, LANES):
        values = _clamped(logits, at, count)
        found_at = where(values <= highest, found_at, at)
        highest = maximum(values, highest)
    value = lane_max(highest)
    return int(-lane_max(where(highest >= value, 0.0 - found_at - lane_numbers(), -np.inf))), value


@helper
def _widest_kept(
    gaps: Floats,
    weights: Floats,
    count: int,
    widest: float,
    amount: float,
    fraction: float,
    histogram: Doubles,
) -> float:
    """Among gaps up to `widest`, the first at which the weights, added from the narrowest gap on,
    reach `amount` plus `fraction` of their total. `widest` if they never do.
    """
    low, high = 0, int(np.float32(widest).view(np.int32))  # As bits; the answer is within.
    for shift in range(2 * DIGIT_BITS - 2, -DIGIT_BITS, -DIGIT_BITS + 1):
        for digit in range(1 << DIGIT_BITS):
            histogram[digit] = 0.0
        least, most = np.int32(low).view(np.float32), np.int32(high).view(np.float32)
        for at in range(0, count, LANES):
            if any_lane((load(gaps + at) >= least) & (load(gaps + at) <= most)):
                for token in range(at, at + LANES):
                    bits = np.float32(gaps[token]).view(np.int32)
                    if low <= bits <= high:
                        histogram[int(bits - low) >> shift] += weights[token]
        last = (high - low) >> shift
        if fraction:
            for digit in range(last + 1):
                amount += fraction * histogram[digit]
            fraction = 0.0
        digit = 0
        while digit < last and histogram[digit] < amount:
            amount -= histogram[digit]
            digit += 1
        low += digit << shift
        high = min(high, low + (1 << shift) - 1)
    return np.float64(np.int32(low).view(np.float32))


@helper
def _gumbel_max(
    gaps: Floats,
    weights: Floats,
    count: int,
    widest: float,
    temperature: float,
    seed: int,
    position: int,
) -> int:
    """The kept token with the highest scaled logit plus `gumbel_noise`."""
    first = _mix(_mix(position) ^ np.uint32(seed))
    second = _mix(first + np.uint32(np.uint64(seed) >> np.uint64(32)) + 0x9E3779B9)
    # The noise is below -log(uniform), so weight / uniform bounds exp(score). That rules out all
    # but a dozen tokens without taking a logarithm.
    for token in range(count):
        weights[token] /= _uniform(token, first, second)
    winner, best, needed = 0, -np.inf, 0.0
    for at in range(0, count, LANES):
        if any_lane((load(weights + at) >= needed) & (load(gaps + at) <= widest)):
            for token in range(at, at + LANES):
                if weights[token] >= needed and gaps[token] <= widest:
                    noise = -math.log(-math.log1p(-_uniform(token, first, second)))
                    score = noise - gaps[token] / temperature
                    if score > best:
                        winner, best, needed = token, score, 0.999 * math.exp(score)
    return winner


@helper
def _uniform(token: int, first: np.uint32, second: np.uint32) -> float:
    bits = _mix(_mix(token ^ first) + second)
    uniform = (np.float32(bits) + np.float32(0.5)) * np.float32(2.0**-32)
    return min(uniform, np.float32(1 - 2.0**-24))  # type: ignore[return-value]


@helper
def _mix(number: int | np.uint32) -> np.uint32:
    bits = np.uint32(number)
    bits = np.uint32((bits ^ (bits >> 16)) * 0x85EBCA6B)
    bits = np.uint32((bits ^ (bits >> 13)) * 0xC2B2AE35)
    return np.uint32(bits ^ (bits >> 16))
