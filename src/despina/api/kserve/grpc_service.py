"""inference.GRPCInferenceService."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb

from despina.api.kserve import descriptions
from despina.api.kserve.descriptions import Site
from despina.api.kserve.grpc_format import Exchange, read_parameters
from despina.errors import DespinaError
from despina.repository.model import LONE_FINAL

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def handler(site: Site) -> grpc.GenericRpcHandler:
    repository, regions = site.repository, site.regions
    # By method: the fields of its reply, if it has any, or what to await.
    questions: dict[str, Callable[[Any], Any]] = {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": repository.ready},
        "ServerMetadata": lambda _: site.metadata(),
        "ModelReady": lambda m: {"ready": repository.is_ready(m.name, m.version)},
        "ModelMetadata": lambda m: descriptions.metadata(repository, m.name, m.version),
        "ModelConfig": lambda m: {"config": repository.find(m.name, m.version).model.config},
        "ModelStatistics": lambda m: descriptions.statistics(repository, m.name, m.version),
        "RepositoryIndex": lambda m: {"models": descriptions.index(repository, m.ready)},
        "RepositoryModelLoad": lambda m: site.load(m.model_name, read_parameters(m.parameters)),
        "RepositoryModelUnload": lambda m: site.unload(m.model_name, read_parameters(m.parameters)),
        "SystemSharedMemoryRegister": lambda m: regions.register(
            m.name, m.key, m.offset, m.byte_size
        ),
        "SystemSharedMemoryUnregister": lambda m: regions.unregister(m.name),
        "SystemSharedMemoryStatus": lambda m: {
            "regions": {each["name"]: each for each in regions.status(m.name)}
        },
    }

    async def infer(message: pb.ModelInferRequest) -> pb.ModelInferResponse:
        served = repository.admit(message.model_name, message.model_version)
        served.require_unary()
        exchange = Exchange(message, regions)
        reply = pb.ModelInferResponse(
            model_name=served.name, model_version=served.version, id=message.id
        )
        exchange.write(reply, await served.infer_once(exchange.request))
        return reply

    async def stream(
        messages: AsyncIterator[pb.ModelInferRequest], context: grpc.aio.ServicerContext
    ) -> None:
        await _Stream(site, context).serve(messages)

    methods = {name: _unary(name, _answering(name, ask)) for name, ask in questions.items()}
    methods["ModelInfer"] = _unary("ModelInfer", infer)
    methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
        stream, pb.ModelInferRequest.FromString, pb.ModelStreamInferResponse.SerializeToString
    )
    return grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)


def _answering(name: str, ask: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    async def answer(message: Any) -> Any:
        if inspect.isawaitable(fields := ask(message)):
            fields = await fields
        return getattr(pb, f"{name}Response")(**fields or {})

    return answer


def _unary(name: str, answer: Callable[[Any], Awaitable[Any]]) -> grpc.RpcMethodHandler:
    async def handle(message: Any, context: grpc.aio.ServicerContext) -> Any:
        try:
            return await answer(message)
        except DespinaError as error:
            await _abort(context, error)

    request, response = (getattr(pb, f"{name}{kind}") for kind in ("Request", "Response"))
    return grpc.unary_unary_rpc_method_handler(
        handle, request.FromString, response.SerializeToString
    )


async def _abort(context: grpc.aio.ServicerContext, error: DespinaError) -> None:
    # The message travels in a header, and clients refuse large ones.
    await context.abort(descriptions.grpc_status(error), str(error)[:2000])


class _Stream:
    """One call, whose requests run at once. While one waits for its turn to write, it merges."""

    def __init__(self, site: Site, context: grpc.aio.ServicerContext) -> None:
        self._site, self._context = site, context
        self._writing = asyncio.Lock()
        headers = dict(context.invocation_metadata() or ())
        self._error_ends_call = str(headers.get("triton_grpc_error")).lower() == "true"

    async def serve(self, messages: AsyncIterator[pb.ModelInferRequest]) -> None:
        """Until the client half-closes and all are answered. A cancelled call cancels them all."""
        failure = None
        try:
            async with asyncio.TaskGroup() as requests:
                async for message in messages:
                    requests.create_task(self._answer(message))
        except* DespinaError as errors:
            failure = errors.exceptions[0]
        except* grpc.aio.BaseError:
            pass  # A write found that the client has left.
        if isinstance(failure, DespinaError):
            await _abort(self._context, failure)

    async def _answer(self, message: pb.ModelInferRequest) -> None:
        heading = {"id": message.id, "model_name": message.model_name}
        try:
            served = self._site.repository.admit(message.model_name, message.model_version)
            heading["model_version"] = served.version
            exchange = Exchange(message, self._site.regions)
            wants_lone_final = exchange.request.parameters.get("triton_enable_empty_final_response")
            async with aclosing(served.infer(exchange.request)) as responses:
                async for response in responses:
                    if response.error:
                        await self._write_error(heading, response.error, response.final)
                    elif response is not LONE_FINAL or wants_lone_final:
                        reply = _stream_reply(heading, response.final)
                        exchange.write(reply.infer_response, response)
                        async with self._writing:
                            await self._context.write(reply)
        except DespinaError as error:
            await self._write_error(heading, error, final=True)

    async def _write_error(self, heading: dict[str, str], error: DespinaError, final: bool) -> None:
        reply = _stream_reply(heading, final)
        reply.error_message = str(error) or error.code
        async with self._writing:
            if self._error_ends_call:
                raise error
            await self._context.write(reply)


def _stream_reply(heading: dict[str, str], final: bool) -> pb.ModelStreamInferResponse:
    reply = pb.ModelStreamInferResponse(infer_response=heading)
    reply.infer_response.parameters["triton_final_response"].bool_param = final
    return reply
