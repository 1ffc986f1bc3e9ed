"""The `vllm` and `llmapi` backends: one prompt as text, and each response with all its samples."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec
import numpy as np
from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.errors import Cancelled, InvalidRequest, Unsupported, naming_fields
from despina.protocol.tensors import Array
from despina.python_backend.wire import own_parameters
from despina.repository.llm import signatures
from despina.repository.llm.rows import Row
from despina.repository.model import InferRequest, InferResponse, Model, Responses
from despina.system.spelling import did_you_mean, quoted
from despina.text.batch import Batch
from despina.text.completion import RequestContext, num_samples, outcome, start
from despina.text.generator import TextDelta, TextGenerator
from despina.text.options import Options, checked
from despina.text.prompts import encode_prompts

MAX_PARAMETER_BYTES = 2**20  # Of JSON, which is decoded on the event loop.


@dataclass(frozen=True)
class _Asked:
    options: Options
    context: RequestContext
    streams: bool
    echoes: bool  # The text begins with the prompt.


class _Sample:
    def __init__(self, text: str) -> None:
        self.text = text
        self.unsent: list[TextDelta] = []
        self.cumulative_logprob = 0.0
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None

    def add(self, delta: TextDelta) -> None:
        self.text += delta.text
        self.unsent.append(delta)
        self.cumulative_logprob += sum(each.value for each in delta.logprobs or ())
        self.finish_reason, self.stop_reason = outcome(delta), delta.stop_reason


class _TextBackend(Model):
    inputs: ClassVar[frozenset[str]]  # Those that it reads.
    streams_whole_text: ClassVar[bool]  # Or else each response has only what is new.

    def __init__(self, config: ModelConfig, llm: TextGenerator) -> None:
        self.config, self.engine, self._llm = config, llm.tokens, llm
        self._running: dict[Batch[TextDelta], str] = {}  # With their requests' ids.

    @property
    def ready(self) -> bool:
        return self._llm.tokens.ready

    @abstractmethod
    def _read(self, row: Row, request: InferRequest) -> _Asked: ...

    @abstractmethod
    def _details(
        self, row: Row, asked: _Asked, samples: Sequence[_Sample], num_input_tokens: int
    ) -> dict[str, Array]:
        """The outputs besides the text. Each is sent if its `return_` input asks for it."""

    async def infer(self, request: InferRequest) -> Responses:
        request.mark_started()
        given = {name: each.reshape(1, -1) for name, each in request.inputs.items() if each.size}
        if unread := given.keys() - self.inputs:
            raise Unsupported(f"{min(unread)} is not supported. Leave it out.")
        asked = self._read(row := Row(given, 0), request)
        if len(texts := row.texts("text_input")) != 1:
            raise InvalidRequest("must hold exactly one prompt.", param="text_input")
        with naming_fields({"prompt": "text_input"}):
            images = [f"data:;base64,{each}" for each in row.texts("image")]
            prompts = await encode_prompts(self._llm, texts, asked.options, images)
            _, batch = await start(self._llm, prompts, asked.options, asked.context)
        samples = [_Sample(texts[0] * asked.echoes) for _ in range(num_samples(asked.options))]
        self._running[batch], num_open = request.id, len(samples)
        try:
            async for _, delta in batch:
                samples[delta.sample].add(delta)
                num_open -= delta.finish_reason is not None
                if not num_open or (asked.streams and not request.unary):
                    yield InferResponse(self._take(row, asked, samples, prompts[0]), not num_open)
            if num_open:
                raise Cancelled("Request cancelled by client.")
        finally:
            batch.cancel()
            del self._running[batch]

    def _take(
        self, row: Row, asked: _Asked, samples: list[_Sample], prompt: list[int]
    ) -> dict[str, Array]:
        outputs = {"text_output": _strings([each.text for each in samples])}
        details = self._details(row, asked, samples, len(prompt))
        outputs |= {name: each for name, each in details.items() if row.value(f"return_{name}")}
        for each in samples:
            each.text, each.unsent = each.text * self.streams_whole_text, []
        return outputs


class VllmModel(_TextBackend):
    inputs = frozenset(signatures.VLLM_INPUTS.keys() - signatures.VLLM_LACKING.keys())
    streams_whole_text = False

    def _read(self, row: Row, request: InferRequest) -> _Asked:
        streams = bool(row.value("stream"))
        if (echoes := not row.value("exclude_input_in_output", streams)) and streams:
            raise InvalidRequest("must be true when streaming.", param="exclude_input_in_output")
        fields: dict[str, Any] = own_parameters(request.parameters)
        if row.has("sampling_parameters"):
            fields = _json_object(row.value("sampling_parameters"), "sampling_parameters")
        for name in ("guided_decoding", "structured_outputs"):  # A parameter holds no object.
            if (value := fields.pop(name, None)) is not None:
                is_text = isinstance(value, str)
                fields["structured_outputs"] = _json_object(value, name) if is_text else value
        fields.pop("spaces_between_special_tokens", None)  # It concerns slow tokenizers alone.
        options: Any = checked({"max_tokens": 16} | fields, _VllmOptions)
        adapters, name = self._llm.adapters, options.pop("lora_name", None)
        if name is not None and name not in adapters:
            advice = did_you_mean(name, adapters) or " Add it to multi_lora.json."
            raise InvalidRequest(f"{quoted(name)} is not loaded.{advice}", param="lora_name")
        context = RequestContext(logprobs=options.pop("logprobs", None), adapter=adapters.get(name))
        return _Asked(options, context, streams, echoes)

    def _details(
        self, row: Row, asked: _Asked, samples: Sequence[_Sample], num_input_tokens: int
    ) -> dict[str, Array]:
        """As in vLLM, there are log-probabilities only with the sampling parameter `logprobs`."""
        has_logprobs = asked.context.logprobs is not None
        sums = [each.cumulative_logprob if has_logprobs else np.nan for each in samples]
        counts = [sum(len(delta.token_ids) for delta in each.unsent) for each in samples]
        return {
            "finish_reason": _strings([each.finish_reason for each in samples]),
            "cumulative_logprob": np.array(sums, np.float32),
            "logprobs": _strings([self._logprobs(x) if has_logprobs else "null" for x in samples]),
            "num_input_tokens": np.array([num_input_tokens], np.uint32),
            "num_output_tokens": np.array(counts, np.uint32),
        }

    def _logprobs(self, sample: _Sample) -> str:
        """For each new token, it and its alternatives by id. Only the best have a rank."""
        positions, label = [], self._llm.tokenizer.vocabulary.label
        for delta in sample.unsent:
            for token_id, each in zip(delta.token_ids, delta.logprobs or (), strict=True):
                ranked: dict[int, tuple[float, int | None]] = {token_id: (each.value, None)}
                ranked |= {x: (value, rank) for rank, (x, value) in enumerate(each.top, 1)}
                positions.append(
                    {
                        x: {"logprob": value, "rank": rank, "decoded_token": label(x)}
                        for x, (value, rank) in ranked.items()
                    }
                )
        return msgspec.json.encode(positions).decode()


class _VllmOptions(Options, total=False):
    logprobs: int | None
    lora_name: str | None


class LlmApiModel(_TextBackend):
    inputs = frozenset(signatures.LLMAPI_INPUTS)
    streams_whole_text = True

    def _read(self, row: Row, request: InferRequest) -> _Asked:
        if row.value("stop"):
            self._stop(request.id)
        if (streams := bool(row.value("streaming"))) and not self.needs_stream:
            raise InvalidRequest("needs decoupled: true in model.yaml.", param="streaming")
        if row.value("sampling_param_return_perf_metrics"):
            raise Unsupported("sampling_param_return_perf_metrics is not supported. Leave it out.")
        fields = {name: row.value(f"sampling_param_{name}") for name in signatures.LLMAPI_SAMPLING}
        fields = {name: value for name, value in fields.items() if value is not None}
        if not fields.keys() & {"temperature", "top_k", "top_p"}:
            fields["temperature"] = 0
        defaults = {"max_tokens": 32, "stop": row.texts("sampling_param_stop")}
        context = RequestContext(logprobs=0 if row.value("return_cumulative_logprob") else None)
        echoes = not (streams or row.value("sampling_param_exclude_input_from_output"))
        return _Asked(checked(defaults | fields, Options), context, streams, echoes)

    def _details(
        self, row: Row, asked: _Asked, samples: Sequence[_Sample], num_input_tokens: int
    ) -> dict[str, Array]:
        return {
            "finish_reason": _strings([each.finish_reason for each in samples]),
            "stop_reason": _strings([each.stop_reason for each in samples]),
            "cumulative_logprob": np.array([x.cumulative_logprob for x in samples], np.float32),
        }

    def _stop(self, request_id: str) -> None:
        """As in TensorRT-LLM, the request to stop is itself answered as cancelled."""
        if not request_id:
            raise InvalidRequest("needs the id of the request to stop.", param="stop")
        for batch, its_id in self._running.items():
            if its_id == request_id:
                batch.cancel()
        raise Cancelled("Request cancelled by client.")


TEXT_BACKENDS: Mapping[str, type[VllmModel | LlmApiModel]] = {
    "vllm": VllmModel,
    "llmapi": LlmApiModel,
}


def _strings(values: Sequence[object]) -> Array:
    """`None` becomes "None", as both backends write it."""
    return np.array([str(each).encode() for each in values], object)


def _json_object(text: bytes | str, name: str) -> dict[str, Any]:
    if len(text) > MAX_PARAMETER_BYTES:
        raise InvalidRequest(f"may have up to {MAX_PARAMETER_BYTES} bytes.", param=name)
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"must be a JSON object: {error}.", param=name) from None
