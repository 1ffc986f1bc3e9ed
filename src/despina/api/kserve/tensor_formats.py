"""Tensors to and from JSON, lists and bytes. A large one goes in pieces, with a turn of the event
loop after each, so that it holds up no other request and never exists whole as Python objects.
"""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from despina.api.bodies import bounded_json, decode_json, encode_json
from despina.errors import InvalidRequest
from despina.protocol import tensors
from despina.protocol.tensors import Array

Decoded = TypeVar("Decoded")

LARGE_BYTES = 2**20
PIECE_VALUES = 2**15
# In a body to encode, it stands for a tensor's values with commas between. JSON never has a NUL.
VALUES = msgspec.Raw(b"\0")

_STRING = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[],"))


async def decode_body(body: bytes, decode: Callable[[bytes], Decoded]) -> Decoded:
    """`decode` leaves the tensors as `msgspec.Raw`. Triton takes NaN and Infinity, so this does."""
    body = bounded_json(body)
    if len(body) > LARGE_BYTES:
        await asyncio.sleep(0)
    try:
        try:
            return decode(body)
        except msgspec.DecodeError:
            if b"NaN" not in body and b"Infinity" not in body:
                raise
            return decode(await asyncio.to_thread(_with_non_finite_quoted, body))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"The body is not the JSON that this route takes: {error}.") from None


async def from_json(
    name: str, datatype: str, text: msgspec.Raw
) -> tuple[list[int], list[Any] | Array]:
    """As `tensors.flatten`: the shape of the nested lists, and their values."""
    if len(text) <= LARGE_BYTES or datatype == "BYTES":
        return tensors.flatten(name, decode_json(text))
    structure = bytearray()
    values = await _joined(name, datatype, _json_pieces(name, memoryview(text), structure))
    return _shape_of(name, structure), values


async def from_list(name: str, datatype: str, shape: list[int], values: Sequence[Any]) -> Array:
    """`values` is a repeated field of a protobuf message."""
    if len(values) <= PIECE_VALUES:
        return tensors.from_values(name, datatype, shape, list(values))
    pieces = (list(values[at : at + PIECE_VALUES]) for at in range(0, len(values), PIECE_VALUES))
    return tensors.from_values(name, datatype, shape, await _joined(name, datatype, pieces))


async def from_bytes(name: str, datatype: str, shape: list[int], raw: bytes | memoryview) -> Array:
    if len(raw) > LARGE_BYTES and datatype in ("BYTES", "BOOL"):  # The others are not copied.
        return await asyncio.to_thread(tensors.from_bytes, name, datatype, shape, raw)
    return tensors.from_bytes(name, datatype, shape, raw)


async def to_bytes(tensor: Array) -> bytes | memoryview:
    if tensor.nbytes > LARGE_BYTES:
        return await asyncio.to_thread(tensors.to_buffer, tensor)
    return tensors.to_bytes(tensor)


async def to_json(body: Any, named: Mapping[str, Array]) -> list[bytes]:
    """The pieces of a body that has `VALUES` for each of these tensors, in their order."""
    first, *between = encode_json(body).split(b"\0")
    pieces = [first]
    for (name, tensor), after in zip(named.items(), between, strict=True):
        flat = tensor.reshape(-1)
        pieces.append(_encode_values(name, flat[:PIECE_VALUES]))
        for at in range(PIECE_VALUES, len(flat), PIECE_VALUES):
            await asyncio.sleep(0)
            pieces += b",", _encode_values(name, flat[at : at + PIECE_VALUES])
        pieces.append(after)
    return pieces


def _encode_values(name: str, flat: Array) -> bytes:
    text = encode_json(values := tensors.to_values(name, flat))
    if flat.dtype.kind == "f" and b"null" in text:  # Triton writes NaN, Infinity and -Infinity.
        text = json.dumps(values, separators=(",", ":")).encode()
    return text[1:-1]


def _with_non_finite_quoted(body: bytes) -> bytes:
    parts = _STRING.split(body)  # The odd ones are strings.
    parts[::2] = (
        each.replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"').replace(b'-"', b'"-')
        for each in parts[::2]
    )
    return b"".join(parts)


async def _joined(name: str, datatype: str, pieces: Iterable[list[Any]]) -> Array:
    arrays = []
    for values in pieces:
        arrays.append(tensors.from_values(name, datatype, [len(values)], values))
        await asyncio.sleep(0)
    return await asyncio.to_thread(np.concatenate, arrays)


def _json_pieces(name: str, text: memoryview, structure: bytearray) -> Iterator[list[Any]]:
    """The values of valid JSON, a piece at a time. Its brackets and commas go to `structure`."""
    rest, size = b"", 2 * PIECE_VALUES
    for at in range(0, len(text), size):
        piece = bytes(text[at : at + size])
        structure += piece.translate(None, _NOT_STRUCTURE)
        whole = rest + piece.translate(None, b"[] \t\r\n")
        if at + size < len(text):
            whole, _, rest = whole.rpartition(b",")
        try:
            if len(rest) > size:
                raise ValueError
            yield msgspec.json.decode(b"[%b]" % whole)
        except ValueError:
            raise InvalidRequest("must hold only numbers or booleans.", param=name) from None


def _shape_of(name: str, structure: bytearray) -> list[int]:
    """Each size is that of the first list at its depth. All the others must be like it."""
    shape: list[int] = []
    expected, depth = b"", re.match(rb"\[*", structure).end()  # type: ignore[union-attr]
    for level in range(1, depth + 1):
        length = structure.find(b"]" * level) + level - (depth - level)  # Of that first list.
        shape.insert(0, (length - 1) // (len(expected) + 1))
        expected = b"[%b%b]" % ((expected + b",") * (shape[0] - 1), expected)
    if structure != expected:
        raise InvalidRequest("has rows of different lengths. Pad them.", param=name)
    return shape
