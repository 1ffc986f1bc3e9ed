"""inference.GRPCInferenceService."""

import asyncio
import inspect
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2 as pb

from despina.api import request_log
from despina.api.errors import client_message
from despina.api.grpc.calls import Call, Method
from despina.api.kserve import descriptions
from despina.api.kserve.descriptions import Service
from despina.api.kserve.grpc_format import Exchange, read_parameters
from despina.api.kserve.grpc_parsing import field_prefix, parsed, parsed_inference
from despina.api.limits import Reservation
from despina.errors import DespinaError
from despina.repository.model import LONE_FINAL
from despina.system import tracing
from despina.system.spelling import quoted

NAME = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name
HEALTH = {f"/{NAME}/Server{each}".encode() for each in ("Live", "Ready")}


def methods(service: Service) -> dict[bytes, Method]:
    repository, regions = service.repository, service.regions
    # By method: the fields of its reply, if it has any, or what to await.
    questions: dict[str, Callable[[Any], Any]] = {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": repository.ready},
        "ServerMetadata": lambda _: service.metadata(),
        "ModelReady": lambda m: {"ready": repository.is_ready(m.name, m.version)},
        "ModelMetadata": lambda m: descriptions.metadata(repository, m.name, m.version),
        "ModelConfig": lambda m: {"config": repository.find(m.name, m.version).model.config},
        "ModelStatistics": lambda m: descriptions.statistics(repository, m.name, m.version),
        "RepositoryIndex": lambda m: {"models": descriptions.index(repository, m.ready)},
        "RepositoryModelLoad": lambda m: service.load(m.model_name, read_parameters(m.parameters)),
        "RepositoryModelUnload": lambda m: service.unload(
            m.model_name, read_parameters(m.parameters)
        ),
        "SystemSharedMemoryRegister": lambda m: regions.register(
            m.name, m.key, m.offset, m.byte_size
        ),
        "SystemSharedMemoryUnregister": lambda m: regions.unregister(m.name),
        "SystemSharedMemoryStatus": lambda m: {
            "regions": {each["name"]: each for each in regions.status(m.name)}
        },
        "CudaSharedMemoryRegister": lambda _: service.refuse_cuda_memory(),
        "CudaSharedMemoryUnregister": lambda _: None,
        "CudaSharedMemoryStatus": lambda _: None,
    }
    by_name: dict[str, Method] = {
        name: partial(_answer, name, ask) for name, ask in questions.items()
    }
    by_name["ModelInfer"] = partial(_infer, service)
    by_name["ModelStreamInfer"] = lambda call: _Stream(service, call).serve()
    for name in ("ModelInfer", "ModelStreamInfer") if tracing.is_on() else ():
        by_name[name] = partial(_traced, f"{NAME}/{name}", by_name[name])
    return {f"/{NAME}/{name}".encode(): method for name, method in by_name.items()}


async def _traced(name: str, method: Method, call: Call) -> None:
    headers = {key.decode("latin-1"): x.decode("latin-1") for key, x in call.headers.items()}
    with tracing.request_span(name, headers):
        await method(call)


async def _answer(name: str, ask: Callable[[Any], Any], call: Call) -> None:
    fields = ask(parsed(getattr(pb, f"{name}Request"), await call.read()))
    fields = await fields if inspect.isawaitable(fields) else fields
    call.send(getattr(pb, f"{name}Response")(**fields or {}).SerializeToString())


async def _infer(service: Service, call: Call) -> None:
    message, raw = parsed_inference(data := await call.read())
    if message.id:
        request_log.set_id(message.id)
    served = service.repository.admit(message.model_name, message.model_version)
    served.require_unary()
    exchange = Exchange(service.regions)
    reply = pb.ModelInferResponse(
        model_name=served.name, model_version=served.version, id=message.id
    )
    with Reservation() as reservation:
        reservation.add(len(data or b""))
        request = service.log_prompt(await exchange.read(message, raw))
        further = await exchange.write(reply, await served.infer_once(request))
    call.send(reply.SerializeToString(), *further)


class _Stream:
    """One call, whose requests run at once. While the client has no room, their tokens merge."""

    def __init__(self, service: Service, call: Call) -> None:
        self._service, self._call = service, call
        self._error_ends_call = call.headers.get(b"triton_grpc_error", b"").lower() == b"true"
        # Large tensors are converted in threads. Small ones must not overtake them meanwhile.
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()

    async def serve(self) -> None:
        """Until the client half-closes and all are answered. A cancelled call cancels them all."""
        try:
            async with asyncio.TaskGroup() as requests:
                while (data := await self._call.read()) is not None:
                    requests.create_task(self._answer(*parsed_inference(data), len(data)))
                    del data  # Or an idle stream would keep its last message.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _answer(
        self, message: pb.ModelInferRequest, raw: Sequence[bytes | memoryview], num_bytes: int
    ) -> None:
        heading = {"id": message.id, "model_name": message.model_name}
        request_log.set_id(message.id)
        status, began, reservation = "CANCELLED", time.monotonic(), Reservation()
        try:
            reservation.add(num_bytes)
            served = self._service.repository.admit(message.model_name, message.model_version)
            heading["model_version"] = served.version
            exchange = Exchange(self._service.regions)
            async with self._reading:
                request = await exchange.read(message, raw)
            wants_lone_final = request.parameters.get("triton_enable_empty_final_response")
            # Messages that are joined merge, so what all replies share is encoded once.
            openings = [
                _stream_reply(heading, final).SerializeToString() for final in (False, True)
            ]
            async with aclosing(served.infer(self._service.log_prompt(request))) as responses:
                async for response in responses:
                    if response.final:
                        status = response.error.code if response.error else "OK"
                    if response.error:
                        self._send_error(heading, response.error, response.final)
                    elif response is not LONE_FINAL or wants_lone_final:
                        reply = pb.ModelStreamInferResponse()
                        async with self._writing:
                            further = await exchange.write(reply.infer_response, response)
                        if further:
                            size = sum(map(len, further))
                            further.insert(0, field_prefix(reply.INFER_RESPONSE_FIELD_NUMBER, size))
                        opening = openings[response.final] + reply.SerializeToString()
                        self._call.send(opening, *further)
                    await self._call.drain()
        except DespinaError as error:
            status = error.code
            self._send_error(heading, error, final=True)
        finally:
            reservation.resize(0)
            if self._service.settings.log_requests:
                request_log.log_end(f"stream {quoted(message.model_name)}", status, began)

    def _send_error(self, heading: dict[str, str], error: DespinaError, final: bool) -> None:
        if self._error_ends_call:
            raise error
        reply = _stream_reply(heading, final)
        reply.error_message = client_message(error) or error.code
        self._call.send(reply.SerializeToString())


def _stream_reply(heading: dict[str, str], final: bool) -> pb.ModelStreamInferResponse:
    reply = pb.ModelStreamInferResponse(infer_response=heading)
    reply.infer_response.parameters["triton_final_response"].bool_param = final
    return reply
