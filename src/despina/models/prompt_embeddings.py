"""Reading a request's table of prompt embeddings."""

import hashlib

import numpy as np

from despina.errors import InvalidRequest
from despina.protocol.attachments import Embeddings, FloatType
from despina.protocol.generation import EngineInfo
from despina.protocol.tensors import DATATYPES, Array, as_floats

MAX_TABLE_BYTES = 2**30

_PARAM = "prompt_embedding_table"


def read_embeddings(table: Array, info: EngineInfo) -> Embeddings:
    if table.dtype.kind != "f" and DATATYPES.get(table.dtype) != "BF16":
        raise InvalidRequest("must hold floats.", param=_PARAM)
    if table.ndim != 2 or not len(table) or table.shape[1] != info.hidden_size:
        raise InvalidRequest(
            f"has shape {list(table.shape)}, but this model takes rows of {info.hidden_size}.",
            param=_PARAM,
        )
    if table.nbytes > MAX_TABLE_BYTES:
        raise InvalidRequest(f"is over {MAX_TABLE_BYTES} bytes.", param=_PARAM)
    dtype: FloatType = "float16" if table.dtype == np.float16 else "float32"
    if not np.isfinite(floats := as_floats(table).astype(dtype)).all():
        raise InvalidRequest("holds a value that is not finite.", param=_PARAM)
    values = floats.tobytes()
    digest = hashlib.sha256(dtype.encode() + values).digest()
    return Embeddings(digest, len(table), dtype, values)
