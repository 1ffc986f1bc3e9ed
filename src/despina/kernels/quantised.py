"""Quantised weights, in the one form that checkpoints are read into and backends pack from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.protocol.settings import Quantization

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
LEAST_GROUP = 32

_INT4_GROUPS = 128, 64, 32  # The first that divides the inputs, or else the last.
_INT4_CLIPS = 1.0, 0.93, 0.86, 0.79  # Shares of a group's range. The one with least error is kept.


@dataclass(frozen=True)
class Quantised:
    """weight[:, order] = (codes - zeros) * scales, with a zero and a scale for each group."""

    kind: Quantization
    codes: Tensor  # [out, in]: 0 to 15 as uint8, or int8, or e4m3's bits as uint8.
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
        return self.zeros is None and self.scales.shape[1] == 1

    def dequantised(self) -> Tensor:
        values = (self.codes.view(FP8) if self.kind == "fp8" else self.codes).float()
        groups = torch.arange(self.shape[1], device=values.device) // self.group
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        values *= self.scales[:, groups]
        return values if self.order is None else values[:, self.order.argsort()]

    def part(self, rows: range, columns: range) -> "Quantised | None":
        """None if the kernels could not take its groups."""
        whole = _by_rows(lambda only: only[rows.start : rows.stop], [self])
        if len(columns) < self.shape[1] and self.order is not None:
            return None
        codes = whole.codes[:, columns.start : columns.stop]
        if self.scales.shape[1] == 1:
            return replace(whole, codes=codes, group=len(columns))
        if (group := math.gcd(self.group, columns.start)) < LEAST_GROUP:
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


def quantise(weight: Tensor, kind: Quantization) -> Quantised:
    """By rounding. 8 bits get a scale for each row; 4, a scale and zero for each group."""
    if kind == "int4":
        return _to_int4(weight.float())
    scales = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12)
    scales /= FP8_MAX if kind == "fp8" else 127
    scaled = weight / scales
    codes = scaled.to(FP8).view(torch.uint8) if kind == "fp8" else scaled.round_().to(torch.int8)
    return Quantised(kind, codes, scales, None, weight.shape[1])


def _to_int4(weight: Tensor) -> Quantised:
    depth = weight.shape[1]
    group = next((each for each in _INT4_GROUPS if depth % each == 0), LEAST_GROUP)
    values = F.pad(weight, (0, -depth % group)).unflatten(1, (-1, group))
    low, high = values.amin(2, keepdim=True).clamp(max=0), values.amax(2, keepdim=True).clamp(min=0)

    def rounded(clips: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        # In bf16, which is as much of a scale as the GPU's kernels keep.
        scales = ((high - low) * clips / 15).clamp(min=1e-7).bfloat16().float()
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
