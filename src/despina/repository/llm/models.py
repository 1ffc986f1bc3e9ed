"""The two built-in models: token ids in and out, and text in and out."""

from collections import defaultdict

from despina.errors import InvalidRequest, naming_fields
from despina.generation import GenerateRequest, TokenDelta, TokenGenerator
from despina.repository.llm import signatures
from despina.repository.llm.answers import respond, text_tensors, token_tensors
from despina.repository.llm.rows import TEXT_NAMES, TOKEN_NAMES, Row, rows_of
from despina.repository.model import InferRequest, InferResponse, Model, Responses
from despina.text.batch import Batch
from despina.text.generator import MAX_BAD_WORDS, TextGenerator, TextOptions


class TokenModel(Model):
    engine: TokenGenerator

    def __init__(self, name: str, engine: TokenGenerator) -> None:
        self.config = signatures.model_config(
            name, signatures.TOKEN_INPUTS, signatures.TOKEN_OUTPUTS
        )
        self.engine = engine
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
        requests = [self._read(row, padded=len(rows) > 1) for row in rows]
        streaming = rows[0].value("streaming") and not request.unary
        echoes = [
            [] if streaming or row.value("exclude_input_in_output") else each.prompt
            for row, each in zip(rows, requests, strict=True)
        ]
        with naming_fields(TOKEN_NAMES):
            batch = Batch(len(rows), lambda row: self.engine.generate(requests[row]))
        self._running[batch] = request.id
        try:
            async for response in respond(
                batch, requests, echoes, token_tensors, unary=request.unary, streaming=streaming
            ):
                yield response
        finally:
            batch.cancel()
            del self._running[batch]

    def _read(self, row: Row, *, padded: bool) -> GenerateRequest:
        prompt = row.array("input_ids").tolist()
        if padded:
            if not 0 <= (length := row.value("input_lengths", len(prompt))) <= len(prompt):
                raise InvalidRequest(
                    f"holds {length}, but input_ids has {len(prompt)} columns.",
                    param="input_lengths",
                )
            prompt = prompt[:length]
        bias = row.array("embedding_bias")
        biased = bias.nonzero()[0]
        return row.request(
            prompt,
            TOKEN_NAMES,
            eos_token_ids=[],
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


class TextModel(Model):
    def __init__(self, name: str, llm: TextGenerator) -> None:
        self.config = signatures.model_config(name, signatures.TEXT_INPUTS, signatures.TEXT_OUTPUTS)
        self._llm = llm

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
        with batch:
            async for response in respond(
                batch, requests, echoes, text_tensors, unary=request.unary, streaming=streaming
            ):
                yield response

    async def _read(self, row: Row) -> GenerateRequest:
        (text,) = row.texts("text_input")
        return row.request(
            await self._llm.encode(text),
            TEXT_NAMES,
            self._llm.eos_token_ids,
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
