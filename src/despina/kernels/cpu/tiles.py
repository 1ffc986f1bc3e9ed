"""The GEMM microkernel, which projections and attention share, and its weight formats.

A panel is a [K, PANEL] strip of the right-hand matrix. A tile is a few rows of accumulators, held
in registers while the panel is read. Each accumulator is one chain of FMAs in the order of K, so
its bits are the same in a tile of any height, and when K is cut into several calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from despina.kernels.cpu.vectors import (
    BYTES,
    F32_LANES,
    FLOATS,
    I8,
    I32,
    I32_LANES,
    I64,
    LANES,
    emit_call,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    primitive,
)

PANEL = 2 * LANES
TILE_ROWS = 12 if LANES == 16 else 6  # Two accumulators for each: 3/4 of the registers.
_HEIGHTS = (1, TILE_ROWS // 3, 2 * TILE_ROWS // 3, TILE_ROWS)
_CACHE_LINE = 64
# One row of one panel is two chains of FMAs, too few to keep the core or the memory busy.
GEMV_PANELS = 2


@dataclass(frozen=True, slots=True)
class Format:
    """How the PANEL weights at one k are stored, and become two fp32 vectors."""

    bits: int
    to_fp32: Callable[[ir.IRBuilder, ir.Value], list[ir.Value]]
    interleaved: bool = False  # Columns j and j + LANES are neighbours.
    # The codes of a group follow its fp32 [(scale, offset), PANEL], and a call takes one group.
    grouped: bool = False

    @property
    def step_bytes(self) -> int:
        return PANEL * self.bits // 8

    @property
    def header_bytes(self) -> int:
        return 8 * PANEL * self.grouped


def _from_bf16(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    pairs = emit_load(b, address, I32_LANES)
    halves = b.shl(pairs, I32_LANES(16)), b.and_(pairs, I32_LANES(-65536))
    return [b.bitcast(half, F32_LANES) for half in halves]


def _from_fp16(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    kind = ir.VectorType(ir.HalfType(), LANES)
    return [b.fpext(emit_load(b, _at(b, address, at), kind), F32_LANES) for at in (0, 2 * LANES)]


def _from_fp32(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    return [emit_load(b, _at(b, address, at)) for at in (0, 4 * LANES)]


def _load_bytes(b: ir.IRBuilder, address: ir.Value, offset: int) -> ir.Value:
    return emit_load(b, _at(b, address, offset), ir.VectorType(I8, LANES))


def _from_int8(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    return [
        b.sitofp(b.sext(_load_bytes(b, address, at), I32_LANES), F32_LANES) for at in (0, LANES)
    ]


def _from_int4(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    pairs = b.zext(_load_bytes(b, address, 0), I32_LANES)
    halves = b.and_(pairs, I32_LANES(15)), b.lshr(pairs, I32_LANES(4))
    return [b.sitofp(half, F32_LANES) for half in halves]


def _from_fp8(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """Its bits, moved to their places in an fp16, give its value times its `SHRINKS`."""
    shorts, halves = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.HalfType(), LANES)
    moved = (b.shl(b.sext(_load_bytes(b, address, at), shorts), shorts(7)) for at in (0, LANES))
    return [b.fpext(b.bitcast(b.and_(x, shorts(-0x4080)), halves), F32_LANES) for x in moved]


def _from_fp4(b: ir.IRBuilder, address: ir.Value) -> list[ir.Value]:
    """The same, for two codes in a byte."""
    shorts, halves = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.HalfType(), LANES)
    pairs = b.zext(_load_bytes(b, address, 0), shorts)
    moved = (b.ashr(b.shl(pairs, shorts(shift)), shorts(3)) for shift in (12, 8))
    return [b.fpext(b.bitcast(b.and_(x, shorts(-0x7200)), halves), F32_LANES) for x in moved]


SHRINKS = {"fp8": 2**-8, "fp4": 2**-14}
FORMATS = {
    "bf16": Format(16, _from_bf16, interleaved=True),
    "fp16": Format(16, _from_fp16),
    "fp32": Format(32, _from_fp32),
    "int8": Format(8, _from_int8),
    "fp8": Format(8, _from_fp8),
    "int4 in groups": Format(4, _from_int4, interleaved=True, grouped=True),
    "fp4 in groups": Format(4, _from_fp4, interleaved=True, grouped=True),
    "int8 in groups": Format(8, _from_int8, grouped=True),
    "fp8 in groups": Format(8, _from_fp8, grouped=True),
}


def microkernel(weights: Format) -> Callable[..., None]:
    """Takes (sums, sums_stride, x, x_stride, panel, panel_stride, rows, K, resume, upcoming).

    sums[rows, PANEL] = x[rows, K] @ panel, plus the old sums if `resume`.

    `panel` and `upcoming` point to bytes, and strides count a pointer's items. `sums` needs room
    for `rows` rounded up to a multiple of TILE_ROWS / 3. Meanwhile as many bytes as the panel has
    are prefetched, at an even pace, from `upcoming`, which may be any address.
    """
    number = types.int64
    matrices = FLOATS, number, FLOATS, number, BYTES, number
    signature = types.void(*matrices, number, number, types.boolean, BYTES)
    return primitive(signature)(partial(_emit_call_to, _emit_tiles, weights))


def gemv_microkernel(weights: Format) -> Callable[..., None]:
    """Takes (sums, x, panel, apart, count, K, resume, ahead), for one row of x.

    sums[i, PANEL] = x @ the panel that is i * `apart` bytes on, plus the old sums if `resume`, for
    i below `count`. `sums` needs room for GEMV_PANELS. Prefetches run `ahead` bytes ahead.
    """
    number = types.int64
    signature = types.void(FLOATS, FLOATS, BYTES, number, number, number, types.boolean, number)
    return primitive(signature)(partial(_emit_call_to, _emit_row, weights))


def _emit_call_to(
    emit: Callable[..., None], weights: Format, b: ir.IRBuilder, *values: ir.Value
) -> None:
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    function = cgutils.get_or_insert_function(b.module, kind, emit.__name__)
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")  # The tiles need all the registers to themselves.
        body = ir.IRBuilder(function.append_basic_block())
        emit(body, weights, *function.args)
        body.ret_void()
    b.call(function, values)


class _Strip(NamedTuple):
    """A panel's part in a tile."""

    panel: ir.Value
    sums: list[ir.Value]  # For each row.
    prefetched: ir.Value


def _emit_tiles(b: ir.IRBuilder, weights: Format, *arguments: ir.Value) -> None:
    sums, sums_stride, x, x_stride, panel, panel_stride, rows, K, resume, upcoming = arguments
    num_tiles = b.udiv(b.add(rows, I64(TILE_ROWS - 1)), I64(TILE_ROWS))
    prefetch_step = b.udiv(b.add(num_tiles, I64(weights.step_bytes - 1)), num_tiles)
    with cgutils.for_range(b, num_tiles) as tile:
        first_row = b.mul(tile.index, I64(TILE_ROWS))
        rows_left = emit_call(b, "llvm.smin.i64", I64, b.sub(rows, first_row), I64(TILE_ROWS))
        prefetched = _at(b, upcoming, b.mul(tile.index, K), prefetch_step)
        for lower, height in zip((0, *_HEIGHTS), _HEIGHTS, strict=False):
            above = b.icmp_signed(">", rows_left, I64(lower))
            with b.if_then(b.and_(above, b.icmp_signed("<=", rows_left, I64(height)))):
                numbers = [b.add(first_row, I64(row)) for row in range(height)]
                sources = [_at(b, x, _below(b, row, rows), x_stride) for row in numbers]
                strip = _Strip(
                    panel, [_at(b, sums, row, sums_stride) for row in numbers], prefetched
                )
                _emit_tile(b, weights, sources, [strip], K, resume, panel_stride, prefetch_step)


def _emit_row(b: ir.IRBuilder, weights: Format, *arguments: ir.Value) -> None:
    sums, x, first, apart, count, K, resume, ahead = arguments
    strips, step_bytes = [], I64(weights.step_bytes)
    for index in range(GEMV_PANELS):
        panel = _at(b, first, _below(b, I64(index), count), apart)
        strips.append(_Strip(panel, [_at(b, sums, index * PANEL)], _at(b, panel, ahead)))
    _emit_tile(b, weights, [x], strips, K, resume, step_bytes, step_bytes)


def _emit_tile(
    b: ir.IRBuilder,
    weights: Format,
    sources: list[ir.Value],
    strips: list[_Strip],
    K: ir.Value,
    resume: ir.Value,
    panel_stride: ir.Value,
    prefetch_step: ir.Value,
) -> None:
    homes = [_at(b, row, at) for strip in strips for row in strip.sums for at in (0, LANES)]
    registers = [cgutils.alloca_once_value(b, F32_LANES(None)) for _ in homes]
    with b.if_then(resume):
        for home, register in zip(homes, registers, strict=True):
            b.store(emit_load(b, home), register)
    with cgutils.for_range(b, K) as step:
        in_order = iter(registers)
        for panel, _, prefetched in strips:
            for line in range(0, weights.step_bytes, _CACHE_LINE):
                address = _at(b, _at(b, prefetched, step.index, prefetch_step), line)
                emit_call(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))
            codes = _at(b, panel, weights.header_bytes)
            columns = weights.to_fp32(b, _at(b, codes, step.index, panel_stride))
            if weights.grouped:
                table = [emit_load(b, _at(b, panel, 4 * LANES * at)) for at in range(4)]
                columns = [emit_fma(b, x, *table[half::2]) for half, x in enumerate(columns)]
            for source in sources:
                factor = emit_splat(b, b.load(_at(b, source, step.index)))
                for column in columns:
                    register = next(in_order)
                    b.store(emit_fma(b, factor, column, b.load(register)), register)
    for home, register in zip(homes, registers, strict=True):
        emit_store(b, home, b.load(register))


def _below(b: ir.IRBuilder, index: ir.Value, count: ir.Value) -> ir.Value:
    """A tile that is larger than the rows or the panels left repeats the last one."""
    return emit_call(b, "llvm.smin.i64", I64, index, b.sub(count, I64(1)))


def _at(
    b: ir.IRBuilder, pointer: ir.Value, index: ir.Value | int, stride: ir.Value | None = None
) -> ir.Value:
    offset = I64(index) if isinstance(index, int) else index
    return b.gep(pointer, [offset if stride is None else b.mul(offset, stride)])
