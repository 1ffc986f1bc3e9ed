"""The bodies of /generate and /generate_stream: one flat JSON object each way."""

import math
from typing import Any

from despina.api.bodies import json_object
from despina.api.kserve.infer_format import heading
from despina.errors import InvalidRequest
from despina.protocol import tensors
from despina.repository.model import InferRequest, InferResponse
from despina.repository.served import ServedModel
from despina.repository.signature import TensorSpec
from despina.system.spelling import did_you_mean, quoted


def read_request(body: bytes, served: ServedModel) -> InferRequest:
    fields, specs = json_object(body), served.signature.inputs
    nested, request_id = fields.pop("parameters", None) or {}, fields.pop("id", None) or ""
    if not isinstance(nested, dict):
        raise InvalidRequest("must be a JSON object.", param="parameters")
    if not isinstance(request_id, str):
        raise InvalidRequest("must be a string.", param="id")
    request = InferRequest({}, id=request_id)
    for name, value in (nested | fields).items():
        if value is None or value == []:
            continue
        if name in specs:
            request.inputs[name] = _tensor(specs[name], value)
        elif isinstance(value, bool | int | float | str):
            request.parameters[name] = value
        else:
            raise InvalidRequest(
                f"Model '{served.name}' has no input {quoted(name)}, and a parameter must be a "
                f"string, a number or a boolean.{did_you_mean(name, specs)}"
            )
    return request


def write_response(
    served: ServedModel, request: InferRequest, response: InferResponse
) -> dict[str, Any]:
    fields = heading(served, request) | (response.parameters or {})
    for name, tensor in response.outputs.items():
        values = tensors.to_values(name, tensor)
        fields[name] = values[0] if len(values) == 1 else values
    return fields


def _tensor(spec: TensorSpec, value: Any) -> tensors.Array:
    """Nested lists keep their shape. In a flat one, the innermost free dimension takes the rest."""
    shape, values = tensors.flatten(spec.name, value)
    if len(shape) != len(spec.shape):
        shape = [max(size, 1) for size in spec.shape]
        if -1 in spec.shape:
            innermost = len(shape) - 1 - spec.shape[::-1].index(-1)
            shape[innermost] = max(len(values) // math.prod(shape), 1)
    return tensors.from_values(spec.name, spec.datatype, shape, values)
