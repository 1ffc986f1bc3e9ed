"""The `pytorch` backend, for TorchScript."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from despina.protocol.tensors import Array
from despina.python_backend import device
from despina.python_backend.runtimes.batched import (
    BatchedModel,
    Config,
    model_file,
    parameter,
    tensor_names,
)

_TRUE = "true", "1", "on"


class TritonPythonModel(BatchedModel):
    def load(self, config: Config, kind: str, device_id: int) -> None:
        if num_threads := max(int(parameter(config, "INTRA_OP_THREAD_COUNT", "0")), 0):
            torch.set_num_threads(num_threads)
        if num_threads := max(int(parameter(config, "INTER_OP_THREAD_COUNT", "0")), 0):
            torch.set_num_interop_threads(num_threads)
        self._optimises = parameter(config, "DISABLE_OPTIMIZED_EXECUTION", "false") not in _TRUE
        infers = parameter(config, "INFERENCE_MODE", "true") in _TRUE
        self._mode = torch.inference_mode if infers else torch.no_grad
        # With KIND_MODEL the weights stay where they were saved, and inputs go to the first GPU.
        on_gpu = kind == "GPU" or (kind == "MODEL" and torch.cuda.is_available())
        self._device = torch.device("cuda", device_id) if on_gpu else torch.device("cpu")
        place = None if kind == "MODEL" else self._device
        self._module = torch.jit.load(model_file(config), map_location=place).eval()

        inputs, outputs = tensor_names(config)
        arguments = self._module.forward.schema.arguments[1:]  # After `self`.
        self._takes_dict = [each.type.kind() for each in arguments] == ["DictType"]
        self._arguments = {name: name for name in inputs}  # By input.
        if not self._takes_dict:
            self._arguments = _arguments_of(inputs, [each.name for each in arguments])
        self._positions = _positions(outputs)
        self._data_types = {each["name"]: each["data_type"] for each in config["output"]}

    def run(self, inputs: dict[str, Array], outputs: list[str]) -> list[Array]:
        given = {self._arguments[name]: self._argument(each) for name, each in inputs.items()}
        with self._mode(), torch.jit.optimized_execution(self._optimises):  # type: ignore[attr-defined]
            result = self._module(given) if self._takes_dict else self._module(**given)
        if isinstance(result, torch.Tensor) or _is_strings(result):
            result = (result,)
        return [self._output(name, result) for name in outputs]

    def _argument(self, array: Array) -> Any:
        if array.dtype.kind == "O":
            return [each.decode() for each in array.flat]
        array = np.require(array, requirements="W")
        tensor = device.bfloat16_view(array) if array.dtype.kind == "V" else torch.from_numpy(array)
        return tensor.to(self._device)

    def _output(self, name: str, result: Any) -> Array:
        try:
            value = result[name if isinstance(result, dict) else self._positions[name]]
        except LookupError:
            raise ValueError(f"forward() returned nothing for the output {name}.") from None
        is_text = _is_strings(value)
        data_type = "TYPE_STRING" if is_text else f"TYPE_{device.datatype_of(value)}"
        if data_type != (declared := self._data_types.get(name, data_type)):
            raise ValueError(f"The output {name} is {data_type}, but config.pbtxt has {declared}.")
        # A copy, since the model may change a buffer of its own that it has returned.
        return np.array(value, object) if is_text else device.to_host(value.detach()).copy()


def _is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _positions(names: Sequence[str]) -> dict[str, int]:
    """By their indices if all are named NAME__INDEX, or else in the config's order."""
    indices = [name.partition("__")[2] for name in names]
    numbers = map(int, indices) if all(map(str.isdecimal, indices)) else range(len(names))
    return dict(zip(names, numbers, strict=True))


def _arguments_of(inputs: Sequence[str], arguments: Sequence[str]) -> dict[str, str]:
    """By input, the argument of `forward` that has its name, or else the one at its position."""
    if set(inputs) <= set(arguments):
        return {name: name for name in inputs}
    positions = _positions(inputs)
    if len(set(positions.values()) & set(range(len(arguments)))) < len(inputs):
        raise ValueError(
            f"forward() takes {', '.join(arguments)}, which do not match the inputs "
            f"{', '.join(inputs)}. Name each input as its argument, or as NAME__INDEX."
        )
    return {name: arguments[position] for name, position in positions.items()}
