"""A language model with token ids in and out, and one with text in and out."""

import asyncio
from collections import defaultdict

from tritonclient.grpc.model_config_pb2 import ModelConfig

from despina.cluster.routing import tickets
from despina.errors import InvalidRequest, Overloaded, PromptTooLong, naming_fields
from despina.protocol.generation import GenerateRequest, TokenDelta, TokenGenerator
from despina.repository.config import WIRE_TYPES
from despina.repository.llm import signatures
from despina.repository.llm.answers import respond
from despina.repository.llm.features import Features
from despina.repository.llm.outputs import renderer, text_tensors, token_tensors
from despina.repository.llm.parameters import LlmOptions
from despina.repository.llm.rows import TEXT_NAMES, TOKEN_NAMES, Row, rows_of
from despina.repository.model import InferRequest, InferResponse, Model, Responses
from despina.text.batch import Batch
from despina.text.generator import MAX_BAD_WORDS, TextGenerator, TextOptions
from despina.text.media.prompt import media_of
from despina.text.media.sources import is_url


class TokenModel(Model):
    """The `tensorrtllm` backend."""

    engine: TokenGenerator
    merges_responses = True

    def __init__(
        self, config: ModelConfig, engine: TokenGenerator, features: Features, options: LlmOptions
    ) -> None:
        self.config, self.engine, self._features, self._options = config, engine, features, options
        self._datatypes = {each.name: WIRE_TYPES[each.data_type] for each in config.output}
        self._decoupled = config.model_transaction_policy.decoupled
        self._max_queue_size = config.dynamic_batching.default_queue_policy.max_queue_size
        self._running: dict[Batch[TokenDelta], str] = {}  # With their requests' ids.

    @property
    def ready(self) -> bool:
        return self.engine.ready

    async def infer(self, request: InferRequest) -> Responses:
        request.mark_started()
        if Row(request.inputs, 0).value("stop"):  # Its other inputs are junk.
            self._stop(request.id)
            yield InferResponse({}, final=True)
            return
        rows = rows_of(request, signatures.TOKEN_INPUTS)
        phase, param = request.parameters.get("request_type", tickets.WHOLE), "context_phase_params"
        requests = [
            tickets.in_phase(
                await self._read(row, padded=len(rows) > 1),
                phase,
                row.array(param).tobytes(),
                param,
            )
            for row in rows
        ]
        self._check_mode_and_room(rows[0])
        unary, exclude = request.unary or not self._decoupled, self._options.exclude_input
        streaming = rows[0].value("streaming") and not unary
        echoes = [
            [] if streaming or row.value("exclude_input_in_output", exclude) else each.prompt
            for row, each in zip(rows, requests, strict=True)
        ]
        with naming_fields(TOKEN_NAMES):
            batch = Batch(len(rows), lambda row: self.engine.generate(requests[row]))
        self._running[batch] = request.id
        render = renderer(token_tensors, rows, self.engine.info.vocab_size, self._datatypes)
        try:
            async for response in respond(
                batch, requests, echoes, render, unary=unary, streaming=streaming
            ):
                yield response
        finally:
            batch.cancel()
            del self._running[batch]

    def _check_mode_and_room(self, first: Row) -> None:
        if first.value("streaming") and not self._decoupled:
            raise InvalidRequest(
                f"Model '{self.config.name}' cannot stream, because it is not decoupled. Set "
                "stream to false, or model_transaction_policy { decoupled: true } in its config."
            )
        if (most := self._max_queue_size) and self.engine.stats.waiting >= most:
            raise Overloaded(f"Maximum queue size of {most} has been reached. Try again later.")

    async def _read(self, row: Row, *, padded: bool) -> GenerateRequest:
        input_ids = row.array("input_ids")
        if padded:
            await asyncio.sleep(0)  # Many rows must not hold up the streams.
            if not 0 <= (length := row.value("input_lengths", len(input_ids))) <= len(input_ids):
                raise InvalidRequest(
                    f"holds {length}, but input_ids has {len(input_ids)} columns.",
                    param="input_lengths",
                )
            input_ids = input_ids[:length]
        if len(input_ids) >= (most := self.engine.info.max_seq_len):  # Before it becomes a list.
            with naming_fields(TOKEN_NAMES):
                raise PromptTooLong(len(input_ids), most)
        prompt = input_ids.tolist()
        features = await self._features.read(row)
        embedded_rows = features["embeddings"].rows if "embeddings" in features else 0
        vocab_size = self.engine.info.vocab_size + embedded_rows
        if self._options.fold_token_ids:
            prompt = [token % vocab_size for token in prompt]
        elif max(prompt, default=0) >= vocab_size:
            raise InvalidRequest(
                f"holds token id {max(prompt)}, but this model's ids are 0 to {vocab_size - 1}. "
                "For load tests with random ids, set fold_token_ids in the model's config.",
                param="input_ids",
            )
        bias = row.array("embedding_bias")
        biased = bias.nonzero()[0]
        return row.request(
            prompt,
            signatures.TOKEN_SAMPLING,
            eos_token_ids=[],
            features=features,
            logit_bias=dict(zip(biased.tolist(), bias[biased].tolist(), strict=True)),
            stop_sequences=row.words("stop_words_list"),
            bad_sequences=row.words("bad_words_list"),
        )

    def _stop(self, request_id: str) -> None:
        if not request_id:
            raise InvalidRequest("needs the id of the request to stop.", param="stop")
        for batch, its_id in self._running.items():
            if its_id == request_id:
                batch.cancel()


class BuiltInTokenModel(TokenModel):
    needs_stream = False

    def __init__(self, name: str, engine: TokenGenerator, features: Features) -> None:
        config = signatures.model_config(name, signatures.TOKEN_INPUTS, signatures.TOKEN_OUTPUTS)
        super().__init__(config, engine, features, LlmOptions())


class TextModel(Model):
    needs_stream = False

    def __init__(self, name: str, llm: TextGenerator, features: Features) -> None:
        self.config = signatures.model_config(name, signatures.TEXT_INPUTS, signatures.TEXT_OUTPUTS)
        self._llm, self._features = llm, features

    @property
    def ready(self) -> bool:
        return self._llm.tokens.ready

    async def infer(self, request: InferRequest) -> Responses:
        request.mark_started()
        rows = rows_of(request, signatures.TEXT_INPUTS)
        streaming = rows[0].value("stream") and not request.unary
        echoes = [
            [] if streaming or row.value("exclude_input_in_output") else row.texts("text_input")
            for row in rows
        ]
        options = [TextOptions(stop=row.texts("stop_words"), include_stop=True) for row in rows]
        with naming_fields(TEXT_NAMES):
            requests = [await self._read(row) for row in rows]
            batch = Batch(len(rows), lambda row: self._llm.generate(requests[row], options[row]))
        render = renderer(text_tensors, rows, self._llm.tokens.info.vocab_size, {})
        with batch:
            async for response in respond(
                batch, requests, echoes, render, unary=request.unary, streaming=streaming
            ):
                yield response

    async def _read(self, row: Row) -> GenerateRequest:
        (text,) = row.texts("text_input")
        files = filter(None, row.array("image").tolist())  # A batch pads with empty strings.
        images = [each.decode(errors="replace") if is_url(each) else each for each in files]
        prompt = await self._llm.encode(text, images)
        return row.request(
            prompt,
            signatures.TEXT_SAMPLING,
            self._llm.eos_token_ids,
            await self._features.read(row) | {"media": media_of(prompt)},
            logit_bias=await self._bias(row),
            bad_sequences=await self._llm.encode_bad_words(row.texts("bad_words")),
        )

    async def _bias(self, row: Row) -> dict[int, float]:
        words, weights = row.texts("embedding_bias_words"), row.array("embedding_bias_weights")
        if len(words) != len(weights) or len(words) > MAX_BAD_WORDS:
            raise InvalidRequest(
                f"must have one weight for each word, and up to {MAX_BAD_WORDS} words, but it has "
                f"{len(weights)} for {len(words)}.",
                param="embedding_bias_weights",
            )
        bias: dict[int, float] = defaultdict(float)
        for word, weight in zip(words, weights.tolist(), strict=True):
            for token in await self._llm.encode(word, add_special_tokens=False):
                bias[token] += weight
        return dict(bias)
