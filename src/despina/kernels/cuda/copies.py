"""Copying many byte ranges in one launch, between any memories that the GPU can address."""

import triton
import triton.language as tl
from torch import Tensor

_WORDS_AT_ONCE = 4096


def copy_runs(pairs: Tensor, size: int) -> None:
    """`pairs` is int64 [run, (source, target)]. Addresses and `size` are multiples of 16."""
    _copy_runs[(len(pairs),)](pairs, size // 16, WORDS=_WORDS_AT_ONCE, num_warps=8)


@triton.jit(do_not_specialize=["quads"])
def _copy_runs(pairs: tl.tensor, quads: tl.tensor, WORDS: tl.constexpr) -> None:
    pair = pairs + 2 * tl.program_id(0)
    source = tl.multiple_of(tl.load(pair).to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(tl.load(pair + 1).to(tl.pointer_type(tl.int32)), 16)
    for start in range(0, 4 * quads, WORDS):
        at = start + tl.arange(0, WORDS)
        tl.store(target + at, tl.load(source + at, at < 4 * quads), at < 4 * quads)
