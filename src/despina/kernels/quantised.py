"""Quantised weights, in the one form that checkpoints are read into and backends pack from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.protocol.settings import WeightKind

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_GROUP = 32
FP4_VALUES = (
    0.0,
    0.5,
    1.0,
    1.5,
    2.0,
    3.0,
    4.0,
    6.0,
)  # Of e2m1. The codes from 8 are their negatives.

_LEAST_FP4_GROUP = 16
_INT4_GROUPS = 128, 64, 32  # The first that divides the inputs, or else the last.
_LARGEST = {"int8": 127, "fp8": FP8_MAX, "fp4": FP4_VALUES[-1]}
_INT4_CLIPS = 1.0, 0.93, 0.86, 0.79  # Shares of a group's range. The one with least error is kept.


@dataclass(frozen=True)
class Quantised:
    """weight[:, order] = (codes - zeros) * scales, with a zero and a scale for each group."""

    kind: WeightKind
    codes: Tensor  # [out, in]: int8, or as uint8: 0 to 15, or the bits of e4m3 or e2m1.
    scales: Tensor  # fp32 [out, group]
    zeros: Tensor | None  # fp32 [out, group], whole numbers. int4 always has them.
    group: int  # A power of two, unless one group is all. The last may be short.
    order: Tensor | None = None  # The input that each column of `codes` stands for.

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def by_row(self) -> bool:
        """Whether the scale can wait until the sum is complete."""
        return self.zeros is None and self.scales.shape[1] == 1 and self.kind != "fp4"

    def dequantised(self) -> Tensor:
        values = (self.codes.view(FP8) if self.kind == "fp8" else self.codes).float()
        if self.kind == "fp4":
            values = values.new_tensor([*FP4_VALUES, *(-x for x in FP4_VALUES)])[self.codes.int()]
        groups = torch.arange(self.shape[1], device=values.device) // self.group
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        values *= self.scales[:, groups]
        return values if self.order is None else values[:, self.order.argsort()]

    def part(self, rows: range, columns: range) -> "Quantised | None":
        """None if the kernels could not take its groups."""
        whole = _by_rows(lambda only: only[rows.start : rows.stop], [self])
        least = _LEAST_FP4_GROUP if self.kind == "fp4" else LEAST_GROUP
        if len(columns) == self.shape[1] and self.group >= least:
            return whole
        if len(columns) < self.shape[1] and self.order is not None:
            return None
        codes = whole.codes[:, columns.start : columns.stop]
        if self.scales.shape[1] == 1:
            return replace(whole, codes=codes, group=len(columns))
        if (group := math.gcd(self.group, columns.start)) < least:
            return None
        kept = [start // self.group for start in columns[::group]]
        zeros = None if whole.zeros is None else whole.zeros[:, kept]
        return replace(self, codes=codes, scales=whole.scales[:, kept], zeros=zeros, group=group)


Matrix = Tensor | Quantised


def fused(fuse: Callable[..., Tensor], parts: Sequence[Matrix]) -> Matrix | None:
    """`fuse` joins and reorders rows. None if the parts are not stored alike."""
    if not (packed := [each for each in parts if isinstance(each, Quantised)]):
        return fuse(*parts)
    orders = [None if each.order is None else each.order.tolist() for each in packed]
    forms = [
        (x.kind, x.group, x.zeros is None, order) for x, order in zip(packed, orders, strict=True)
    ]
    return _by_rows(fuse, packed) if forms.count(forms[0]) == len(parts) else None


def stacked(experts: Sequence[Matrix]) -> Matrix | None:
    """None if they are not stored alike, or take their inputs in an order of their own."""
    if any(isinstance(each, Quantised) and each.order is not None for each in experts):
        return None
    return fused(lambda *each: torch.cat(each), experts)


def padded_stack(
    weight: Matrix, bias: Tensor | None, count: int, multiple: int
) -> tuple[Matrix, Tensor | None]:
    """With zeros after each of the `count` experts, up to a multiple of so many rows."""
    if not (padding := -(weight.shape[0] // count) % multiple):
        return weight, bias

    def padded(rows: Tensor) -> Tensor:
        zeros = rows.new_zeros(count, padding, *rows.shape[1:])
        return torch.cat([rows.unflatten(0, (count, -1)), zeros], 1).flatten(0, 1)

    weight = padded(weight) if isinstance(weight, Tensor) else _by_rows(padded, [weight])
    return weight, None if bias is None else padded(bias)


def quantise(weight: Tensor, kind: WeightKind, group: int | None = None) -> Quantised:
    """By rounding. int4 chooses its own groups. The others' is a whole row, unless it is given.

    On a GPU, PyTorch divides by a constant by way of its reciprocal. Doing so here on any device
    makes ties round alike.
    """
    if kind == "int4":
        return _to_int4(weight.float())
    depth = weight.shape[1]
    group = group or depth
    values = F.pad(weight, (0, -depth % group)).unflatten(1, (-1, group))
    scales = values.abs().amax(2, keepdim=True).float().clamp(min=1e-12) * (1 / _LARGEST[kind])
    scaled = (values / scales).flatten(1)[:, :depth]
    if kind == "fp4":  # Its values are 0.5 apart up to 2, then 1 apart up to 4, and then 2.
        size = scaled.abs()
        codes = (2 * size).minimum(size + 2).minimum(size / 2 + 4).round_() + 8 * (scaled < 0)
        codes = codes.to(torch.uint8)
    else:
        codes = scaled.to(FP8).view(torch.uint8) if kind == "fp8" else scaled.round().to(torch.int8)
    return Quantised(kind, codes, scales[..., 0], None, group)


def _to_int4(weight: Tensor) -> Quantised:
    depth = weight.shape[1]
    group = next((each for each in _INT4_GROUPS if depth % each == 0), LEAST_GROUP)
    values = F.pad(weight, (0, -depth % group)).unflatten(1, (-1, group))
    low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)

    def rounded(clips: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        # In bf16, which is as much of a scale as the GPU's kernels keep.
        scales = ((high - low) * clips * (1 / 15)).clamp(min=1e-7).bfloat16().float()
        zeros = (-low * clips / scales).round().clamp(0, 15)
        return (values / scales).round_().add_(zeros).clamp_(0, 15), scales, zeros

    def error(clip: float) -> Tensor:
        codes, scales, zeros = rounded(clip)
        return codes.sub_(zeros).mul_(scales).sub_(values).square_().sum(2, keepdim=True)

    best = torch.stack([error(clip) for clip in _INT4_CLIPS]).argmin(0)
    codes, scales, zeros = rounded(weight.new_tensor(_INT4_CLIPS)[best])
    codes = codes.flatten(1)[:, :depth].to(torch.uint8)
    return Quantised("int4", codes, scales[..., 0], zeros[..., 0], group)


def _by_rows(change: Callable[..., Tensor], parts: Sequence[Quantised]) -> Quantised:
    first = parts[0]
    return replace(
        first,
        codes=change(*(each.codes for each in parts)),
        scales=change(*(each.scales for each in parts)),
        zeros=None if first.zeros is None else change(*(each.zeros for each in parts)),
    )
