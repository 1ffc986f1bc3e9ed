"""The product for many rows, on Hopper. A task is a tile, or a part of a tile's depth.

Each team has half of the tile's columns. Only the left operand can come from registers, where
weights are widened. So the weights go on the left, and the sums are transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from despina.kernels.cuda import pipeline
from despina.kernels.cuda.epilogues import Epilogue, Place, by_column, load_squares, scaled
from despina.kernels.cuda.launch import Launcher
from despina.kernels.cuda.linear.dequantise import widen
from despina.kernels.cuda.linear.packed import SLAB, Packed, split_group
from despina.kernels.cuda.linear.tiles import tile_corner
from despina.kernels.cuda.linear.tiles_hopper import TallTile
from despina.kernels.cuda.pipeline import Ring, described, rows_layout, sums_layout
from despina.kernels.cuda.residual import Scale
from despina.kernels.interface import Projection

_PIECE_VALUES = tl.constexpr(2048)  # That a team's epilogue takes at once.
_BYTES_BESIDES_STAGES = 2 * 4 * _PIECE_VALUES.value + 1024  # For the pieces and the barriers.
_MOST_STAGES = 24
_ROWS_TOGETHER = tl.constexpr(2048)


class Form(NamedTuple):
    KIND: tl.constexpr  # Of the codes to widen, if any.
    GROUP: tl.constexpr
    GROUPS: tl.constexpr  # In a step. 0 if there is no table of them.
    SLABS: tl.constexpr
    PANEL: tl.constexpr
    WIDE: tl.constexpr  # A slab's depth.
    BM: tl.constexpr
    HALF: tl.constexpr  # A team's columns.
    STAGES: tl.constexpr
    STEPS_HELD: tl.constexpr


class Sizes(NamedTuple):
    rows: tl.tensor
    columns: tl.tensor
    steps: tl.tensor
    splits: tl.tensor


class Operands(NamedTuple):
    """A step's weights and groups arrive with its first slab of x, and last as long as that."""

    x: Ring  # A turn is a slab.
    weights: gl.shared_memory_descriptor  # By step and team.
    groups: gl.shared_memory_descriptor  # By step, team and group.


def multiply(
    launch: Launcher,
    x: Tensor,
    scale: Scale | None,
    projection: Projection,
    epilogue: Epilogue,
    tile: TallTile,
) -> None:
    """With splits, the epilogue gets their products one below the other."""
    (rows, depth), columns, weight = x.shape, projection.out_features, projection.weight
    gains, groups, kind, group, slabs, panel, wide = None, None, None, 1, 1, 1, SLAB
    if isinstance(projection, Packed):
        gains, groups, kind = projection.gains, projection.groups, projection.kind
        group, slabs, panel = projection.group, projection.slabs, projection.panel
        wide = projection.step // slabs
    half, groups_each = tile.columns // 2, 0 if groups is None else max(slabs * wide // group, 1)
    slab_bytes, step_bytes = 2 * tile.rows * wide, tile.columns * (2 * wide + 4 * groups_each)
    stages, room = _MOST_STAGES, launch.card.shared_bytes - _BYTES_BESIDES_STAGES
    while stages * slab_bytes + (steps_held := triton.cdiv(stages, slabs)) * step_bytes > room:
        stages -= 1
    form = kind, group, groups_each, slabs, panel, wide, tile.rows, half, stages, steps_held
    launch(
        _multiply_tall,
        (min(tile.tasks(rows, columns), launch.card.processors),),
        described(x, tile.rows, wide),
        described(weight.view(-1, wide) if panel > 1 else weight, half, wide),
        None if groups is None else described(groups.view(-1), half),
        *(0 if groups is None else groups.stride(0), gains, projection.bias, scale),
        *(rows, columns, triton.cdiv(depth, slabs * wide), tile.splits),
        *(*epilogue, Form(*map(tl.constexpr, form))),
        num_warps=4,
    )


@gluon.jit(do_not_specialize=["group_stride", "rows", "steps", "splits"])
def _multiply_tall(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    groups: "tma.tensor_descriptor | None",
    group_stride: tl.tensor,
    gains: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "Scale | None",
    rows: tl.tensor,
    columns: tl.tensor,
    steps: tl.tensor,
    splits: tl.tensor,
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    arguments: tl.tuple,
    form: Form,
    CHAINED: tl.constexpr,
) -> None:
    HALVES: tl.constexpr = 2 * form.STEPS_HELD
    slabs = gl.allocate_shared_memory(x.dtype, [form.STAGES, form.BM, form.WIDE], x.layout)
    weights = gl.allocate_shared_memory(weight.dtype, [HALVES, form.HALF, form.WIDE], weight.layout)
    if groups is None:
        tables = weights  # Never read.
    else:
        TABLES: tl.constexpr = HALVES * form.GROUPS
        tables = gl.allocate_shared_memory(gl.int32, [TABLES, form.HALF], groups.layout)
    held = Operands(pipeline.new_ring(slabs), weights, tables)
    sizes = Sizes(rows, columns, steps, splits)
    tl.extra.cuda.gdc_wait()  # The next kernel starts only at the end: it would find no room.
    gl.warp_specialize(
        [
            (_work, (0, held, sizes, gains, bias, scale, FETCH, FINISH, arguments, form)),
            (_work, (1, held, sizes, gains, bias, scale, FETCH, FINISH, arguments, form)),
            (_load, (x, weight, groups, group_stride, held, sizes, form)),
        ],
        pipeline.WARPS,
        pipeline.REGISTERS,
    )


@gluon.jit
def _count_tasks(sizes: Sizes, form: Form) -> tl.tensor:
    return gl.cdiv(sizes.rows, form.BM) * gl.cdiv(sizes.columns, 2 * form.HALF) * sizes.splits


@gluon.jit
def _locate(task: tl.tensor, sizes: Sizes, form: Form) -> tl.tuple:
    """A task's first row and column, which split it is, and its steps."""
    BAND: tl.constexpr = _ROWS_TOGETHER // form.BM
    tile, split = task // sizes.splits, task % sizes.splits
    first_row, first = tile_corner(tile, sizes.rows, sizes.columns, form.BM, 2 * form.HALF, BAND)
    begin, end = sizes.steps * split // sizes.splits, sizes.steps * (split + 1) // sizes.splits
    return first_row, first, split, begin, end


@gluon.jit
def _weights_index(turn: tl.tensor, TEAM: tl.constexpr, form: Form) -> tl.tensor:
    return (turn.to(gl.uint32) // form.SLABS % form.STEPS_HELD * 2 + TEAM).to(gl.int32)


@gluon.jit
def _load(
    x: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    groups: "tma.tensor_descriptor | None",
    group_stride: tl.tensor,
    held: Operands,
    sizes: Sizes,
    form: Form,
) -> None:
    SLAB_BYTES: tl.constexpr = x.block_type.nbytes
    STEP_BYTES: tl.constexpr = 2 * (weight.block_type.nbytes + 4 * form.HALF * form.GROUPS)
    turn = 0
    for task in range(gl.program_id(0), _count_tasks(sizes, form), gl.num_programs(0)):
        first_row, first, _, begin, end = _locate(task, sizes, form)
        for step in range(begin, end):
            for slab in gl.static_range(form.SLABS):
                stage, full = pipeline.claim(held.x, turn, SLAB_BYTES + STEP_BYTES * (slab == 0))
                for team in gl.static_range(2 * (slab == 0)):
                    index, n = _weights_index(turn, team, form), first + team * form.HALF
                    if form.PANEL > 1:
                        at = (n // form.PANEL * sizes.steps + step) * form.PANEL + n % form.PANEL, 0
                    else:
                        at = n, step * form.WIDE
                    pipeline.load_block(weight, at, full, held.weights.index(index))
                    for each in gl.static_range(form.GROUPS):
                        group = step * (form.SLABS * form.WIDE) // form.GROUP + each
                        table = held.groups.index(index * form.GROUPS + each)
                        pipeline.load_block(groups, [group * group_stride + n], full, table)
                pipeline.load_block(
                    x, (first_row, (step * form.SLABS + slab) * form.WIDE), full, stage
                )
                turn += 1


@gluon.jit
def _work(
    TEAM: tl.constexpr,
    held: Operands,
    sizes: Sizes,
    gains: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "Scale | None",
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    arguments: tl.tuple,
    form: Form,
) -> None:
    turn = 0
    for task in range(gl.program_id(0), _count_tasks(sizes, form), gl.num_programs(0)):
        first_row, first, split, begin, end = _locate(task, sizes, form)
        total = gl.zeros((form.HALF, form.BM), gl.float32, sums_layout(form.BM))
        for _ in range(begin, end):
            total = _add_step(total, held, turn, _weights_index(turn, TEAM, form), form)
            turn += form.SLABS
        above = split * sizes.rows
        corner = above + first_row, first + TEAM * form.HALF, above + sizes.rows, sizes.columns
        _conclude(total.permute(1, 0), corner, gains, bias, scale, FETCH, FINISH, arguments)


@gluon.jit
def _add_step(
    total: tl.tensor, held: Operands, turn: tl.tensor, index: tl.tensor, form: Form
) -> tl.tensor:
    LEFT: tl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    x, stored, groups = pipeline.take(held.x, turn), held.weights.index(index), ()
    if form.KIND is not None:
        stored = stored.load(LEFT)
    for each in gl.static_range(form.GROUPS):
        table = held.groups.index(index * form.GROUPS + each)
        groups += (table.load(gl.SliceLayout(1, LEFT)),)  # type: ignore[assignment]
    for slab in gl.static_range(form.SLABS):
        if form.KIND is None:
            left = stored
        elif form.GROUPS == 0:
            left = widen(stored, None, None, form.KIND, slab, x.dtype)
        else:
            shifts, scales = split_group(groups[slab * form.WIDE // form.GROUP], x.dtype)
            left = widen(stored, shifts, scales, form.KIND, slab, x.dtype)
        if slab > 0:
            x = pipeline.take(held.x, turn + slab)
        # Left under way, a product that reads registers would be serialised by the assembler.
        sums = hopper.warpgroup_mma(left, x.permute((1, 0)), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, (sums,))
        pipeline.release(held.x, turn + slab)
    return total


@gluon.jit
def _conclude(
    product: tl.tensor,
    corner: tl.tuple,
    gains: "tl.tensor | None",
    bias: "tl.tensor | None",
    scale: "Scale | None",
    FETCH: tl.constexpr,
    FINISH: tl.constexpr,
    arguments: tl.tuple,
) -> None:
    """The epilogue, a few rows at a time, for the registers' sake. It fetches one piece ahead."""
    WIDTH: tl.constexpr = product.shape[1]
    HEIGHT: tl.constexpr = min(_PIECE_VALUES // WIDTH, product.shape[0])
    first_row, first, rows, columns = corner
    m = first_row + gl.arange(0, HEIGHT, gl.SliceLayout(1, rows_layout(WIDTH)))
    n = first + gl.arange(0, WIDTH, gl.SliceLayout(0, rows_layout(WIDTH)))
    pieces, ahead = _cut(product, HEIGHT), Place(m, n, first, rows, columns, n < columns)
    factors, biases = by_column(gains, ahead, 1.0), by_column(bias, ahead, 0.0)
    squares, fetched = load_squares(scale, ahead), FETCH(ahead, arguments)
    for index in gl.static_range(len(pieces)):
        x = gl.convert_layout(pieces[index], rows_layout(WIDTH))
        x, at, ours = scaled(x, squares, scale) * factors + biases, ahead, fetched
        if index + 1 < len(pieces):
            ahead = Place(at.m + HEIGHT, n, first, rows, columns, at.has_column)
            squares, fetched = load_squares(scale, ahead), FETCH(ahead, arguments)
        FINISH(x, at, arguments, ours)


@gluon.jit
def _cut(x: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """Into pieces of that many rows. No value leaves its thread."""
    if x.shape[0] == HEIGHT:
        pieces = (x,)
    else:
        top, bottom = x.reshape(2, x.shape[0] // 2, x.shape[1]).permute(1, 2, 0).split()
        pieces = _cut(top, HEIGHT) + _cut(bottom, HEIGHT)
    return pieces
