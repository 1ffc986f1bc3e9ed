"""`model_warmup`: requests that each instance runs before it is ready.

They change no answer, so one that cannot be made, or that fails, gives only a warning.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import InvalidRequest
from despina.protocol.tensors import Array
from despina.repository.files.tensor_data import stored_tensor
from despina.repository.model import InferRequest
from despina.repository.python.jobs import Job
from despina.repository.signature import Signature

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmupSample:
    name: str
    inputs: dict[str, Array]  # Of one row.
    batch_size: int
    count: int

    async def run(self, instance: str, execute: Callable[[list[Job]], None]) -> None:
        for _ in range(self.count):
            execute(jobs := [Job(InferRequest(self.inputs)) for _ in range(self.batch_size)])
            error = None
            for job in jobs:
                while not (response := await job.next_response()).final:
                    error = error or response.error
                error = error or response.error
            if error:
                logger.warning("The warm-up %r of '%s' failed: %s", self.name, instance, error)
                return


def warmup_samples(config: ModelConfig, folder: Path) -> list[WarmupSample]:
    samples, batch = [], [1] * (config.max_batch_size > 0)
    for given in config.model_warmup:
        try:
            inputs = {name: _input(name, x, batch, folder) for name, x in given.inputs.items()}
        except InvalidRequest as error:
            logger.warning("The warm-up %r of '%s' is skipped: %s", given.name, config.name, error)
            continue
        inputs = Signature(config).reshaped_inputs(inputs)
        if batch_size := min(given.batch_size, config.max_batch_size) if batch else 1:
            samples.append(WarmupSample(given.name, inputs, batch_size, given.count or 1))
    return samples


def _input(name: str, given: Any, batch: list[int], folder: Path) -> Array:
    file = folder / "warmup" / given.input_data_file if given.input_data_file else None
    tensor = stored_tensor(name, given.data_type, [*batch, *given.dims], file)
    if not given.random_data or tensor.dtype.kind in "OV":
        return tensor
    # From 0 to 1, so that integers are valid as indices.
    values = np.random.default_rng(0).random(tensor.shape)
    return (values if tensor.dtype.kind == "f" else values.round()).astype(tensor.dtype)
