"""The bodies of /infer: JSON, optionally followed by raw tensors."""

from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from despina.api.bodies import bounded_json, encode_json, json_reply
from despina.api.kserve.shared_memory import IN_REGION, Regions
from despina.errors import InvalidRequest
from despina.protocol import tensors
from despina.python_backend.wire import Parameters
from despina.repository.model import InferRequest, InferResponse
from despina.repository.served import ServedModel

JSON_LENGTH = "Inference-Header-Content-Length"
_OF_INPUTS, _OF_OUTPUTS = IN_REGION | {"binary_data_size"}, IN_REGION | {"binary_data"}


class _Input(msgspec.Struct):
    name: str
    shape: list[int]
    datatype: str
    parameters: Parameters = {}
    data: list[Any] | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: Parameters = {}


class _Header(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] = []
    id: str = ""
    parameters: Parameters = {}


_decode_header = msgspec.json.Decoder(_Header).decode


def _read_header(text: bytes) -> _Header:
    try:
        return _decode_header(bounded_json(text))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"The request is not valid: {error}.") from None


class Exchange:
    """A request, and how it wants its outputs."""

    def __init__(self, body: bytes, headers: Mapping[str, str], regions: Regions) -> None:
        length = headers.get(JSON_LENGTH.lower(), str(len(body)))
        if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
            raise InvalidRequest(
                f"must be from 0 to the body's {len(body)} bytes.", param=JSON_LENGTH
            )
        header = _read_header(body[: int(length)])
        self._regions, self._raw = regions, memoryview(body)[int(length) :]
        inputs = {}
        for each in header.inputs:
            if each.name in inputs:
                raise InvalidRequest("is given twice.", param=each.name)
            inputs[each.name] = self._read(each)
        if self._raw:
            raise InvalidRequest(f"The body has {len(self._raw)} bytes more than its inputs take.")
        self._outputs = {output.name: output.parameters for output in header.outputs}
        for name, parameters in self._outputs.items():
            if not _OF_OUTPUTS.issuperset(parameters):
                tensors.refuse_parameters(name, parameters.keys() - _OF_OUTPUTS)
            if not IN_REGION.isdisjoint(parameters):
                regions.locate(name, parameters)
        self.request = InferRequest(inputs, list(self._outputs), header.id, header.parameters)

    def reply(self, served: ServedModel, response: InferResponse) -> web.Response:
        outputs, raw = [], []
        for name, tensor in response.outputs.items():
            asked = self._outputs.get(name, {})
            output: dict[str, Any] = {"name": name, "datatype": tensors.DATATYPES[tensor.dtype]}
            output["shape"] = tensor.shape
            if "shared_memory_region" in asked:
                self._regions.write(name, asked, tensor)
            elif asked.get("binary_data", self.request.parameters.get("binary_data_output")):
                raw.append(tensors.to_bytes(tensor))
                output["parameters"] = {"binary_data_size": len(raw[-1])}
            else:
                output["data"] = tensors.to_values(name, tensor)
            outputs.append(output)
        header = heading(served, self.request) | {"outputs": outputs}
        if response.parameters:
            header["parameters"] = response.parameters
        if not raw:
            return json_reply(header)
        encoded = encode_json(header)
        headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(encoded))}
        return web.Response(body=b"".join([encoded, *raw]), headers=headers)

    def _read(self, given: _Input) -> tensors.Array:
        name, parameters, layout = given.name, given.parameters, (given.datatype, given.shape)
        if not _OF_INPUTS.issuperset(parameters):
            tensors.refuse_parameters(name, parameters.keys() - _OF_INPUTS)
        if not IN_REGION.isdisjoint(parameters):
            return tensors.from_bytes(name, *layout, self._regions.read(name, parameters))
        if type(size := parameters.get("binary_data_size")) is int and size >= 0:
            raw, self._raw = self._raw[:size], self._raw[size:]
            return tensors.from_bytes(name, *layout, raw)
        if given.data is None:
            raise InvalidRequest("needs data, or a binary_data_size parameter.", param=name)
        return tensors.from_values(name, *layout, tensors.flatten(name, given.data)[1])


def heading(served: ServedModel, request: InferRequest) -> dict[str, Any]:
    names = {"model_name": served.name, "model_version": served.version}
    return names | {"id": request.id} if request.id else names
