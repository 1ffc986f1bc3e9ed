"""A language model behind KServe's gRPC service, with TensorRT-LLM's tensor names."""

import struct
import time
from array import array
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import triton_to_np_dtype

from despina.bench.plan import Address, BenchError
from despina.bench.target import (
    CONNECT_TIMEOUT_S,
    CountedBy,
    Prompt,
    Reply,
    RequestFailed,
    Route,
    Target,
)

# In order of preference: the first counts its tokens exactly.
_USUAL_MODELS = ("tensorrt_llm", "ensemble", "tensorrt_llm_bls")
_ID_TENSORS = {"input_ids", "request_output_len", "output_ids", "sequence_length"}
_TEXT_TENSORS = {"text_input", "max_tokens", "text_output"}
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class _Service:
    def __init__(self, channel: grpc.aio.Channel, api_key: str | None) -> None:
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self._headers = [("authorization", f"Bearer {api_key}")] if api_key else None
        # On the wire this is a stream that is half-closed after one request, and it costs less.
        self._stream_infer = channel.unary_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            request_serializer=service_pb2.ModelInferRequest.SerializeToString,
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )

    async def ask(self, method: str, **fields: Any) -> Any:
        request = getattr(service_pb2, f"{method}Request")(**fields)
        call = getattr(self._stub, method)
        return await call(request, metadata=self._headers, timeout=CONNECT_TIMEOUT_S)

    async def infer(
        self, request: Any, on_response: Callable[[Any], None], *, decoupled: bool
    ) -> None:
        method = self._stream_infer if decoupled else self._stub.ModelInfer
        call = method(request, metadata=self._headers)
        try:
            if not decoupled:
                return on_response(await call)
            async for message in call:
                if message.error_message:
                    raise RequestFailed(f"error in the stream: {message.error_message}")
                on_response(message.infer_response)
        except grpc.aio.AioRpcError as error:
            raise RequestFailed(_describe(error)) from None
        finally:
            call.cancel()


@asynccontextmanager
async def connect(
    address: Address, *, model: str | None, api_key: str | None
) -> AsyncIterator[Target]:
    name = f"dns:///{address.authority}"
    if address.scheme == "grpcs":
        channel = grpc.aio.secure_channel(name, grpc.ssl_channel_credentials(), _CHANNEL_OPTIONS)
    else:
        channel = grpc.aio.insecure_channel(name, _CHANNEL_OPTIONS)
    async with channel:
        service = _Service(channel, api_key)
        try:
            await service.ask("ServerMetadata")
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
                raise BenchError(f"{_describe(error)}. Give a valid --api-key.") from None
            raise BenchError(
                f"Cannot reach {address}: {_describe(error)}. Check that the server is running "
                "and that this is its KServe gRPC port; an HTTP port needs http://."
            ) from None
        try:
            target = await _choose_model(service, model)
        except grpc.aio.AioRpcError as error:
            raise BenchError(f"{_describe(error)}. Name a loaded model with --model.") from None
        yield target


async def _choose_model(service: _Service, model: str | None) -> Target:
    if model:
        names = [model]
    else:
        index = await service.ask("RepositoryIndex", ready=True)
        names = list(dict.fromkeys(each.name for each in index.models))
    fitting: dict[str, tuple[type[_IdTarget | _TextTarget], Any]] = {}
    for name in names:
        metadata = await service.ask("ModelMetadata", name=name)
        tensors = {tensor.name for tensor in (*metadata.inputs, *metadata.outputs)}
        if tensors >= _ID_TENSORS:
            fitting[name] = _IdTarget, metadata
        elif tensors >= _TEXT_TENSORS:
            fitting[name] = _TextTarget, metadata
    if not fitting:
        raise BenchError(
            f"Found no model with the tensors for ids ({', '.join(sorted(_ID_TENSORS))}) or text "
            f"({', '.join(sorted(_TEXT_TENSORS))}). Looked at: "
            f"{', '.join(names[:20]) or 'nothing, as none is loaded'}. Name one with --model."
        )
    chosen = [name for name in _USUAL_MODELS if name in fitting][:1] or list(fitting)
    if len(chosen) > 1:
        raise BenchError(f"The server has {', '.join(chosen)}. Name the one to load with --model.")
    kind, metadata = fitting[chosen[0]]
    config = (await service.ask("ModelConfig", name=chosen[0])).config
    return kind(service, metadata, config.model_transaction_policy.decoupled)


class _TensorTarget:
    route: Route = "grpc"

    def __init__(self, service: _Service, metadata: Any, decoupled: bool) -> None:
        self.model: str = metadata.name
        self.warnings: list[str] = []
        self._service = service
        self._decoupled = decoupled
        self._inputs = {tensor.name: tensor for tensor in metadata.inputs}
        self._outputs = {tensor.name for tensor in metadata.outputs}
        self.streaming = decoupled and not self._inputs.keys().isdisjoint(("stream", "streaming"))

    async def _infer(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        on_response: Callable[[Any], None],
    ) -> None:
        """Send those of `inputs` that the model declares, each as one row of its type and rank."""
        request = service_pb2.ModelInferRequest(
            model_name=self.model, outputs=[{"name": name} for name in outputs]
        )
        common = {"stream": self.streaming, "streaming": self.streaming}
        for name, value in {**common, "exclude_input_in_output": True, **inputs}.items():
            if (declared := self._inputs.get(name)) is None:
                continue
            if isinstance(value, str):
                size, raw = 1, struct.pack("<I", len(text := value.encode())) + text
            else:
                values = np.array(value).astype(triton_to_np_dtype(declared.datatype))
                size, raw = values.size, values.tobytes()
            shape = [*[1] * (len(declared.shape) - 1), size]
            request.inputs.add(name=name, datatype=declared.datatype, shape=shape)
            request.raw_input_contents.append(raw)
        await self._service.infer(request, on_response, decoupled=self._decoupled)


class _IdTarget(_TensorTarget):
    takes_ids = True
    counted_by: CountedBy = "ids"

    async def warm_up(self, prompt: Prompt, output_tokens: int) -> None:
        await self.generate(prompt, min(2, output_tokens))

    async def generate(self, prompt: Prompt, output_tokens: int) -> Reply:
        chunk_times, lengths = array("d"), []
        # Without that input, the model's config decides whether a whole reply repeats the prompt.
        may_echo = not self.streaming and "exclude_input_in_output" not in self._inputs

        def on_response(response: Any) -> None:
            if not (raw_length := _output(response, "sequence_length")):
                return
            length = int.from_bytes(raw_length, "little")
            if may_echo and _output(response, "output_ids").startswith(np.int32(prompt).tobytes()):  # type: ignore[arg-type]
                length -= len(prompt)
            lengths.append(length)
            if length and self.streaming:
                chunk_times.append(time.perf_counter())

        # With no `end_id`, nothing but the length ends the reply.
        inputs = {
            "input_ids": prompt,
            "input_lengths": len(prompt),
            "request_output_len": output_tokens,
        }
        await self._infer(inputs, ("output_ids", "sequence_length"), on_response)
        if not lengths:
            raise RequestFailed("the reply held no sequence_length")
        return Reply(chunk_times, len(prompt), sum(lengths))


class _TextTarget(_TensorTarget):
    """Text does not tell how many tokens it was, so the length is forced."""

    takes_ids = False
    counted_by: CountedBy = "forced_length"

    async def warm_up(self, prompt: Prompt, output_tokens: int) -> None:
        """Check that forcing works, by asking once for a log-probability per token."""
        if self._inputs.keys().isdisjoint(("min_length", "min_tokens")):
            raise BenchError(
                f"{self.model} has no min_length input, so its tokens cannot be counted. "
                "Name the model that takes ids (usually tensorrt_llm) with --model."
            )
        if "return_log_probs" not in self._inputs or "output_log_probs" not in self._outputs:
            await self.generate(prompt, min(2, output_tokens))
            self.warnings.append(
                f"Each reply counts as --output-tokens, and {self.model} gives no way to check "
                "that. It is too many if a reply met the model's maximum length first."
            )
            return
        responses: list[Any] = []
        whole_reply = {"stream": False, "streaming": False, "return_log_probs": True}
        inputs = self._forced(prompt, output_tokens) | whole_reply
        await self._infer(inputs, ("text_output", "output_log_probs"), responses.append)
        length = sum(
            tensor.shape[-1]
            for response in responses
            for tensor in response.outputs
            if tensor.name == "output_log_probs"
        )
        if length < output_tokens:
            raise BenchError(
                f"{self.model} gave {length} of the {output_tokens} tokens asked for, so its "
                "replies cannot be counted. Lower --prompt-tokens or --output-tokens, so that they "
                "fit in the model's maximum length."
            )

    async def generate(self, prompt: Prompt, output_tokens: int) -> Reply:
        chunk_times, answered = array("d"), False

        def on_response(response: Any) -> None:
            nonlocal answered
            raw_text = _output(response, "text_output")  # Four bytes of length, then the text.
            answered |= bool(raw_text)
            if len(raw_text) > 4 and self.streaming:
                chunk_times.append(time.perf_counter())

        await self._infer(self._forced(prompt, output_tokens), ("text_output",), on_response)
        if not answered:
            raise RequestFailed("the reply held no text_output")
        return Reply(chunk_times, None, output_tokens)

    def _forced(self, prompt: Prompt, num_tokens: int) -> dict[str, Any]:
        minimum = "min_length" if "min_length" in self._inputs else "min_tokens"
        return {"text_input": prompt, "max_tokens": num_tokens, minimum: num_tokens}


def _output(response: Any, name: str) -> bytes:
    """The raw contents of a response's tensor; empty if it has none of that name."""
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=False):
        if tensor.name == name:
            return bytes(raw)
    return b""


def _describe(error: grpc.aio.AioRpcError) -> str:
    return f"gRPC {error.code().name}: {error.details()}"
