"""Classification: an output's highest values, as "value:index" or "value:index:label"."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import InvalidRequest
from despina.protocol.tensors import MAX_STRINGS, Array, as_floats
from despina.system.diagnostics import read_text

Labels = dict[str, list[str]]  # By output.


def read_labels(config: ModelConfig, folder: Path) -> Labels:
    """Raises `OSError`."""
    return {
        each.name: read_text(folder / each.label_filename).removesuffix("\n").split("\n")
        for each in config.output
        if each.label_filename
    }


def top_classes(
    name: str, tensor: Array, count: int, labels: Sequence[str], batched: bool
) -> Array:
    """[rows, count] if the model has a batch dimension, or else [count]."""
    scores, batch = as_floats(tensor), tensor.shape[:1] if batched else ()
    if scores.dtype.kind not in "iuf":
        raise InvalidRequest("does not hold numbers, so it has no classification.", param=name)
    scores = scores.reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    count = min(count, scores.shape[1])
    if len(scores) * count > MAX_STRINGS:
        raise InvalidRequest(f"may have {MAX_STRINGS} classes in all. Ask for fewer.", param=name)
    is_float = scores.dtype.kind == "f"
    best = np.argsort(-scores if is_float else ~scores, kind="stable")[:, :count]
    texts = [
        f"{value:{'f' if is_float else 'd'}}:{index}"
        + (f":{labels[index]}" if index < len(labels) and labels[index] else "")
        for row, indices in zip(scores, best, strict=True)
        for value, index in zip(row[indices].tolist(), indices.tolist(), strict=True)
    ]
    return np.array([each.encode() for each in texts], object).reshape(*batch, count)
