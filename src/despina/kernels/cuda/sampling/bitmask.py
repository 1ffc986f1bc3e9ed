"""Grammars' token bitmasks, applied to the logits in place."""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync

_BLOCK = tl.constexpr(4096)


def apply_bitmask(launch: Launcher, logits: Tensor, rows: Tensor, bitmask: Tensor) -> None:
    vocab_size = logits.shape[1]
    grid = triton.cdiv(vocab_size, _BLOCK.value), len(rows)
    launch(_apply_bitmask, grid, logits, rows, bitmask, vocab_size)


@triton.jit
def _apply_bitmask(
    logits: tl.tensor, rows: tl.tensor, bitmask: tl.tensor, vocab_size: tl.tensor, PDL: tl.constexpr
) -> None:
    pdl_sync(PDL)
    at, token = tl.program_id(1).to(tl.int64), tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    own = bitmask + at * tl.cdiv(vocab_size, 32)
    words = tl.load(own + token // 32, token < vocab_size, -1)
    is_banned = (words >> token % 32) & 1 == 0
    tl.store(
        logits + tl.load(rows + at).to(tl.int64) * vocab_size + token, -float("inf"), is_banned
    )
