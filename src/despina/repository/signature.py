"""The tensors that a config declares, and checking a request against them."""

from collections.abc import Iterable
from dataclasses import dataclass

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInput, ModelOutput

from despina.errors import InvalidRequest
from despina.protocol.tensors import DATATYPES, Array
from despina.repository.config import WIRE_TYPES
from despina.repository.model import InferRequest
from despina.system.spelling import did_you_mean, quoted


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    datatype: str
    shape: tuple[int, ...]  # As clients see it, batch dimension included. -1 is any size.

    def __str__(self) -> str:
        return f"{self.datatype} {list(self.shape)}"

    def fits(self, shape: tuple[int, ...]) -> bool:
        if len(shape) != len(self.shape):
            return False
        for axis, declared in enumerate(self.shape):
            if declared != -1 and declared != shape[axis]:
                return False
        return True


class Signature:
    def __init__(self, config: ModelConfig) -> None:
        self.model_name: str = config.name
        self.max_batch_size: int = config.max_batch_size  # 0: there is no batch dimension.
        self.inputs = {tensor.name: self._spec(tensor) for tensor in config.input}
        self.outputs = {tensor.name: self._spec(tensor) for tensor in config.output}
        self.required = [tensor.name for tensor in config.input if not tensor.optional]
        self._inner_inputs, self._inner_outputs = (
            {
                each.name: self._spec(each, inner=True)
                for each in tensors
                if each.HasField("reshape")
            }
            for tensors in (config.input, config.output)
        )

    def reshaped_inputs(self, inputs: dict[str, Array]) -> dict[str, Array]:
        """As the model sees them."""
        return _reshaped(inputs, self.inputs, self._inner_inputs) if self._inner_inputs else inputs

    def reshaped_outputs(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """As clients see them."""
        return (
            _reshaped(outputs, self._inner_outputs, self.outputs)
            if self._inner_outputs
            else outputs
        )

    def check(self, request: InferRequest) -> int:
        """Return the number of rows in the request, or raise `InvalidRequest`."""
        for name, tensor in request.inputs.items():
            self._check_input(name, tensor)
        for name in self.required:
            if name not in request.inputs:
                raise InvalidRequest(
                    f"is missing, and model '{self.model_name}' requires it.", param=name
                )
        for name, value in request.parameters.items():
            if type(value) is int and not -(2**63) <= value < 2**64:
                raise InvalidRequest(f"The parameter {quoted(name)} must fit in 64 bits.")
        for name in request.outputs:
            if name not in self.outputs:
                raise self._unknown("output", name, self.outputs)
        return self._count_rows(request.inputs) if self.max_batch_size and request.inputs else 1

    def _spec(self, tensor: ModelInput | ModelOutput, *, inner: bool = False) -> TensorSpec:
        batch = [-1] if self.max_batch_size else []
        dims = tensor.reshape.shape if inner else tensor.dims
        return TensorSpec(tensor.name, WIRE_TYPES.get(tensor.data_type, "INVALID"), (*batch, *dims))

    def _check_input(self, name: str, tensor: Array) -> None:
        spec = self.inputs.get(name)
        if spec is None:
            raise self._unknown("input", name, self.inputs)
        if (datatype := DATATYPES[tensor.dtype]) != spec.datatype:
            raise InvalidRequest(
                f"is {datatype}, but model '{self.model_name}' takes {spec.datatype}.", param=name
            )
        # A model that passes its own inputs on to a like one has them reshaped already.
        if not (spec.fits(tensor.shape) or self._inner_inputs.get(name, spec).fits(tensor.shape)):
            raise InvalidRequest(
                f"has shape {list(tensor.shape)}, but model '{self.model_name}' takes "
                f"{list(spec.shape)}, where -1 is any size.",
                param=name,
            )

    def _count_rows(self, inputs: dict[str, Array]) -> int:
        first = next(iter(inputs))
        rows = len(inputs[first])
        for name, tensor in inputs.items():
            if len(tensor) != rows:
                raise InvalidRequest(
                    f"has a batch of {len(tensor)}, but {first} has one of {rows}. "
                    "Give every input the same first dimension.",
                    param=name,
                )
        if not 1 <= rows <= self.max_batch_size:
            raise InvalidRequest(
                f"has a batch of {rows}, but model '{self.model_name}' takes from 1 to "
                f"{self.max_batch_size} rows in a request.",
                param=first,
            )
        return rows

    def _unknown(self, kind: str, name: str, known: Iterable[str]) -> InvalidRequest:
        advice = did_you_mean(name, known) or f" GET /v2/models/{self.model_name} lists them."
        return InvalidRequest(f"Model '{self.model_name}' has no {kind} {quoted(name)}.{advice}")


def _reshaped(
    tensors: dict[str, Array], old: dict[str, TensorSpec], new: dict[str, TensorSpec]
) -> dict[str, Array]:
    """Free dimensions (-1) keep their order. A tensor without the old shape is left as it is."""
    result = dict(tensors)
    for name in tensors.keys() & old.keys() & new.keys():
        if old[name].fits(shape := tensors[name].shape):
            free = (
                size for size, declared in zip(shape, old[name].shape, strict=True) if declared < 0
            )
            sizes = tuple(next(free) if size < 0 else size for size in new[name].shape)
            result[name] = tensors[name].reshape(sizes)
    return result
