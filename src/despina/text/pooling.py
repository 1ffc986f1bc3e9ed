"""Embeddings and scores: from texts to the engine's requests, and from its vectors to results."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from despina.errors import InvalidRequest, PromptTooLong
from despina.protocol.generation import GenerateRequest, PoolingInfo, Sampling
from despina.protocol.validation import check_ids
from despina.system.spelling import quoted
from despina.text.batch import naming_row
from despina.text.generator import TextGenerator
from despina.text.options import scheduling_fields
from despina.text.prompts import Prompt

_INPUTS_AT_ONCE = 64  # That are tokenised or submitted between two turns of the event loop.
_ONE_STEP = Sampling(max_tokens=1)


class PoolingOptions(TypedDict, total=False):
    truncate_prompt_tokens: int | None  # -1 is the model's length.
    priority: int | None
    cache_salt: str | None


class EmbedOptions(PoolingOptions, total=False):
    dimensions: int | None
    prompt_name: str | None


class Pooled(NamedTuple):
    values: NDArray[np.float32]  # [input, dimension] of embeddings, or [pair] of scores.
    num_tokens: int


async def embed(llm: TextGenerator, inputs: Sequence[Prompt], options: EmbedOptions) -> Pooled:
    pooling = _pooling_of(llm)
    if pooling.scoring:
        raise InvalidRequest(
            "This model is a cross-encoder, with no embeddings. Use rerank, or send a query."
        )
    name, size = options.get("prompt_name"), options.get("dimensions", pooling.width)
    if name is not None and name not in pooling.prompts:
        known = ", ".join(pooling.prompts) or "none"
        raise InvalidRequest(f"is {quoted(name)}, but the model has {known}.", param="prompt_name")
    if size is None or not 1 <= size <= pooling.width:
        raise InvalidRequest(f"must be from 1 to {pooling.width}.", param="dimensions")
    reader = _Reader(llm, options)
    parts = await reader.tokenised(inputs, pooling.prompts.get(name or "", pooling.default_prompt))
    prompts = []
    for row, (given, token_ids) in enumerate(zip(inputs, parts, strict=True)):
        with naming_row(row, len(inputs)):
            prompts.append(reader.framed([token_ids], add_special_tokens=isinstance(given, str)))
    vectors, num_tokens = await _run(llm, prompts, options)
    return Pooled(_unit(vectors[:, :size]) if pooling.normalises else vectors[:, :size], num_tokens)


async def score(
    llm: TextGenerator,
    queries: Sequence[str],
    documents: Sequence[str],
    options: PoolingOptions,
    max_document_tokens: int | None = None,
) -> Pooled:
    """One query for all documents, or one for each. An embedder gives the cosine."""
    pooling, reader = _pooling_of(llm), _Reader(llm, options)
    if len(queries) not in (1, len(documents)):
        raise InvalidRequest(f"Give one query, or one for each of the {len(documents)} documents.")
    default = pooling.default_prompt
    firsts = await reader.tokenised(queries, pooling.prompts.get("query", default))
    seconds = await reader.tokenised(
        documents, "" if pooling.scoring else pooling.prompts.get("document", default)
    )
    seconds = [each[:max_document_tokens] for each in seconds]
    prompts = [] if pooling.scoring else [reader.framed([each]) for each in firsts]
    for row, second in enumerate(seconds):
        with naming_row(row, len(seconds)):
            first = [firsts[row % len(firsts)]] if pooling.scoring else []
            prompts.append(reader.framed([*first, second]))
    vectors, num_tokens = await _run(llm, prompts, options)
    if not pooling.scoring:
        asked, found = np.split(_unit(vectors), [len(firsts)])
        return Pooled((asked * found).sum(1), num_tokens)
    logits = vectors[:, 0]
    is_logit = pooling.scoring == "logit"
    return Pooled(logits if is_logit else np.exp(-np.logaddexp(0, -logits)), num_tokens)


def _pooling_of(llm: TextGenerator) -> PoolingInfo:
    if not (pooling := llm.tokens.info.pooling):
        raise InvalidRequest(
            "This model generates text, and gives no embeddings or scores. Serve an embedder or a "
            "cross-encoder, or start it with --runner pooling."
        )
    return pooling


class _Reader:
    def __init__(self, llm: TextGenerator, options: PoolingOptions) -> None:
        self._tokenizer, self._pooling, info = llm.tokenizer, _pooling_of(llm), llm.tokens.info
        self._vocab_size = info.vocab_size // self._pooling.num_segments
        asked, self._limit = options.get("truncate_prompt_tokens"), info.max_seq_len
        if asked not in (None, -1) and not 1 <= (asked or 0) <= self._limit:
            raise InvalidRequest(
                f"must be from 1 to {self._limit}, or -1, not {asked}.",
                param="truncate_prompt_tokens",
            )
        self._truncates = asked is not None
        self._limit = asked if asked and asked > 0 else self._limit

    async def tokenised(self, inputs: Sequence[Prompt], prefix: str) -> list[list[int]]:
        """With no special tokens. Of a long text, only enough to pass the limit."""
        texts, encoded = [prefix + each for each in inputs if isinstance(each, str)], []
        texts = [each.lower() for each in texts] if self._pooling.lower_case else texts
        for start in range(0, len(texts), _INPUTS_AT_ONCE):
            some = texts[start : start + _INPUTS_AT_ONCE]
            encoded += await self._tokenizer.encode_beginnings(some, self._limit)
        for each in inputs:
            check_ids("prompt", () if isinstance(each, str) else each, self._vocab_size)
        remaining = iter(encoded)
        return [next(remaining) if isinstance(each, str) else each for each in inputs]

    def framed(self, parts: list[list[int]], *, add_special_tokens: bool = True) -> list[int]:
        """A text or a pair, with the special tokens and the segments that its tokenizer gives."""
        frame = self._tokenizer.frame(len(parts)) if add_special_tokens else [(0, 0, 0)]
        num_special = sum(part is None for part, _, _ in frame)
        if (length := num_special + sum(map(len, parts))) > self._limit:
            if not self._truncates or num_special >= self._limit:
                raise PromptTooLong(length, self._limit, can_truncate=True)
            parts = _truncated(parts, self._limit - num_special)
        prompt: list[int] = []
        for part, tokens in groupby(frame, lambda each: each[0]):
            for _, token_id, segment in tokens if part is None else [next(tokens)]:
                own = [token_id] if part is None else parts[part]
                offset = self._vocab_size * min(segment, self._pooling.num_segments - 1)
                prompt += [each + offset for each in own] if offset else own
        return prompt


def _truncated(parts: list[list[int]], room: int) -> list[list[int]]:
    """As the tokenizer would: the longer of a pair loses its end first."""
    if len(parts) == 1:
        return [parts[0][:room]]
    first, second = parts
    if len(first) > len(second):
        return _truncated([second, first], room)[::-1]
    return [kept := first[: room // 2], second[: room - len(kept)]]


async def _run(llm: TextGenerator, prompts: list[list[int]], options: PoolingOptions) -> Pooled:
    scheduling, generations = scheduling_fields(options), []
    with ExitStack() as cancelling:
        for row, prompt in enumerate(prompts):
            if row and not row % _INPUTS_AT_ONCE:
                await asyncio.sleep(0)
            with naming_row(row, len(prompts)):
                request = GenerateRequest(prompt, _ONE_STEP, pools=True, **scheduling)
                generations.append(llm.tokens.generate(request))
            cancelling.callback(generations[-1].cancel)
        rows = [(await anext(each)).pooled for each in generations]
    vectors = np.frombuffer(bytearray().join(rows), np.float32)
    return Pooled(vectors.reshape(-1, _pooling_of(llm).width), sum(map(len, prompts)))


def _unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)
