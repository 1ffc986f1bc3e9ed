"""Inference requests and responses as gRPC messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from despina.api.kserve import tensor_formats
from despina.api.kserve.grpc_parsing import field_prefix
from despina.api.kserve.infer_format import take_classes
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
    """Reads a request, and remembers where it wants its outputs."""

    def __init__(self, regions: Regions) -> None:
        self._regions = regions

    async def read(
        self, message: pb.ModelInferRequest, raw: Sequence[bytes | memoryview]
    ) -> InferRequest:
        self._raw, self._is_raw, inputs = list(reversed(raw)), bool(raw), {}
        for each in message.inputs:
            if each.name in inputs:
                raise InvalidRequest("is given twice.", param=each.name)
            inputs[each.name] = await self._read(each)
        if self._raw:
            raise InvalidRequest(
                "has more entries than there are inputs.", param="raw_input_contents"
            )
        asked = {x.name: read_parameters(x.parameters) for x in message.outputs if x.parameters}
        classes = take_classes(asked)
        self._places = {name: _place(name, each) for name, each in asked.items() if each}
        for name, place in self._places.items():
            self._regions.locate(name, place)
        outputs = [each.name for each in message.outputs]
        parameters = read_parameters(message.parameters)
        return InferRequest(inputs, outputs, message.id, parameters, classes)

    async def write(
        self, message: pb.ModelInferResponse, response: InferResponse
    ) -> list[bytes | memoryview]:
        """Fill in the message. Large tensors stay out of it, and are given as further fields.

        Those can follow the serialised message, without being copied into it.
        """
        further: list[bytes | memoryview] = []
        for name, tensor in response.outputs.items():
            datatype = tensors.DATATYPES[tensor.dtype]
            message.outputs.add(name=name, datatype=datatype, shape=tensor.shape)
            if place := self._places.get(name):
                await self._regions.write(name, place, tensor)
            data = b"" if place else await tensor_formats.to_bytes(tensor)
            if further or len(data) > tensor_formats.LARGE_BYTES:
                further += field_prefix(message.RAW_OUTPUT_CONTENTS_FIELD_NUMBER, len(data)), data
            else:
                message.raw_output_contents.append(bytes(data))
        for name, value in (response.parameters or {}).items():
            setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)
        return further

    async def _read(self, given: Any) -> tensors.Array:
        name, layout = given.name, (given.datatype, list(given.shape))
        if given.parameters:
            shared = await self._regions.read(name, _place(name, read_parameters(given.parameters)))
            return await tensor_formats.from_bytes(name, *layout, shared)
        if not self._is_raw:
            values = getattr(given.contents, _CONTENTS.get(given.datatype, "fp32_contents"))
            return await tensor_formats.from_list(name, *layout, values)
        if not self._raw:
            raise InvalidRequest("has no entry in raw_input_contents, as others do.", param=name)
        return await tensor_formats.from_bytes(name, *layout, self._raw.pop())


def read_parameters(parameters: Mapping[str, Any]) -> Parameters:
    if not parameters:
        return {}  # Much sooner than by iterating.
    return {
        name: getattr(parameter, field)
        for name, parameter in parameters.items()
        if (field := parameter.WhichOneof("parameter_choice"))
    }


def _place(name: str, parameters: Parameters) -> Parameters:
    tensors.refuse_parameters(name, parameters.keys() - IN_REGION)
    return parameters
