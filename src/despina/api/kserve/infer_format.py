"""The bodies of /infer: JSON, optionally followed by raw tensors."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from despina.api.kserve import tensor_formats
from despina.api.kserve.shared_memory import IN_REGION, Regions
from despina.errors import InvalidRequest
from despina.protocol import tensors
from despina.python_backend.wire import Parameters
from despina.repository.model import InferRequest, InferResponse
from despina.repository.served import ServedModel
from despina.repository.signature import Signature

JSON_LENGTH = "Inference-Header-Content-Length"
_OF_INPUTS, _OF_OUTPUTS = IN_REGION | {"binary_data_size"}, IN_REGION | {"binary_data"}
_NULL = msgspec.Raw(b"null")


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: Parameters = {}
    data: msgspec.Raw = _NULL


class _Output(msgspec.Struct):
    name: str
    parameters: Parameters = {}


class _Header(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] = []
    id: str = ""
    parameters: Parameters = {}


_decode_header = msgspec.json.Decoder(_Header).decode


class Exchange:
    """Reads a request, and remembers how it wants its outputs."""

    def __init__(self, served: ServedModel, regions: Regions) -> None:
        self._served, self._regions = served, regions
        self._outputs: dict[str, Parameters] = {}

    async def read(self, body: bytes, headers: Mapping[str, str]) -> InferRequest:
        given = headers.get(JSON_LENGTH.lower())
        length = str(len(body)) if given is None else given
        if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
            raise InvalidRequest(
                f"must be from 0 to the body's {len(body)} bytes.", param=JSON_LENGTH
            )
        if given and not int(given):
            self._request = await _bare_request(self._served.signature, body)
            return self._request
        header = await tensor_formats.decode_body(body[: int(length)], _decode_header)
        self._raw = memoryview(body)[int(length) :]
        inputs = {}
        for each in header.inputs:
            if each.name in inputs:
                raise InvalidRequest("is given twice.", param=each.name)
            inputs[each.name] = await self._read(each)
        if self._raw:
            raise InvalidRequest(f"The body has {len(self._raw)} bytes more than its inputs take.")
        self._outputs = {output.name: output.parameters for output in header.outputs}
        classes = take_classes(self._outputs)
        for name, parameters in self._outputs.items():
            if not _OF_OUTPUTS.issuperset(parameters):
                tensors.refuse_parameters(name, parameters.keys() - _OF_OUTPUTS)
            if not IN_REGION.isdisjoint(parameters):
                self._regions.locate(name, parameters)
        self._request = InferRequest(
            inputs, list(self._outputs), header.id, header.parameters, classes
        )
        return self._request

    async def write(
        self, response: InferResponse
    ) -> tuple[list[bytes | memoryview], dict[str, str]]:
        """The pieces of the reply's body, and its headers."""
        outputs, raw, in_json = [], [], {}
        for name, tensor in response.outputs.items():
            asked = self._outputs.get(name, {})
            output: dict[str, Any] = {"name": name, "datatype": tensors.DATATYPES[tensor.dtype]}
            output["shape"] = tensor.shape
            if "shared_memory_region" in asked:
                await self._regions.write(name, asked, tensor)
            elif asked.get("binary_data", self._request.parameters.get("binary_data_output")):
                raw.append(await tensor_formats.to_bytes(tensor))
                output["parameters"] = {"binary_data_size": len(raw[-1])}
            else:
                output["data"], in_json[name] = [tensor_formats.VALUES], tensor
            outputs.append(output)
        header = heading(self._served, self._request) | {"outputs": outputs}
        if response.parameters:
            header["parameters"] = response.parameters
        text = await tensor_formats.to_json(header, in_json)
        if not raw:
            return [*text], {"Content-Type": "application/json"}
        length = str(sum(map(len, text)))
        return [*text, *raw], {"Content-Type": "application/octet-stream", JSON_LENGTH: length}

    async def _read(self, given: _Input) -> tensors.Array:
        name, parameters, layout = given.name, given.parameters, (given.datatype, given.shape)
        if not _OF_INPUTS.issuperset(parameters):
            tensors.refuse_parameters(name, parameters.keys() - _OF_INPUTS)
        if not IN_REGION.isdisjoint(parameters):
            shared = await self._regions.read(name, parameters)
            return await tensor_formats.from_bytes(name, *layout, shared)
        if type(size := parameters.get("binary_data_size")) is int and size >= 0:
            raw, self._raw = self._raw[:size], self._raw[size:]
            return await tensor_formats.from_bytes(name, *layout, raw)
        if memoryview(given.data)[0] != ord("["):
            raise InvalidRequest(
                "needs a list as data, or a binary_data_size parameter.", param=name
            )
        _, values = await tensor_formats.from_json(name, given.datatype, given.data)
        return tensors.from_values(name, *layout, values)


async def _bare_request(signature: Signature, body: bytes) -> InferRequest:
    """With no JSON, the body is the model's only input, as a batch of one. Outputs are binary."""
    if len(signature.inputs) != 1:
        raise InvalidRequest(
            f"may be 0 only for a model with one input, but '{signature.model_name}' has "
            f"{len(signature.inputs)}. Describe the inputs in JSON.",
            param=JSON_LENGTH,
        )
    (spec,) = signature.inputs.values()
    shape = [1, *spec.shape[1:]] if signature.max_batch_size else [*spec.shape]
    is_text = spec.datatype == "BYTES"
    if shape.count(-1) > 1 or (is_text and abs(math.prod(shape)) != 1):
        raise InvalidRequest(
            f"is {spec}, so its shape does not follow from its size. Describe it in JSON.",
            param=spec.name,
        )
    if is_text:
        tensor = tensors.from_values(spec.name, spec.datatype, [1] * len(shape), [body])
    else:
        if -1 in shape:
            row_bytes = -math.prod(shape) * tensors.DTYPES[spec.datatype].itemsize
            shape[shape.index(-1)] = len(body) // row_bytes
        tensor = await tensor_formats.from_bytes(spec.name, spec.datatype, shape, body)
    return InferRequest({spec.name: tensor}, parameters={"binary_data_output": True})


def take_classes(outputs: dict[str, Parameters]) -> dict[str, int]:
    """Removes `classification` from each output's parameters. A count of 0 asks for none."""
    classes = {}
    for name, parameters in outputs.items():
        if type(count := parameters.pop("classification", 0)) is not int or count < 0:
            raise InvalidRequest("needs a count of 0 or more as its classification.", param=name)
        if count:
            classes[name] = count
    return classes


def heading(served: ServedModel, request: InferRequest) -> dict[str, Any]:
    names = {"model_name": served.name, "model_version": served.version}
    return names | {"id": request.id} if request.id else names
