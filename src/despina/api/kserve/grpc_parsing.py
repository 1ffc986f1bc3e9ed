"""Parsing a client's protobuf message, within limits.

Two bytes on the wire can become a hundred in memory, so a large message is counted first. Its
raw tensors are not parsed at all, since that would copy them twice.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest

from despina.errors import InvalidRequest

MAX_FIELDS = 2**16
MAX_PACKED_VALUES = 2**24

_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5  # The wire types that proto3 has.
_FLOAT_BYTES = {FieldDescriptor.TYPE_FLOAT: 4, FieldDescriptor.TYPE_DOUBLE: 8}
_PIECE_BYTES = 2**20


def parsed(kind: Any, data: bytes | bytearray | None) -> Any:
    with suppress(DecodeError):
        if data is not None:
            if len(data) > 2 * MAX_FIELDS:
                _check_counts(kind.DESCRIPTOR, memoryview(data))
            return kind.FromString(data)
    raise InvalidRequest(f"This method takes a {kind.__name__}.")


def parsed_inference(
    data: bytes | bytearray | None,
) -> tuple[ModelInferRequest, Sequence[bytes | memoryview]]:
    """The message, and its `raw_input_contents`."""
    if data is None or len(data) <= _PIECE_BYTES:
        message = parsed(ModelInferRequest, data)
        return message, message.raw_input_contents
    raw, others = [], []
    with suppress(DecodeError):
        _check_counts(ModelInferRequest.DESCRIPTOR, memoryview(data))
        for tag, payload, whole in _outer_fields(memoryview(data)):
            if tag == ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | _SIZED:
                raw.append(payload)
            else:
                others.append(whole)
        return ModelInferRequest.FromString(b"".join(others)), raw
    raise InvalidRequest("This method takes a ModelInferRequest.")


def field_prefix(number: int, size: int) -> bytes:
    """What comes before the bytes of a field that has a length."""
    septets = [size >> shift & 127 for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([number << 3 | _SIZED, *(each | 128 for each in septets[:-1]), septets[-1]])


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
    for tag, payload, _ in _outer_fields(data):
        yield (field := descriptor.fields_by_number.get(tag >> 3)), payload
        if field and field.message_type:
            yield from _fields(field.message_type, payload)


def _outer_fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's tag, its bytes if it has a length, and the whole of it."""
    at = 0
    while (start := at) < len(data):
        tag, at = _varint(data, at)
        wire_type, size = tag & 7, 0
        if wire_type == _SIZED:
            size, at = _varint(data, at)
        elif wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type in (_FIXED_32, _FIXED_64):
            at += 4 if wire_type == _FIXED_32 else 8
        else:
            raise DecodeError
        if (at := at + size) > len(data):
            raise DecodeError
        yield tag, data[at - size : at], data[start:at]


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for index, byte in enumerate(data[at : at + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, at + index + 1
    raise DecodeError
