"""Gemma 4's per-layer input."""

from typing import NamedTuple

from torch import Tensor

from despina.kernels.cpu.launch import Kernel
from despina.kernels.cpu.recording import perform, scratch
from despina.kernels.cpu.rowwise import ITEM_ROWS, norm_row
from despina.kernels.cpu.vectors import LANES, Floats, Pointer, claim, exp, load_first, store_first
from despina.kernels.interface import Batch, PerLayerTable
from despina.kernels.reference import table_rows


def per_layer_input(gates: Tensor, projected: Tensor, layer: PerLayerTable, batch: Batch) -> Tensor:
    rows, width = gates.shape
    entries, out = scratch("table's rows", rows, width), scratch("per-layer input", rows, width)
    perform(lambda: entries.copy_(table_rows(layer.table, batch)))
    _per_layer_input.launch(
        *(x.data_ptr() for x in (gates, projected, entries, layer.norm.weight, out)),
        *(projected.stride(0), rows, width, layer.norm.eps, *layer.activation[:2]),
        parallel=rows > ITEM_ROWS,
    )
    return out


class InputJob(NamedTuple):
    gates: Floats
    projected: Floats
    entries: Floats
    norm: Floats
    out: Floats
    projected_stride: int
    rows: int
    width: int
    eps: float
    slope: float
    cubic: float


@Kernel
def _per_layer_input(shared: Pointer[InputJob]) -> None:
    job = shared[0]
    while True:
        first = claim(shared) * ITEM_ROWS
        if first >= job.rows:
            return
        for row in range(first, min(first + ITEM_ROWS, job.rows)):
            start, end = row * job.width, (row + 1) * job.width
            projected = job.projected + row * job.projected_stride
            norm_row(projected, job.norm, job.out + start, job.width, job.eps)
            for at in range(start, end, LANES):
                gate = load_first(job.gates + at, end - at)
                gate = gate / (1.0 + exp(0.0 - gate * (gate * job.cubic * gate + job.slope)))
                own = load_first(job.out + at, end - at) + load_first(job.entries + at, end - at)
                store_first(job.out + at, end - at, gate * own)
