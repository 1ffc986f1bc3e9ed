"""The table of rotary position embeddings, with the scalings that stretch a model's context."""

import math

import torch
from torch import Tensor

from despina.models.specs import Rope


def rope_table(rope: Rope | None, head_dim: int, positions: int, device: torch.device) -> Tensor:
    """fp32 [position, pair, (cos, sin)], for a head's first pairs: those that turn, or else one.

    Angles are fp32 products, as in training.
    """
    if rope and (pairs := int(head_dim * rope.partial_rotary_factor) // 2):
        dim = rope.rotary_dim(head_dim)
        speeds = 1.0 / rope.rope_theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        speeds = torch.lerp(speeds / rope.factor, speeds, _unscaled_share(rope, speeds))
        speeds = speeds[:pairs]  # Radians a position.
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), speeds).to(device)
        return torch.stack([angles.cos(), angles.sin()], -1) * _magnitude(rope)
    return torch.tensor([1.0, 0.0], device=device).repeat(positions, 1, 1)


def _unscaled_share(rope: Rope, speeds: Tensor) -> Tensor:
    """For each pair, from 0 (slowed by the whole factor) to 1 (left as it is)."""
    context, pairs = rope.original_max_position_embeddings, len(speeds)
    match rope.rope_type:
        case "linear" | "proportional":
            return torch.zeros(pairs)
        case "llama3":
            turns = context * speeds / math.tau
            low, high = rope.low_freq_factor, rope.high_freq_factor
            return ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
        case "yarn":
            first, last = (
                pairs * math.log(context / (turns * math.tau), rope.rope_theta)
                for turns in (rope.beta_fast or 32, rope.beta_slow or 1)
            )
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            return 1 - ((torch.arange(pairs) - first) / max(last - first, 1e-3)).clamp(0, 1)
        case _:  # Dynamic scaling begins only past the longest sequence that is served.
            return torch.ones(pairs)


def _magnitude(rope: Rope) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
