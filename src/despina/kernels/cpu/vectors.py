"""What kernels are written in: raw pointers, and vectors of fp32 lanes as a Numba type.

The operations are target-independent LLVM IR, and each rounds as IEEE 754 says, lane by lane. So
a value's bits do not depend on the lane, the loop or the thread that computed it. Where a vector
is expected, a number stands for that number in every lane.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Protocol, Self, TypeAlias, TypeVar

from llvmlite import binding, ir
from numba.core import cgutils, config, types
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

from despina.kernels.cpu.launch import helper


def _cpu_features() -> set[str]:
    chosen = getattr(config, "CPU_FEATURES", None)
    listed = binding.get_host_cpu_features().flatten() if chosen is None else chosen
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


CPU_FEATURES = _cpu_features()
LANES = 16 if "avx512f" in CPU_FEATURES else 8  # On Arm, a vector is a pair of registers.

Item = TypeVar("Item")


class Pointer(Protocol[Item]):
    def __getitem__(self, index: int) -> Item: ...
    def __setitem__(self, index: int, item: Item) -> None: ...
    def __add__(self, items: int) -> Self: ...


FLOATS = types.CPointer(types.float32)
BYTES = types.CPointer(types.uint8)
Floats: TypeAlias = Annotated[Pointer[float], FLOATS]
Ints: TypeAlias = Annotated[Pointer[int], types.CPointer(types.int32)]
Bytes: TypeAlias = Annotated[Pointer[int], BYTES]
Vector: TypeAlias = Any  # Has + - * /, and comparisons that give masks, which have &.

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
F32_LANES, I32_LANES, I1_LANES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), I32, I1))


class _LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        super().__init__(f"{element}x{LANES}")

    def can_convert_from(self, context: Any, other: types.Type) -> Conversion | None:
        return Conversion.safe if self == VECTOR and isinstance(other, types.Number) else None


VECTOR, MASK = _LanesType("float32"), _LanesType("bool")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        super().__init__(manager, kind, F32_LANES if kind == VECTOR else I1_LANES)


# Pieces of IR.


def emit_call(b: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def emit_splat(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    first = b.insert_element(ir.VectorType(value.type, LANES)(None), value, I32(0))
    return b.shuffle_vector(first, first, I32_LANES(None))


def emit_load(b: ir.IRBuilder, address: ir.Value, kind: ir.Type = F32_LANES) -> ir.Value:
    return b.load(b.bitcast(address, kind.as_pointer()), align=1)


def emit_store(b: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    b.store(value, b.bitcast(address, value.type.as_pointer()), align=1)


def emit_fma(b: ir.IRBuilder, x: ir.Value, y: ir.Value, addend: ir.Value) -> ir.Value:
    return emit_call(b, f"llvm.fma.v{LANES}f32", F32_LANES, x, y, addend)


def _emit_pick(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lane: Callable[[int], int]) -> ir.Value:
    return b.shuffle_vector(x, y, I32_LANES([lane(index) for index in range(LANES)]))


def _emit_maximum(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_reduce(b: ir.IRBuilder, x: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
    for step in reversed(range(LANES.bit_length() - 1)):
        x = combine(b, x, _emit_pick(b, x, x, partial(operator.xor, 1 << step)))
    return b.extract_element(x, I32(0))


def _emit_first_lanes(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return b.icmp_signed("<", I32_LANES(list(range(LANES))), emit_splat(b, b.trunc(count, I32)))


# Operators.


@lower_cast(types.Number, _LanesType)
def _splat(context: Any, b: ir.IRBuilder, source: types.Type, _: Any, value: ir.Value) -> ir.Value:
    return emit_splat(b, context.cast(b, value, source, types.float32))


def _define_operator(
    symbol: Callable[..., Any], emit: Callable[..., ir.Value], result: types.Type, of: types.Type
) -> None:
    type_callable(symbol)(lambda _: lambda x, y: result(of, of) if of in (x, y) else None)
    lower_builtin(symbol, of, of)(lambda _, b, signature, values: emit(b, *values))


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    return lambda b, x, y: b.fcmp_ordered(symbol, x, y)


_define_operator(operator.add, ir.IRBuilder.fadd, VECTOR, VECTOR)
_define_operator(operator.sub, ir.IRBuilder.fsub, VECTOR, VECTOR)
_define_operator(operator.mul, ir.IRBuilder.fmul, VECTOR, VECTOR)
_define_operator(operator.truediv, ir.IRBuilder.fdiv, VECTOR, VECTOR)
_define_operator(operator.le, _comparison("<="), MASK, VECTOR)
_define_operator(operator.ge, _comparison(">="), MASK, VECTOR)
_define_operator(operator.and_, ir.IRBuilder.and_, MASK, MASK)

type_callable(operator.add)(
    lambda _: lambda x, y: x(x, types.int64) if isinstance(x, types.CPointer) else None
)
lower_builtin(operator.add, types.CPointer, types.int64)(
    lambda _, b, signature, values: b.gep(values[0], [values[1]])
)


# Functions. Each is written as the IR that it stands for; kernels leave out the builder.


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, b: ir.IRBuilder, _: Any, values: list[ir.Value]) -> ir.Value:
            return emit(b, *values) or context.get_dummy_value()

        # Numba binds a call's arguments by the Python signature of what types it.
        def typer(*arguments: types.Type) -> Any:
            return signature

        names = [f"argument_{index}" for index in range(len(signature.args))]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
        typer.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        type_callable(emit)(lambda _: typer)
        lower_builtin(emit, *signature.args)(lower)
        return emit

    return define


@primitive(VECTOR(VECTOR))
def splat(b: ir.IRBuilder, number: ir.Value) -> ir.Value:
    return number


@primitive(VECTOR())
def lane_numbers(b: ir.IRBuilder) -> ir.Value:
    return F32_LANES([float(lane) for lane in range(LANES)])


load = primitive(VECTOR(FLOATS))(emit_load)
store = primitive(types.void(FLOATS, VECTOR))(emit_store)
fma = primitive(VECTOR(VECTOR, VECTOR, VECTOR))(emit_fma)
maximum = primitive(VECTOR(VECTOR, VECTOR))(_emit_maximum)  # The second if either is NaN.


@primitive(VECTOR(FLOATS, types.int64))
def load_first(b: ir.IRBuilder, address: ir.Value, count: ir.Value) -> ir.Value:
    """Read no more than `count` floats; other lanes are zero."""
    result = cgutils.alloca_once(b, F32_LANES)
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(emit_load(b, address), result)
        with part:
            arguments = address, I32(4), _emit_first_lanes(b, count), F32_LANES(None)
            b.store(emit_call(b, f"llvm.masked.load.v{LANES}f32.p0", F32_LANES, *arguments), result)
    return b.load(result)


@primitive(types.void(FLOATS, types.int64, VECTOR))
def store_first(b: ir.IRBuilder, address: ir.Value, count: ir.Value, x: ir.Value) -> None:
    """Write no more than `count` floats."""
    with b.if_else(b.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            emit_store(b, address, x)
        with part:
            arguments = x, address, I32(4), _emit_first_lanes(b, count)
            emit_call(b, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


@primitive(VECTOR(MASK, VECTOR, VECTOR))
def where(b: ir.IRBuilder, mask: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(mask, x, y)


@primitive(types.boolean(MASK))
def any_lane(b: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return emit_call(b, f"llvm.vector.reduce.or.v{LANES}i1", I1, mask)


@primitive(types.float32(VECTOR))
def lane_sum(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduce(b, x, ir.IRBuilder.fadd)


@primitive(types.float32(VECTOR))
def lane_max(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_reduce(b, x, _emit_maximum)


@primitive(VECTOR(VECTOR, VECTOR))
def even_lanes(b: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    return _emit_pick(b, low, high, lambda lane: 2 * lane)


@primitive(VECTOR(VECTOR, VECTOR))
def odd_lanes(b: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    return _emit_pick(b, low, high, lambda lane: 2 * lane + 1)


@primitive(VECTOR(VECTOR, VECTOR))
def complex_product(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Multiply neighbouring lanes as (real, imaginary) pairs."""
    real = _emit_pick(b, y, y, lambda lane: lane & ~1)
    imaginary = _emit_pick(b, y, y, lambda lane: lane | 1)
    x_times_i = _emit_pick(b, b.fneg(x), x, lambda lane: LANES + lane - 1 if lane & 1 else lane + 1)
    return emit_fma(b, x, real, b.fmul(x_times_i, imaginary))


@primitive(VECTOR(VECTOR))
def _low_bits_as_exponent(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return b.bitcast(b.shl(b.bitcast(x, I32_LANES), I32_LANES(23)), F32_LANES)


@helper
def exp(x: Vector) -> Vector:
    """Good to about an ulp. Zero below -60, which spares later products the slow denormals."""
    bounded = maximum(-60.0, where(x >= 88.0, 88.0, x))
    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n, and leaves it in the low bits, with its bias.
    shifted = fma(bounded, 1.4426950408889634, 12582912.0 + 127)
    n = shifted - (12582912.0 + 127)
    r = fma(n, 2.1219444005469057e-4, fma(n, -0.693359375, bounded))
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 1 / 2), r, 1.0), r, 1.0)
    return where(x <= -60.0, 0.0, series * _low_bits_as_exponent(shifted))


@primitive(FLOATS(types.int64))
def stack_floats(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """Scratch memory that lasts as long as the calling function. Do not call it in a loop."""
    memory = b.alloca(ir.FloatType(), count)
    memory.align = 64
    return memory


@primitive(BYTES(FLOATS))
def as_bytes(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.bitcast(address, I8.as_pointer())


@intrinsic
def is_null(_: Any, pointer: types.Type) -> Any:
    return types.boolean(pointer), lambda _, b, signature, values: cgutils.is_null(b, values[0])


@intrinsic
def claim(_: Any, shared: types.Type) -> Any:
    """Atomically take the number of the job's next work item: 0, 1, 2, ...

    Assign it in a statement of its own: Numba miscompiles `:=` in a loop's condition.
    """

    def lower(context: Any, b: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        counter = b.bitcast(b.gep(values[0], [I64(1)]), I64.as_pointer())  # Just after the job.
        return b.atomic_rmw("add", counter, I64(1), "monotonic")

    return types.int64(shared), lower
