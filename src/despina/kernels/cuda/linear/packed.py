"""Quantised weights on a GPU: their layout, and widening them in registers.

Codes lie two or four to an int16. A *step* of inputs is as many *slabs*, and field j of a step's
words is slab j. So widening is the same for every word, and leaves each value in the lane that
the tensor cores want it in. A weight is [panel, step, out, word], so that what a program reads
lies in one run. fp8 has panels of one, which makes it the matrix that cuBLAS takes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, follow
from despina.kernels.cuda.linear.dequantise import INT4_UNIT, widen
from despina.kernels.interface import Projection
from despina.kernels.quantised import Quantised
from despina.protocol.settings import Quantization

SLAB = 64  # Or a group, if that is less.

_TABLE_WIDTHS = tl.constexpr(256)  # `groups` is padded to a multiple of this, and needs no mask.


@dataclass(frozen=True, slots=True, kw_only=True)
class Packed(Projection):
    kind: Quantization
    gains: Tensor | None  # fp32 [out], if each row has one scale and no zero. Or else:
    groups: Tensor | None  # [group, out], a scale and an offset in the halves of an int32.
    group: int

    @property
    def slabs(self) -> int:
        return _slabs(self.kind)

    @property
    def panel(self) -> int:
        return _panel(self.kind)

    @property
    def step(self) -> int:
        return self.slabs * min(self.group, SLAB)


def pack(weight: Quantised, bias: Tensor | None, dtype: torch.dtype) -> Packed:
    rows, depth = weight.shape
    group, count = weight.group if weight.scales.shape[1] > 1 else 2**30, _slabs(weight.kind)
    codes = F.pad(weight.codes.view(torch.uint8), (0, -depth % (count * min(group, SLAB))))
    gains = groups = None
    if weight.by_row:
        gains = weight.scales[:, 0].contiguous()
    else:
        zeros = torch.zeros_like(weight.scales) if weight.zeros is None else weight.zeros
        unit = INT4_UNIT[dtype] if weight.kind == "int4" else 1
        pairs = torch.stack([weight.scales.T / unit, -zeros.T * unit], 2).to(dtype).contiguous()
        padding = -(-codes.shape[1] // group) - len(pairs)
        groups = F.pad(
            pairs.view(torch.int32)[..., 0], (0, -rows % _TABLE_WIDTHS.value, 0, padding)
        ).contiguous()
    slabs = codes.view(rows, -1, count, min(group, SLAB)).unbind(2)
    if count == 4:
        slabs = slabs[0] | slabs[1] << 4, slabs[2] | slabs[3] << 4
    words, panel = torch.stack(slabs, 3).flatten(2).view(torch.int16), _panel(weight.kind)
    panels = F.pad(words, (0, 0, 0, 0, 0, -rows % panel)).unflatten(0, (-1, panel))
    return Packed(
        panels.transpose(1, 2).contiguous().view(len(panels) * panel, -1),
        bias,
        rows,
        depth,
        order=weight.order,
        kind=weight.kind,
        gains=gains,
        groups=groups,
        group=group,
    )


def _panel(kind: Quantization) -> int:
    return 1 if kind == "fp8" else 128


def _slabs(kind: Quantization) -> int:
    return 4 if kind == "int4" else 2


def unpack(launch: Launcher, projection: Packed, dtype: torch.dtype) -> Projection:
    """For a step so large that this costs less than slower arithmetic would."""
    weight, rows, depth = projection.weight, projection.out_features, projection.in_features
    plain, step = weight.new_empty(rows, depth, dtype=dtype), projection.step
    launch(
        _unpack,
        (triton.cdiv(depth, step), triton.cdiv(rows, 32)),
        *(weight, weight.stride(0), projection.groups, projection.gains, plain, rows, depth),
        KIND=projection.kind,
        GROUP=projection.group,
        SLABS=projection.slabs,
        PANEL=projection.panel,
        BN=32,
        BK=step,
    )
    return Projection(plain, projection.bias, rows, depth)


@triton.jit
def first_words(
    n: tl.tensor, stride: tl.tensor, PANEL: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """Where outputs `n` begin. Each later step of theirs is PANEL * WIDE words on."""
    return n // PANEL * PANEL * stride + n % PANEL * WIDE


@triton.jit
def load_group(
    groups: tl.tensor, group: tl.tensor, n: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """The offsets and scales of outputs `n`, as `widen` takes them."""
    pairs = tl.load(groups + group * (tl.cdiv(columns, _TABLE_WIDTHS) * _TABLE_WIDTHS) + n)
    return split_group(pairs, DTYPE)


@triton.jit
def split_group(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    offsets = (pairs >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return offsets[:, None], pairs.to(tl.int16).to(DTYPE, bitcast=True)[:, None]


@triton.jit
def _unpack(
    weight: tl.tensor,
    stride: tl.tensor,
    groups: "tl.tensor | None",
    gains: "tl.tensor | None",
    out: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SLABS: tl.constexpr,
    PANEL: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = BK // SLABS
    n, k = tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, WIDE)
    rows = n.to(tl.int64)[:, None]
    words = first_words(rows, stride, PANEL, WIDE) + tl.program_id(0) * (PANEL * WIDE) + k
    codes = tl.load(weight + words, rows < columns, 0)
    follow(CHAINED)
    for slab in tl.static_range(SLABS):
        start = tl.program_id(0) * BK + slab * WIDE
        if groups is None:
            values = widen(codes, None, None, KIND, slab, out.dtype.element_ty)
        else:
            offsets, scales = load_group(groups, start // GROUP, n, columns, out.dtype.element_ty)
            values = widen(codes, offsets, scales, KIND, slab, out.dtype.element_ty)
        if gains is not None:
            values = values.to(tl.float32) * tl.load(gains + rows, rows < columns, 0.0)
        tl.store(out + rows * depth + start + k, values, (rows < columns) & (start + k < depth))
