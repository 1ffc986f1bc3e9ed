"""Bidirectional FlashAttention, which reads Q, K and V where the QKV projection has left them."""

import triton
import triton.language as tl
from torch import Tensor

from despina.kernels import encoder
from despina.kernels.cuda.attention.work import LOG2_E, MASK_VALUE, padded
from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.interface import AttentionParams

QUERIES_EACH = 64
_ITEM_WORDS = tl.constexpr(encoder.ITEM_WORDS)


def attend_packed(
    launch: Launcher, projected: Tensor, params: AttentionParams, work: Tensor
) -> Tensor:
    out = projected.new_empty(len(projected), params.query_width)
    # Enough for a task each, unless the sequences are very short.
    tasks = triton.cdiv(len(out) * 5, QUERIES_EACH * 4) * params.num_heads
    launch(
        _packed_attention,
        (max(tasks, 2 * launch.card.num_sms),),
        *(projected, out, work),
        HEADS=params.num_heads,
        DIM=params.head_dim,
        PADDED_DIM=padded(params.head_dim),
        SCALE=LOG2_E.value * params.softmax_scale,
        BM=QUERIES_EACH,
        BN=64 if params.head_dim <= 128 else 16,
        num_stages=3 if params.head_dim <= 64 else 2,
    )
    return out


@triton.jit
def _packed_attention(
    projected: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,  # For a softmax in base 2.
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A task is one head of an item."""
    WIDTH: tl.constexpr = HEADS * DIM
    pdl_sync(PDL)
    d = tl.arange(0, PADDED_DIM)[None, :]
    for number in range(tl.program_id(0), tl.load(work) * HEADS, tl.num_programs(0)):
        task = tl.cast(number, tl.int32)
        item, column = work + 1 + task // HEADS * _ITEM_WORDS, task % HEADS * DIM
        first, length = tl.load(item).to(tl.int64), tl.load(item + 1)
        own = projected + first * (3 * WIDTH) + column
        m = (tl.load(item + 2) + tl.arange(0, BM))[:, None]
        is_query = (m < length) & (d < DIM)
        q = tl.load(own + (m * (3 * WIDTH) + d), is_query, 0.0)
        acc = tl.zeros((BM, PADDED_DIM), tl.float32)
        row_max, row_sum = tl.full((BM,), MASK_VALUE, tl.float32), tl.zeros((BM,), tl.float32)
        for start in range(0, length, BN):
            n = start + tl.arange(0, BN)
            keys = own + WIDTH + (n[:, None] * (3 * WIDTH) + d)
            is_key = (n < length)[:, None] & (d < DIM)
            k, v = tl.load(keys, is_key, 0.0), tl.load(keys + WIDTH, is_key, 0.0)
            scores = tl.where((n < length)[None, :], tl.dot(q, k.T), float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
            p, alpha = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
            acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
            row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
        tl.store(out + first * WIDTH + column + (m * WIDTH + d), acc / row_sum[:, None], is_query)
