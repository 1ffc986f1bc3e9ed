"""The bodies of /infer: JSON, optionally followed by raw tensors."""

from collections.abc import Mapping
from typing import Any

import msgspec
from aiohttp import web

from despina.api.bodies import encode_json, json_object, json_reply
from despina.errors import InvalidRequest
from despina.repository import tensors
from despina.repository.model import InferRequest, InferResponse, Parameters
from despina.repository.served import ServedModel

JSON_LENGTH = "Inference-Header-Content-Length"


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


def read_request(body: bytes, headers: Mapping[str, str]) -> tuple[InferRequest, dict[str, bool]]:
    """The request, and for the outputs that say so, whether they are wanted as binary data."""
    length = headers.get(JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 20 and int(length) <= len(body)):
        raise InvalidRequest(f"must be from 0 to the body's {len(body)} bytes.", param=JSON_LENGTH)
    try:
        header = msgspec.convert(json_object(body[: int(length)]), _Header)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The request is not valid: {error}.") from None
    raw, inputs = memoryview(body)[int(length) :], {}
    for each in header.inputs:
        tensors.refuse_parameters(each.name, each.parameters.keys() - {"binary_data_size"})
        if each.name in inputs:
            raise InvalidRequest("is given twice.", param=each.name)
        if type(size := each.parameters.get("binary_data_size")) is int and size >= 0:
            inputs[each.name] = tensors.from_bytes(each.name, each.datatype, each.shape, raw[:size])
            raw = raw[size:]
        elif each.data is not None:
            _, values = tensors.flatten(each.name, each.data)
            inputs[each.name] = tensors.from_values(each.name, each.datatype, each.shape, values)
        else:
            raise InvalidRequest("needs data, or a binary_data_size parameter.", param=each.name)
    if raw:
        raise InvalidRequest(f"The body has {len(raw)} bytes more than its inputs take.")
    binary = {}
    for output in header.outputs:
        tensors.refuse_parameters(output.name, output.parameters.keys() - {"binary_data"})
        if "binary_data" in output.parameters:
            binary[output.name] = bool(output.parameters["binary_data"])
    names = [output.name for output in header.outputs]
    return InferRequest(inputs, names, header.id, header.parameters), binary


def write_response(
    served: ServedModel, request: InferRequest, binary: dict[str, bool], response: InferResponse
) -> web.Response:
    outputs: list[dict[str, Any]] = []
    raw = []
    for name, tensor in response.outputs.items():
        output = {"name": name, "datatype": tensors.DATATYPES[tensor.dtype], "shape": tensor.shape}
        if binary.get(name, request.parameters.get("binary_data_output")):
            raw.append(tensors.to_bytes(tensor))
            outputs.append(output | {"parameters": {"binary_data_size": len(raw[-1])}})
        else:
            outputs.append(output | {"data": tensors.to_values(name, tensor)})
    header = heading(served, request) | {"outputs": outputs}
    if response.parameters:
        header["parameters"] = response.parameters
    if not raw:
        return json_reply(header)
    encoded = encode_json(header)
    return web.Response(
        body=b"".join([encoded, *raw]),
        content_type="application/octet-stream",
        headers={JSON_LENGTH: str(len(encoded))},
    )


def heading(served: ServedModel, request: InferRequest) -> dict[str, Any]:
    names = {"model_name": served.name, "model_version": served.version}
    return names | {"id": request.id} if request.id else names
