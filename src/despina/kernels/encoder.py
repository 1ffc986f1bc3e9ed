"""Bidirectional attention over packed sequences: its work items, and its definition.

An encoder keeps no cache. Each sequence is some consecutive rows, which all attend to each other.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.interface import AttentionParams, Int32Array

# A plan is the number of items, and then each item's words: its sequence's first row and length,
# and the position of its first query.
ITEM_WORDS = 3


def plan(lengths: Int32Array, queries_each: int) -> Int32Array:
    """The longest sequences go first."""
    counts = -(-lengths // queries_each)
    items = np.stack([lengths.cumsum() - lengths, lengths, counts - counts.cumsum()], 1)
    items = items.repeat(counts, axis=0)
    items[:, 2] = (items[:, 2] + np.arange(len(items))) * queries_each
    items = items[np.argsort(-items[:, 1], kind="stable")]
    return np.append(len(items), items).astype(np.int32)


def attend(projected: Tensor, params: AttentionParams, work: Tensor) -> Tensor:
    """For a plan with one item for each sequence."""
    out = projected.new_empty(len(projected), params.query_width)
    for first, length, _ in work[1:].view(-1, ITEM_WORDS)[: int(work[0])].tolist():
        rows = projected[first : first + length].unflatten(1, (3, params.num_heads, -1))
        q, k, v = torch.unbind(rows.permute(1, 2, 0, 3))
        attended = F.scaled_dot_product_attention(q, k, v, scale=params.softmax_scale)
        out[first : first + length] = attended.transpose(0, 1).flatten(1)
    return out
