"""Parsing a client's protobuf message, within limits.

Two bytes on the wire can become a hundred in memory, so a large message is counted first.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

from despina.errors import InvalidRequest

MAX_FIELDS = 2**16
MAX_PACKED_VALUES = 2**24  # Each becomes a Python object.

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5  # The wire types that proto3 has.
_FLOAT_BYTES = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_DOUBLE: 8}
_PIECE_BYTES = 2**20


def parsed(kind: Any, data: bytes | None) -> Any:
    try:
        if data is not None:
            if len(data) > 2 * MAX_FIELDS:
                _check_counts(kind.DESCRIPTOR, memoryview(data))
            return kind.FromString(data)
    except DecodeError:
        pass
    raise InvalidRequest(f"This method takes a {kind.__name__}.")


def _check_counts(descriptor: Any, data: memoryview) -> None:
    remedy, values = "Send large tensors in raw_input_contents.", 0
    for count, (field, payload) in enumerate(_fields(descriptor, data)):
        if count == MAX_FIELDS:
            raise InvalidRequest(f"The message has over {MAX_FIELDS} fields or strings. {remedy}")
        if field and field.cpp_type not in (field.CPPTYPE_STRING, field.CPPTYPE_MESSAGE):
            for at in range(0, len(payload), _PIECE_BYTES):
                piece = np.frombuffer(payload[at : at + _PIECE_BYTES], np.uint8)
                size = _FLOAT_BYTES.get(field.type)
                values += len(piece) // size if size else int(np.count_nonzero(piece < 128))
                if values > MAX_PACKED_VALUES:
                    raise InvalidRequest(
                        f"The message has over {MAX_PACKED_VALUES} values. {remedy}"
                    )


def _fields(descriptor: Any, data: memoryview) -> Iterator[tuple[Any, memoryview]]:
    """Each field, at any depth: its descriptor if it is known, and its bytes if it has a length."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
        size = 0
        if wire_type == _SIZED:
            size, at = _varint(data, at)
        elif wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type in (_FIXED_32, _FIXED_64):
            at += 4 if wire_type == _FIXED_32 else 8
        else:
            raise DecodeError
        payload, at = data[at : at + size], at + size
        yield field, payload
        if field and field.message_type:
            yield from _fields(field.message_type, payload)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise DecodeError
