"""Tensors that a config describes: zeros, or the raw bytes of a file in the model's folder."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from despina.errors import InvalidRequest
from despina.protocol.tensors import DTYPES, Array, from_bytes
from despina.repository.config import WIRE_TYPES

MAX_ELEMENTS = 2**28


def zeros(dtype: np.dtype[Any], shape: Sequence[int]) -> Array:
    return np.full(shape, b"", object) if dtype.kind == "O" else np.zeros(shape, dtype)


def stored_tensor(name: str, data_type: int, shape: Sequence[int], file: Path | None) -> Array:
    """Raises `InvalidRequest`."""
    if data_type not in WIRE_TYPES or min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
        raise InvalidRequest(
            f"needs a data_type, and fixed dims of up to {MAX_ELEMENTS} elements.", param=name
        )
    if file is None:
        return zeros(DTYPES[WIRE_TYPES[data_type]], shape)
    try:
        return from_bytes(name, WIRE_TYPES[data_type], shape, file.read_bytes())
    except OSError as error:
        raise InvalidRequest(f"cannot be read from {file}: {error.strerror}.", param=name) from None
