"""The packed layout of quantised weights on a GPU, and dequantising a whole weight for cuBLAS.

An int16 word holds two or four codes. A K block is as many *slabs* of consecutive inputs, and field
j of its words is slab j. So every word is dequantised alike, and each value lands in the lane where
the tensor cores want it. A weight is [panel, K block, out, word], so each program reads contiguous
memory. fp8 has panels of one row, which makes it the plain matrix that cuBLAS takes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from despina.kernels.cuda.launch import Launcher, pdl_sync
from despina.kernels.cuda.linear.dequantise import FP4_FACTOR, INT4_UNIT, dequantise
from despina.kernels.interface import Projection
from despina.kernels.quantised import Quantised
from despina.protocol.settings import WeightKind

SLAB = 64  # Inputs in a slab, unless the quantisation group is smaller.
PANEL = 128

_GROUPS_ALIGN = tl.constexpr(256)  # `groups` is padded to a multiple of this, and needs no mask.


@dataclass(frozen=True, slots=True, kw_only=True)
class Packed(Projection):
    kind: WeightKind
    w_scales: Tensor | None  # fp32 [out], for the finished sum.
    # [group, out], a scale and an offset in the halves of an int32. fp4 has no offsets, so there a
    # group is two of the checkpoint's, and the halves are their scales.
    groups: Tensor | None
    group: int
    dtype: torch.dtype  # Of those halves.
    slab: int

    @property
    def slabs(self) -> int:
        return _slabs(self.kind)

    @property
    def panel(self) -> int:
        return _panel(self.kind)

    @property
    def block_k(self) -> int:
        return self.slabs * self.slab

    @property
    def takes_fp8(self) -> bool:
        """Whether its codes can be multiplied as they are, by activations in fp8."""
        return self.kind == "fp8" and self.slab == SLAB < self.group and self.in_features % 16 == 0


def pack(weight: Quantised, bias: Tensor | None, dtype: torch.dtype) -> Packed:
    N, K = weight.shape
    group, count = weight.group if weight.scales.shape[1] > 1 else 2**30, _slabs(weight.kind)
    slab = min(group, SLAB)
    codes = F.pad(weight.codes.view(torch.uint8), (0, -K % (count * slab)))
    w_scales = groups = pairs = None
    if weight.kind == "fp4":
        w_scales, group = weight.scales.amax(1).clamp(min=1e-30), 2 * slab
        scales = weight.scales[:, torch.arange(0, K, slab, device=codes.device) // weight.group]
        scales = F.pad(scales / w_scales[:, None], (0, scales.shape[1] % 2)) * FP4_FACTOR[dtype]
        pairs = scales.unflatten(1, (-1, 2)).transpose(0, 1)
    elif weight.by_row:
        w_scales = weight.scales[:, 0].contiguous()
    else:
        zeros = torch.zeros_like(weight.scales) if weight.zeros is None else weight.zeros
        unit = INT4_UNIT[dtype] if weight.kind == "int4" else 1
        pairs = torch.stack([weight.scales.T / unit, -zeros.T * unit], 2)
    if pairs is not None:
        pairs = pairs.to(dtype).contiguous()
        padding = -(-codes.shape[1] // group) - len(pairs)
        groups = F.pad(
            pairs.view(torch.int32)[..., 0], (0, -N % _GROUPS_ALIGN.value, 0, padding)
        ).contiguous()
    slabs = codes.view(N, -1, count, slab).unbind(2)
    if count == 4:
        slabs = slabs[0] | slabs[1] << 4, slabs[2] | slabs[3] << 4
    words, panel = torch.stack(slabs, 3).flatten(2).view(torch.int16), _panel(weight.kind)
    panels = F.pad(words, (0, 0, 0, 0, 0, -N % panel)).unflatten(0, (-1, panel))
    return Packed(
        panels.transpose(1, 2).contiguous().view(len(panels) * panel, -1),
        bias,
        N,
        K,
        order=weight.order,
        kind=weight.kind,
        w_scales=w_scales,
        groups=groups,
        group=group,
        dtype=dtype,
        slab=slab,
    )


def _panel(kind: WeightKind) -> int:
    return 1 if kind == "fp8" else PANEL


def _slabs(kind: WeightKind) -> int:
    return 4 if kind in ("int4", "fp4") else 2


def unpack(launch: Launcher, projection: Packed, dtype: torch.dtype) -> Projection:
    """Dequantise to a dense weight. For a large M, that and cuBLAS beat the fused GEMM."""
    weight, N, K = projection.weight, projection.out_features, projection.in_features
    dense, block_k = weight.new_empty(N, K, dtype=dtype), projection.block_k
    launch(
        _unpack,
        (triton.cdiv(K, block_k), triton.cdiv(N, 32)),
        *(weight, weight.stride(0), projection.groups, projection.w_scales, dense, N, K),
        KIND=projection.kind,
        GROUP=projection.group,
        SLABS=projection.slabs,
        PANEL=projection.panel,
        BN=32,
        BK=block_k,
    )
    return Projection(dense, projection.bias, N, K)


@triton.jit
def word_offsets(
    n: tl.tensor, stride: tl.tensor, PANEL: tl.constexpr, SLAB_K: tl.constexpr
) -> tl.tensor:
    """Where output channels `n` begin. Each later K block is PANEL * SLAB_K words further on."""
    return n // PANEL * PANEL * stride + n % PANEL * SLAB_K


@triton.jit
def load_group(
    groups: tl.tensor, group: tl.tensor, n: tl.tensor, N: tl.tensor, DTYPE: tl.constexpr
) -> tl.tuple:
    """The offsets and scales of outputs `n`, as `dequantise` takes them."""
    pairs = tl.load(groups + group * (tl.cdiv(N, _GROUPS_ALIGN) * _GROUPS_ALIGN) + n)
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
    w_scales: "tl.tensor | None",
    out: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SLABS: tl.constexpr,
    PANEL: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SLAB_K: tl.constexpr = BK // SLABS
    n, k = tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, SLAB_K)
    rows = n.to(tl.int64)[:, None]
    words = word_offsets(rows, stride, PANEL, SLAB_K) + tl.program_id(0) * (PANEL * SLAB_K) + k
    codes = tl.load(weight + words, rows < N, 0)
    pdl_sync(PDL)
    for slab in tl.static_range(SLABS):
        start = tl.program_id(0) * BK + slab * SLAB_K
        if groups is None:
            values = dequantise(codes, None, None, KIND, slab, out.dtype.element_ty)
        else:
            offsets, scales = load_group(groups, start // GROUP, n, N, out.dtype.element_ty)
            values = dequantise(codes, offsets, scales, KIND, slab, out.dtype.element_ty)
        if w_scales is not None:
            values = values.to(tl.float32) * tl.load(w_scales + rows, rows < N, 0.0)
        tl.store(out + rows * K + start + k, values, (rows < N) & (start + k < K))
