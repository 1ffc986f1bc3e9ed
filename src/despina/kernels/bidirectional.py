"""Attention for an image whose tokens all see each other, in PyTorch on any backend's cache."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from despina.kernels.interface import AttentionParams, Backend, Batch, MediaRows

# cuDNN's is left out, since it builds a plan for each new size.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    """From [head, position, dim], [query, head * dim]."""
    with sdpa_kernel(_KERNELS):
        attended = F.scaled_dot_product_attention(q[None], k[None], v[None], mask, scale=scale)
    return attended[0].transpose(0, 1).flatten(1)


def attend_both_ways(
    backend: Backend,
    queries: Tensor,
    params: AttentionParams,
    cache: Tensor,
    batch: Batch,
    media: MediaRows,
) -> Tensor:
    """For its rows, which reach the image's end. A window limits only how far they look back."""
    size, window, (start, end) = backend.block_size, params.window, media.span
    first = max(start + 1 - window, 0) if window else 0
    pages = cache[batch.block_tables[media.slot, first // size : -(-end // size)]]
    keys, values = (
        each.to(queries.dtype)[:, first % size :][:, : end - first].repeat_interleave(
            params.group, 0
        )
        for each in backend.keys_and_values(pages, params.head_dim)
    )
    positions, mask = torch.arange(first, end, device=queries.device), None
    if window:
        mask = positions[start - first :, None] - positions < window
    own = queries[media.rows].unflatten(1, (params.num_heads, -1)).transpose(0, 1)
    return attention(own, keys, values, params.softmax_scale, mask)
