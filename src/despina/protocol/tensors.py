"""Tensors are NumPy arrays. This maps them to and from KServe's datatypes, bytes and values."""

import itertools
import math
import reprlib
import struct
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina.errors import InvalidRequest, Unsupported

Array = NDArray[Any]

MAX_RANK = 32
MAX_STRINGS = 2**20  # In one tensor: each becomes a Python object.

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype([("bfloat16", "<u2")]),  # NumPy has no such number, so it stays opaque.
    "BYTES": np.dtype(object),  # Of `bytes`.
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<I")
# By NumPy's kind: the Python types that a value may have, and how to tell a user.
_VALUE_TYPES: dict[str, tuple[set[type], str]] = {
    "b": ({bool}, "true or false"),
    "u": ({int}, "whole numbers"),
    "i": ({int}, "whole numbers"),
    "f": ({int, float}, "numbers"),
    "O": ({str, bytes}, "strings"),
}


def from_bytes(name: str, datatype: str, shape: Sequence[int], raw: bytes | memoryview) -> Array:
    """Read the raw form: little-endian and row-major, each string after its 4-byte length."""
    dtype, count = _layout(name, datatype, shape)
    if dtype.kind == "O":
        return np.array(split_strings(name, count, raw), dtype).reshape(shape)
    if len(raw) != count * dtype.itemsize:
        raise InvalidRequest(
            f"has {len(raw)} bytes, but {datatype} of shape {list(shape)} takes "
            f"{count * dtype.itemsize}.",
            param=name,
        )
    if dtype.kind == "b":  # NumPy's booleans must be exactly 0 or 1.
        return np.frombuffer(raw, np.uint8).astype(dtype).reshape(shape)
    return np.ndarray(shape, dtype, raw)


def as_floats(tensor: Array) -> Array:
    """BF16 becomes FP32, and other floats stay as they are."""
    if tensor.dtype != DTYPES["BF16"]:
        return tensor
    return (tensor["bfloat16"].astype(np.uint32) << 16).view(np.float32)


def from_floats(tensor: Array, datatype: str) -> Array:
    """From FP32."""
    if datatype != "BF16":
        return tensor.astype(DTYPES[datatype], copy=False)
    return ((tensor.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).view(DTYPES["BF16"])


def to_bytes(tensor: Array) -> bytes:
    if tensor.dtype.kind != "O":
        return tensor.tobytes()
    return b"".join([_LENGTH.pack(len(string)) + string for string in tensor.ravel().tolist()])


def to_buffer(tensor: Array) -> bytes | memoryview:
    """The same as `to_bytes`, without a copy where that can be."""
    if tensor.dtype.kind == "O" or not tensor.size:
        return to_bytes(tensor)
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data


def from_values(name: str, datatype: str, shape: Sequence[int], values: list[Any] | Array) -> Array:
    """Read a flat list. A value that the datatype cannot hold is refused, never wrapped.

    An array must be of that datatype already.
    """
    dtype, count = _layout(name, datatype, shape)
    if dtype.kind not in _VALUE_TYPES:
        raise InvalidRequest(f"is {datatype}, which must be sent as binary data.", param=name)
    if len(values) != count:
        raise InvalidRequest(
            f"has {len(values)} values, but shape {list(shape)} takes {count}.", param=name
        )
    if isinstance(values, np.ndarray):
        return values.reshape(shape)
    allowed, expected = _VALUE_TYPES[dtype.kind]
    if not allowed.issuperset(map(type, values)):
        if dtype.kind == "f":
            values = [float(x) if x in ("NaN", "Infinity", "-Infinity") else x for x in values]
        if strays := [value for value in values if type(value) not in allowed]:
            raise InvalidRequest(
                f"is {datatype}, so it takes {expected}, not {reprlib.repr(strays[0])}.", param=name
            )
    if dtype.kind == "O":
        values = [value.encode() if type(value) is str else value for value in values]
    try:
        with np.errstate(over="raise"):
            return np.array(values, dtype).reshape(shape)
    except (OverflowError, FloatingPointError):
        raise InvalidRequest(f"holds a number that {datatype} cannot hold.", param=name) from None


def to_values(name: str, tensor: Array) -> list[Any]:
    """The flat list that JSON carries."""
    if tensor.dtype.kind not in _VALUE_TYPES:
        raise Unsupported(f"{name} has no form in JSON. Ask for it as binary data.")
    values: list[Any] = tensor.ravel().tolist()
    if tensor.dtype.kind != "O":
        return values
    try:
        return [string.decode() for string in values]
    except UnicodeDecodeError:
        raise Unsupported(f"{name} is not UTF-8 text. Ask for it as binary data.") from None


def flatten(name: str, nested: Any) -> tuple[list[int], list[Any]]:
    """The shape and the row-major values of a scalar or of evenly nested lists."""
    shape: list[int] = []
    values = [nested]
    while values and type(values[0]) is list:
        if set(map(type, values)) != {list} or len(set(map(len, values))) != 1:
            raise InvalidRequest("has rows of different lengths. Pad them.", param=name)
        shape.append(len(values[0]))
        values = list(itertools.chain.from_iterable(values))
    return shape, values


def refuse_parameters(name: str, parameters: Collection[str]) -> None:
    """For those that a tensor carries and nothing reads."""
    if parameters:
        raise Unsupported(
            f"{reprlib.repr(name)} has the parameter {reprlib.repr(min(parameters))}, which is not "
            "supported. Leave it out."
        )


def _layout(name: str, datatype: str, shape: Sequence[int]) -> tuple[np.dtype[Any], int]:
    """The dtype and the number of elements."""
    if datatype not in DTYPES:
        raise InvalidRequest(
            f"has datatype {reprlib.repr(datatype)}. Use one of {', '.join(DTYPES)}.", param=name
        )
    if len(shape) > MAX_RANK:
        raise InvalidRequest(f"has {len(shape)} dimensions; the limit is {MAX_RANK}.", param=name)
    # An empty tensor's other dimensions are not bounded by the size of its data.
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**31:
        raise InvalidRequest(
            f"has shape {list(shape)}. Sizes must be 0 or more, and their product below 2**31.",
            param=name,
        )
    count = math.prod(shape)
    if datatype == "BYTES" and count > MAX_STRINGS:
        raise InvalidRequest(f"has {count} strings; the limit is {MAX_STRINGS}.", param=name)
    return DTYPES[datatype], count


def split_strings(name: str, count: int | None, raw: bytes | memoryview) -> list[bytes]:
    strings: list[bytes] = []
    end = 0
    while len(strings) != count and (start := end + _LENGTH.size) <= len(raw):
        end = start + _LENGTH.unpack_from(raw, end)[0]
        strings.append(bytes(raw[start:end]))
    if count not in (None, len(strings)) or end != len(raw):
        raise InvalidRequest(
            f"has {len(raw)} bytes that do not divide into the strings of its shape. "
            "Put a 4-byte little-endian length before each.",
            param=name,
        )
    return strings
