"""Requests in `triton_python_backend_utils`: answering those that arrive, and making others."""

import asyncio
import json
import logging
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from despina.python_backend import wire
from despina.python_backend.link import Link, OpenRequest, Replies
from despina.python_backend.values import (
    InferenceResponse,
    Tensor,
    TritonModelException,
    checked_parameters,
    checked_tensors,
    pack,
    pack_response,
)

FINAL = 1
SEQUENCE_START, SEQUENCE_END = 1, 2
MEMORY_CPU, MEMORY_GPU = 0, 2

logger = logging.getLogger("despina.model")


class ResponseSender:
    def __init__(self, state: OpenRequest) -> None:
        self._state = state

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        link, state = Link.current, self._state
        if flags not in (0, FINAL) or (response is None and not flags):
            raise TritonModelException(
                "send() takes a response, the flag TRITONSERVER_RESPONSE_COMPLETE_FINAL, or both."
            )
        if response is not None and not isinstance(response, InferenceResponse):
            kind = type(response).__name__
            raise TritonModelException(f"send() takes an InferenceResponse, not {kind}.")
        with link.lock:
            if state.ended:
                raise TritonModelException("This request has already had its final flag.")
            if not link.decoupled:
                if (response is None) == (state.held is None):
                    raise TritonModelException(
                        "A model that is not decoupled must send exactly one response. Set "
                        "model_transaction_policy { decoupled: true } to send more or fewer."
                    )
                response = state.held = response or state.held
                if not flags:
                    return
            link.send(answer(state, response, final=bool(flags)))

    def is_cancelled(self) -> bool:
        return self._state.cancelled

    def __del__(self) -> None:
        if not self._state.ended:
            Link.current.later(partial(_end_forgotten, self._state))


def answer(state: OpenRequest, response: InferenceResponse | None, *, final: bool) -> wire.Response:
    """The caller holds the link's lock until it has sent this."""
    link, message = Link.current, wire.Response(state.number, None)
    if response is not None:
        message = pack_response(link.transfer, state.number, response, state.wanted, final)
    if final:
        link.end(state)
    return message


def _end_forgotten(state: OpenRequest) -> None:
    link = Link.current
    with link.lock:
        if not state.ended:
            if not state.cancelled:
                logger.warning("A request was dropped without its final flag, so it ends here.")
            link.send(answer(state, state.held, final=True))


class ResponseIterator:
    """Dropping it cancels the call. Once it has run out, it starts again from the beginning."""

    def __init__(self, replies: Replies) -> None:
        self._replies, self._next, self._exhausted = replies, 0, False

    def __iter__(self) -> Self:
        if self._exhausted:
            self._next, self._exhausted = 0, False
        return self

    def __next__(self) -> InferenceResponse:
        response = self._replies.wait_for(self._next)
        if response is None:
            self._exhausted = True
            raise StopIteration
        self._next += 1
        return response

    def cancel(self) -> None:
        Link.current.cancel(self._replies)

    def __del__(self) -> None:
        if not self._replies.ended:
            Link.current.later(partial(Link.current.cancel, self._replies))


class PreferredMemory:
    def __init__(self, preferred_memory_type: int = MEMORY_GPU, preferred_device_id: int = 0):
        self._on_cpu = preferred_memory_type == MEMORY_CPU


class InferenceTrace:
    def get_context(self) -> None:
        """Nothing is traced."""


class InferenceRequest:
    _sender: ResponseSender | None = None

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] | None = None,
        requested_output_names: Iterable[str] | None = None,
        model_name: str | None = None,
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: InferenceTrace | None = None,
        parameters: wire.Parameters | None = None,
    ) -> None:
        if inputs is None or requested_output_names is None or model_name is None:
            raise TritonModelException(
                "InferenceRequest needs model_name, inputs and requested_output_names."
            )
        self._id, self._inputs = str(request_id), checked_tensors(inputs)
        self._outputs = list(map(str, requested_output_names))
        self._model, self._version = str(model_name), "" if model_version == -1 else model_version
        self._correlation_id, self._flags, self._timeout = correlation_id, flags, timeout
        self._outputs_on_cpu = preferred_memory is not None and preferred_memory._on_cpu
        self._parameters = checked_parameters(parameters)

    @classmethod
    def _arrived(
        cls, message: wire.Request, inputs: list[Tensor], state: OpenRequest, model: str
    ) -> Self:
        request = cls(message.id, 0, inputs, state.wanted, model)
        request._sender = ResponseSender(state)
        if given := message.parameters:
            request._correlation_id = given.get("sequence_id", 0)  # type: ignore[assignment]
            request._timeout = given.get("timeout", 0)  # type: ignore[assignment]
            request._flags = SEQUENCE_START * bool(given.get("sequence_start"))
            request._flags |= SEQUENCE_END * bool(given.get("sequence_end"))
            request._parameters = wire.own_parameters(given)
        return request

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def set_flags(self, flags: int) -> None:
        self._flags = flags

    def set_release_flags(self, flags: int) -> None:
        if flags != 1:
            raise TritonModelException("TRITONSERVER_REQUEST_RELEASE_RESCHEDULE is not supported.")

    def timeout(self) -> int:
        return self._timeout

    def trace(self) -> InferenceTrace:
        return InferenceTrace()

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def parameters(self) -> str:
        return json.dumps(self._parameters)

    def get_response_sender(self) -> ResponseSender:
        if self._sender is None:
            raise TritonModelException("Only a request that came to execute() can be answered.")
        return self._sender

    def is_cancelled(self) -> bool:
        return self._sender is not None and self._sender.is_cancelled()

    def exec(self, decoupled: bool = False) -> Any:
        replies = self._call(decoupled)
        return ResponseIterator(replies) if decoupled else replies.wait_for(0)

    async def async_exec(self, decoupled: bool = False) -> Any:
        replies = self._call(decoupled)
        try:
            await asyncio.shield(asyncio.wrap_future(replies.begun))
        except asyncio.CancelledError:
            Link.current.cancel(replies)
            raise
        return ResponseIterator(replies) if decoupled else replies.wait_for(0)

    def _call(self, decoupled: bool) -> Replies:
        link = Link.current
        if not link.serving:
            raise TritonModelException("Other models cannot be called in initialize or finalize.")
        reserved: wire.Parameters = {
            "sequence_id": self._correlation_id,
            "sequence_start": bool(self._flags & SEQUENCE_START),
            "sequence_end": bool(self._flags & SEQUENCE_END),
            "timeout": self._timeout,
        }
        parameters = self._parameters | {name: value for name, value in reserved.items() if value}

        def message(number: int) -> wire.Call:
            inputs = [pack(link.transfer, tensor) for tensor in self._inputs]
            request = wire.Request(number, self._id, inputs, self._outputs, parameters)
            version = str(self._version)
            return wire.Call(self._model, version, bool(decoupled), self._outputs_on_cpu, request)

        return link.call(message, streaming=bool(decoupled))
