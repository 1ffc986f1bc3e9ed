"""Packing a weight into panels, once, so that a GEMM reads it sequentially."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.cpu.tiles import FORMATS, PANEL, SHRINKS
from despina.kernels.cpu.vectors import LANES
from despina.kernels.interface import Projection
from despina.kernels.quantised import Matrix, Quantised, padded_stack

_PLAIN = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_MAX_GROUP = 128


@dataclass(frozen=True, slots=True, kw_only=True)
class Panels(Projection):
    format: str
    w_scales: Tensor | None = None  # If each output has one scale and no zero point.
    group: int = 1


def pack(weight: Matrix, bias: Tensor | None) -> Panels:
    rows, K = weight.shape
    bias = None if bias is None else _padded(bias.float())
    if isinstance(weight, Quantised):
        return _pack_codes(weight, bias)
    name = _PLAIN.get(weight.dtype, "fp32")
    plain = weight if weight.dtype in _PLAIN else weight.float()
    return Panels(_in_panels(plain, FORMATS[name].interleaved), bias, rows, K, format=name)


def pack_stack(weight: Matrix, bias: Tensor | None, count: int) -> Panels:
    """Each expert begins a panel."""
    panels = pack(*padded_stack(weight, bias, count, PANEL))
    return replace(panels, out_features=weight.shape[0] // count)


def weight_rows(projection: Projection, numbers: Tensor) -> Tensor:
    """Rows of a weight that was not quantised, in fp32."""
    rows = projection.weight[numbers // PANEL, numbers // LANES % 2, numbers % LANES]
    return rows.float().contiguous()


def _pack_codes(weight: Quantised, bias: Tensor | None) -> Panels:
    (rows, K), codes = weight.shape, weight.codes.view(torch.uint8)
    scales = weight.scales / SHRINKS.get(weight.kind, 1)
    if weight.by_row:
        packed, w_scales = _in_panels(codes, interleaved=False), _padded(scales[:, 0])
        return Panels(
            packed, bias, rows, K, order=weight.order, format=weight.kind, w_scales=w_scales
        )
    group = _MAX_GROUP if scales.shape[1] == 1 else min(weight.group, _MAX_GROUP)
    offsets = scales * (0 if weight.zeros is None else -weight.zeros)
    which = torch.arange(0, K, group) // weight.group
    table = _padded(torch.stack([scales[:, which], offsets[:, which]], 2))
    headers = table.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1).flatten(2).contiguous()
    low, high = _padded(F.pad(codes, (0, -K % group))).unflatten(0, (-1, 2, LANES)).unbind(1)
    steps = low | high << 4 if weight.kind in ("int4", "fp4") else torch.cat([low, high], 1)
    bodies = steps.transpose(1, 2).reshape(*headers.shape[:2], -1)
    packed, name = torch.cat([headers.view(torch.uint8), bodies], 2), f"{weight.kind} in groups"
    return Panels(packed, bias, rows, K, order=weight.order, format=name, group=group)


def _in_panels(weight: Tensor, interleaved: bool) -> Tensor:
    """A [panel, 2, LANES, in] view of memory in the order [panel, in, ...]."""
    (rows, K), whole = weight.shape, len(weight) // PANEL
    packed = torch.empty_strided(
        (-(-rows // PANEL), 2, LANES, K),
        (K * PANEL, *((1, 2) if interleaved else (LANES, 1)), PANEL),
        dtype=weight.dtype,
    )
    packed[:whole] = weight[: whole * PANEL].unflatten(0, (whole, 2, LANES))
    if rows % PANEL:
        packed[whole] = _padded(weight[whole * PANEL :]).unflatten(0, (2, LANES))
    return packed


def _padded(rows: Tensor) -> Tensor:
    """To whole panels."""
    return torch.cat([rows, rows.new_zeros(-len(rows) % PANEL, *rows.shape[1:])])
