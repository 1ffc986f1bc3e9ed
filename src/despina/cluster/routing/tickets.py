"""Signed KV hand-off tickets, so that a client can neither forge one nor use it for other KV."""

import hmac
import os
from array import array

import msgspec
from msgspec.structs import replace

from despina.errors import InvalidRequest
from despina.protocol.generation import GenerateRequest, Ticket
from despina.protocol.messages import LENGTH
from despina.protocol.peers import SECRET_VARIABLE, sign

WHOLE = "context_and_generation"

_LEASE_VARIABLE = "DESPINA_LEASE_SECONDS"
_LEASE_S = 30.0
_SIGNATURE_BYTES = 32


def in_phase(
    request: GenerateRequest, request_type: object, sealed: bytes, param: str
) -> GenerateRequest:
    """`param` is the name under which the client sends its ticket."""
    if request_type == "context_only":
        if request.beams:  # The generation worker runs the beam search, from the prompt.
            request = replace(request, beams=None, num_samples=1)
        return replace(request, context_only=True, draft=None, lease_s=_lease_seconds())
    if request_type == "generation_only":
        if not sealed:
            raise InvalidRequest("is required with generation_only.", param=param)
        return replace(request, ticket=_unseal(sealed, request, param))
    if request_type != WHOLE:
        raise InvalidRequest(
            f"must be context_only, generation_only or {WHOLE}.", param="request_type"
        )
    if sealed:
        raise InvalidRequest("needs the request_type generation_only.", param=param)
    return request


def _lease_seconds() -> float:
    """How long a client has to present a ticket."""
    try:
        return max(0.0, float(os.environ.get(_LEASE_VARIABLE, _LEASE_S)))
    except ValueError:
        raise InvalidRequest(f"The server's {_LEASE_VARIABLE} must be a number.") from None


def seal(ticket: Ticket, request: GenerateRequest) -> bytes:
    body = msgspec.msgpack.encode(ticket)
    return _signature(body, request) + LENGTH.pack(len(body)) + body


def _unseal(sealed: bytes, request: GenerateRequest, param: str) -> Ticket:
    """Ignores trailing padding, which a batch adds."""
    start = _SIGNATURE_BYTES + LENGTH.size
    if len(sealed) > start and all(0 <= token < 2**63 for token in request.prompt):
        (length,) = LENGTH.unpack_from(sealed, _SIGNATURE_BYTES)
        signature, body = sealed[:_SIGNATURE_BYTES], sealed[start : start + length]
        if len(body) == length and hmac.compare_digest(signature, _signature(body, request)):
            return msgspec.msgpack.decode(body, type=Ticket)
    raise InvalidRequest(
        "was not issued for this prompt by this cluster. Send what the context-only request gave, "
        f"with the same prompt and adapter, and give all servers the same {SECRET_VARIABLE}.",
        param=param,
    )


def _signature(body: bytes, request: GenerateRequest) -> bytes:
    prompt, digests = array("q", request.prompt), (each.media.digest for each in request.media)
    return sign(b"ticket", body, prompt.tobytes(), request.cache_key, *digests)
