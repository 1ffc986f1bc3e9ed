"""From a trainer's tensors to safetensors files, which every rank can read its share of."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from despina.errors import InvalidRequest
from despina.models.weights.checkpoint import INDEX
from despina.system.spelling import quoted

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]  # PyTorch's or NumPy's.

_SHARD_BYTES = 2**31  # No more is in memory at once.


def write_weights(tensors: NamedTensors, folder: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    files: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors)):
        files |= dict.fromkeys(shard, name := f"{number}.safetensors")
        try:
            save_file(shard, folder / name)
        except (SafetensorError, OSError) as error:
            raise InvalidRequest(
                f"The tensors cannot be written to {folder}: {error}. If that disk is full, set "
                "TMPDIR to another folder."
            ) from None
        shard.clear()
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Any]]:
    import torch

    shard, size = {}, 0
    for name, given in tensors.items() if isinstance(tensors, Mapping) else tensors:
        try:
            # A copy, since tied weights share memory, and a generator may reuse its buffer.
            tensor = torch.as_tensor(given).detach().to("cpu", copy=True).contiguous()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidRequest(f"{quoted(name)} is not a plain tensor: {error}.") from None
        shard[name], size = tensor, size + tensor.nbytes
        if size >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    yield shard
