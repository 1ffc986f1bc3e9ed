"""The bodies of /generate and /generate_stream: one flat JSON object each way."""

import math
import re

import msgspec

from despina.api.bodies import decode_json
from despina.api.kserve import tensor_formats
from despina.api.kserve.infer_format import heading
from despina.errors import InvalidRequest
from despina.protocol import tensors
from despina.repository.model import InferRequest, InferResponse
from despina.repository.served import ServedModel
from despina.repository.signature import TensorSpec
from despina.system.spelling import did_you_mean, quoted

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_EMPTY = re.compile(rb"null|\[\s*\]")


async def read_request(body: bytes, served: ServedModel) -> InferRequest:
    fields, specs = await tensor_formats.decode_body(body, _decode_fields), served.signature.inputs
    request_id = decode_json(fields.pop("id")) or "" if "id" in fields else ""
    if not isinstance(request_id, str):
        raise InvalidRequest("must be a string.", param="id")
    if (nested := fields.pop("parameters", None)) is not None:
        if memoryview(nested)[0] == ord("{"):
            fields = await tensor_formats.decode_body(bytes(nested), _decode_fields) | fields
        elif decode_json(nested):
            raise InvalidRequest("must be a JSON object.", param="parameters")
    request = InferRequest({}, id=request_id)
    for name, text in fields.items():
        if _EMPTY.fullmatch(text):
            continue
        if name in specs:
            request.inputs[name] = await _tensor(specs[name], text)
        elif memoryview(text)[0] not in b"[{":
            request.parameters[name] = decode_json(text)
        else:
            raise InvalidRequest(
                f"Model '{served.name}' has no input {quoted(name)}, and a parameter must be a "
                f"string, a number or a boolean.{did_you_mean(name, specs)}"
            )
    return request


async def write_response(
    served: ServedModel, request: InferRequest, response: InferResponse
) -> list[bytes]:
    """The pieces of its JSON."""
    fields = heading(served, request) | (response.parameters or {})
    for name, tensor in response.outputs.items():
        fields.pop(name, None)  # So that the tensors keep their order.
        fields[name] = tensor_formats.VALUES if tensor.size == 1 else [tensor_formats.VALUES]
    return await tensor_formats.to_json(fields, response.outputs)


async def _tensor(spec: TensorSpec, text: msgspec.Raw) -> tensors.Array:
    """Nested lists keep their shape. In a flat one, the innermost free dimension takes the rest."""
    shape, values = await tensor_formats.from_json(spec.name, spec.datatype, text)
    if len(shape) != len(spec.shape):
        shape = [max(size, 1) for size in spec.shape]
        if -1 in spec.shape:
            innermost = len(shape) - 1 - spec.shape[::-1].index(-1)
            shape[innermost] = max(len(values) // math.prod(shape), 1)
    return tensors.from_values(spec.name, spec.datatype, shape, values)
