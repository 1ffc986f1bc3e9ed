"""Inference requests and responses as gRPC messages."""

from collections.abc import Mapping
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from despina.api.kserve.shared_memory import IN_REGION, Regions
from despina.errors import InvalidRequest
from despina.protocol import tensors
from despina.python_backend.wire import Parameters
from despina.repository.model import InferRequest, InferResponse

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}


class Exchange:
    """A request, and where it wants its outputs."""

    def __init__(self, message: pb.ModelInferRequest, regions: Regions) -> None:
        self._regions, self._raw = regions, list(reversed(message.raw_input_contents))
        self._is_raw, inputs = bool(self._raw), {}
        for each in message.inputs:
            if each.name in inputs:
                raise InvalidRequest("is given twice.", param=each.name)
            inputs[each.name] = self._read(each)
        if self._raw:
            raise InvalidRequest(
                "has more entries than there are inputs.", param="raw_input_contents"
            )
        self._places = {each.name: _place(each) for each in message.outputs if each.parameters}
        for name, place in self._places.items():
            regions.locate(name, place)
        outputs = [each.name for each in message.outputs]
        self.request = InferRequest(
            inputs, outputs, message.id, read_parameters(message.parameters)
        )

    def write(self, message: pb.ModelInferResponse, response: InferResponse) -> None:
        for name, tensor in response.outputs.items():
            datatype = tensors.DATATYPES[tensor.dtype]
            message.outputs.add(name=name, datatype=datatype, shape=tensor.shape)
            if place := self._places.get(name):
                self._regions.write(name, place, tensor)
            message.raw_output_contents.append(b"" if place else tensors.to_bytes(tensor))
        for name, value in (response.parameters or {}).items():
            setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)

    def _read(self, given: Any) -> tensors.Array:
        name, layout = given.name, (given.datatype, list(given.shape))
        if given.parameters:
            return tensors.from_bytes(name, *layout, self._regions.read(name, _place(given)))
        if not self._is_raw:
            values = getattr(given.contents, _CONTENTS.get(given.datatype, "fp32_contents"))
            return tensors.from_values(name, *layout, list(values))
        if not self._raw:
            raise InvalidRequest("has no entry in raw_input_contents, as others do.", param=name)
        return tensors.from_bytes(name, *layout, self._raw.pop())


def read_parameters(parameters: Mapping[str, Any]) -> Parameters:
    if not parameters:
        return {}  # Much sooner than by iterating.
    return {
        name: getattr(parameter, field)
        for name, parameter in parameters.items()
        if (field := parameter.WhichOneof("parameter_choice"))
    }


def _place(tensor: Any) -> Parameters:
    tensors.refuse_parameters(tensor.name, tensor.parameters.keys() - IN_REGION)
    return read_parameters(tensor.parameters)
