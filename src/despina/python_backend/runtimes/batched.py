"""What the runtimes share: a batch's requests are joined for one run, and its outputs divided."""

import json
from abc import ABC, abstractmethod
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from despina.protocol.tensors import Array
from despina.python_backend.pb_utils import get_model_dir
from despina.python_backend.requests import InferenceRequest
from despina.python_backend.values import InferenceResponse, Tensor, TritonError

Config = dict[str, Any]


class BatchedModel(ABC):
    @abstractmethod
    def load(self, config: Config, kind: str, device_id: int) -> None: ...

    @abstractmethod
    def run(self, inputs: dict[str, Array], outputs: list[str]) -> list[Array]: ...

    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        self._is_stateful = "sequence_batching" in config
        self.load(config, args["model_instance_kind"], int(args["model_instance_device_id"]))

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        try:
            return self._run_batch(requests)
        except Exception as error:
            if len(requests) > 1 and not self._is_stateful:  # So that only a bad one fails.
                return [self.execute([each])[0] for each in requests]
            cause = str(error).strip().rpartition("\n")[2]  # TorchScript puts a traceback first.
            return [InferenceResponse(error=TritonError(cause)) for _ in requests]

    def _run_batch(self, requests: list[InferenceRequest]) -> list[InferenceResponse]:
        given = [{each.name(): each._data for each in request.inputs()} for request in requests]
        names = sorted(set().union(*(each.requested_output_names() for each in requests)))
        if len(requests) == 1:
            return [InferenceResponse(map(Tensor, names, self.run(given[0], names)))]
        outputs = self.run(
            {name: np.concatenate([x[name] for x in given]) for name in given[0]}, names
        )
        bounds = [0, *accumulate(len(next(iter(each.values()))) for each in given)]
        if any(each.shape[:1] != (bounds[-1],) for each in outputs):
            raise ValueError("An output's first dimension is not the batch. Set max_batch_size: 0.")
        return [
            InferenceResponse(map(Tensor, names, (each[start:end] for each in outputs)))
            for start, end in pairwise(bounds)
        ]


def model_file(config: Config) -> Path:
    return Path(get_model_dir(), config["default_model_filename"])


def parameter(config: Config, name: str, default: str) -> str:
    return str(config["parameters"].get(name, {}).get("string_value") or default).lower()


def sequence_tensors(config: Config) -> tuple[list[str], list[str]]:
    """The inputs and the outputs that sequence batching adds to the config's own."""
    batching = config.get("sequence_batching", {})
    states, controls = batching.get("state", []), batching.get("control_input", [])
    inputs = [each["name"] for each in controls] + [each["input_name"] for each in states]
    return inputs, [each["output_name"] for each in states]


def tensor_names(config: Config) -> tuple[list[str], list[str]]:
    """All that the model is given, and all that it may be asked for."""
    inputs, outputs = (
        list(dict.fromkeys([*(each["name"] for each in config[kind]), *added]))
        for kind, added in zip(("input", "output"), sequence_tensors(config), strict=True)
    )
    return inputs, outputs
