"""inference.GRPCInferenceService."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from tritonclient.grpc import service_pb2 as pb

from despina.api.kserve import descriptions
from despina.api.kserve.grpc_format import read_request, write_response
from despina.errors import DespinaError
from despina.repository.model import LONE_FINAL, InferResponse
from despina.repository.registry import Repository

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]


def handler(repository: Repository) -> grpc.GenericRpcHandler:
    # By method: the fields of its reply.
    questions: dict[str, Callable[[Any], dict[str, Any]]] = {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": repository.ready},
        "ServerMetadata": lambda _: descriptions.SERVER,
        "ModelReady": lambda m: {"ready": descriptions.model_ready(repository, m.name, m.version)},
        "ModelMetadata": lambda m: descriptions.metadata(repository, m.name, m.version),
        "ModelConfig": lambda m: {"config": repository.find(m.name, m.version).model.config},
        "ModelStatistics": lambda m: descriptions.statistics(repository, m.name, m.version),
        "RepositoryIndex": lambda m: {"models": descriptions.index(repository, m.ready)},
    }

    async def infer(message: pb.ModelInferRequest) -> pb.ModelInferResponse:
        served = repository.find(message.model_name, message.model_version)
        reply = pb.ModelInferResponse(
            model_name=served.name, model_version=served.version, id=message.id
        )
        write_response(reply, await served.infer_once(read_request(message)))
        return reply

    async def stream(
        messages: AsyncIterator[pb.ModelInferRequest], context: grpc.aio.ServicerContext
    ) -> None:
        await _Stream(repository, context).serve(messages)

    methods = {name: _unary(name, _answering(name, ask)) for name, ask in questions.items()}
    methods["ModelInfer"] = _unary("ModelInfer", infer)
    methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(
        stream, pb.ModelInferRequest.FromString, pb.ModelStreamInferResponse.SerializeToString
    )
    return grpc.method_handlers_generic_handler(_SERVICE.full_name, methods)


def _answering(name: str, ask: Callable[[Any], dict[str, Any]]) -> Callable[[Any], Awaitable[Any]]:
    async def answer(message: Any) -> Any:
        return getattr(pb, f"{name}Response")(**ask(message))

    return answer


def _unary(name: str, answer: Callable[[Any], Awaitable[Any]]) -> grpc.RpcMethodHandler:
    async def handle(message: Any, context: grpc.aio.ServicerContext) -> Any:
        try:
            return await answer(message)
        except DespinaError as error:
            await context.abort(descriptions.status_of(error)[1], str(error)[:2000])

    request, response = (getattr(pb, f"{name}{kind}") for kind in ("Request", "Response"))
    return grpc.unary_unary_rpc_method_handler(
        handle, request.FromString, response.SerializeToString
    )


class _Stream:
    """One call, whose requests run at once. While one waits for its turn to write, it merges."""

    def __init__(self, repository: Repository, context: grpc.aio.ServicerContext) -> None:
        self._repository, self._context = repository, context
        self._writing = asyncio.Lock()

    async def serve(self, messages: AsyncIterator[pb.ModelInferRequest]) -> None:
        """Until the client half-closes and all are answered. A cancelled call cancels them all."""
        try:
            async with asyncio.TaskGroup() as requests:
                async for message in messages:
                    requests.create_task(self._answer(message))
        except* grpc.aio.BaseError:
            pass  # A write found that the client has left.

    async def _answer(self, message: pb.ModelInferRequest) -> None:
        heading = {"id": message.id, "model_name": message.model_name}
        try:
            served = self._repository.find(message.model_name, message.model_version)
            request = read_request(message)
        except DespinaError as error:
            await self._write(heading, InferResponse({}, final=True, error=error))
            return
        heading["model_version"] = served.version
        wants_lone_final = request.parameters.get("triton_enable_empty_final_response")
        async with aclosing(served.infer(request)) as responses:
            async for response in responses:
                if response is not LONE_FINAL or wants_lone_final:
                    await self._write(heading, response)

    async def _write(self, heading: dict[str, str], response: InferResponse) -> None:
        message = pb.ModelStreamInferResponse(infer_response=heading)
        message.infer_response.parameters["triton_final_response"].bool_param = response.final
        if response.error:
            message.error_message = str(response.error)
        write_response(message.infer_response, response)
        async with self._writing:
            await self._context.write(message)
