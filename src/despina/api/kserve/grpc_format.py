"""Inference requests and responses as gRPC messages."""

from collections.abc import Mapping

from tritonclient.grpc import service_pb2 as pb

from despina.errors import InvalidRequest
from despina.repository import tensors
from despina.repository.model import InferRequest, InferResponse, Parameters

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


def read_request(message: pb.ModelInferRequest) -> InferRequest:
    raw, inputs = message.raw_input_contents, {}
    if raw and len(raw) != len(message.inputs):
        raise InvalidRequest(
            f"has {len(raw)} entries for {len(message.inputs)} inputs. Give one for each, or none.",
            param="raw_input_contents",
        )
    for tensor in (*message.inputs, *message.outputs):
        tensors.refuse_parameters(tensor.name, tensor.parameters.keys())
    for position, each in enumerate(message.inputs):
        name, datatype, shape = each.name, each.datatype, list(each.shape)
        if name in inputs:
            raise InvalidRequest("is given twice.", param=name)
        if raw:
            inputs[name] = tensors.from_bytes(name, datatype, shape, raw[position])
        else:
            values = list(getattr(each.contents, _CONTENTS.get(datatype, "fp32_contents")))
            inputs[name] = tensors.from_values(name, datatype, shape, values)
    outputs = [each.name for each in message.outputs]
    return InferRequest(inputs, outputs, message.id, _read_parameters(message.parameters))


def write_response(message: pb.ModelInferResponse, response: InferResponse) -> None:
    for name, tensor in response.outputs.items():
        message.outputs.add(name=name, datatype=tensors.DATATYPES[tensor.dtype], shape=tensor.shape)
        message.raw_output_contents.append(tensors.to_bytes(tensor))
    for name, value in (response.parameters or {}).items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)


def _read_parameters(parameters: Mapping[str, pb.InferParameter]) -> Parameters:
    return {
        name: getattr(parameter, field)
        for name, parameter in parameters.items()
        if (field := parameter.WhichOneof("parameter_choice"))
    }
