"""OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's score."""

import asyncio
import base64
import secrets
import time
from collections.abc import Iterable, Sized
from functools import partial
from typing import Any, Literal, Required, TypedDict

import msgspec
import numpy as np
from aiohttp import web

from despina.api.bodies import encode_json, json_reply, reply_in_pieces
from despina.api.llms.fields import read_fields
from despina.api.llms.models import Models
from despina.errors import InvalidRequest, naming_fields
from despina.text import pooling
from despina.text.pooling import EmbedOptions, PoolingOptions
from despina.text.prompts import split_prompts

MAX_INPUTS = 4096

_VALUES_AT_ONCE = 2**16  # That are written as JSON between two turns of the event loop.


class EmbeddingRequest(EmbedOptions, total=False):
    model: str
    input: Required[Any]
    encoding_format: Literal["float", "base64"]


class _Document(TypedDict):
    text: str


class RerankRequest(PoolingOptions, total=False):
    model: str
    query: Required[str]
    documents: Required[list[str | _Document]]
    top_n: int
    return_documents: bool
    max_tokens_per_doc: int


class ScoreRequest(PoolingOptions, total=False):
    model: str
    queries: str | list[str]
    documents: str | list[str]
    text_1: str | list[str]  # Their older names.
    text_2: str | list[str]


def routes(models: Models) -> list[web.RouteDef]:
    paths = {
        _embed: ["/v1/embeddings"],
        _rerank: ["/rerank", "/v1/rerank", "/v2/rerank"],
        _score: ["/score", "/v1/score"],
    }
    return [web.post(x, models.counted(partial(f, models))) for f in paths for x in paths[f]]


async def _embed(models: Models, request: web.Request) -> web.StreamResponse:
    body = await read_fields(request, EmbeddingRequest)
    models.log_prompt(body["input"])
    name, llm = models.choose(body.get("model"))
    with naming_fields({"prompt": "input"}):
        _check_count("input", inputs := split_prompts(body["input"]))
        vectors, num_tokens = await pooling.embed(llm, inputs, body)
    is_text, items = body.get("encoding_format") == "base64", []
    for index, vector in enumerate(vectors):
        if index and not index % (_VALUES_AT_ONCE // len(vector) + 1):
            await asyncio.sleep(0)
        values = base64.b64encode(vector.tobytes()).decode() if is_text else vector.tolist()
        item = {"object": "embedding", "index": index, "embedding": values}
        items.append(b"," * bool(index) + encode_json(item))
    reply = _listing("embd", name, msgspec.Raw(b"[\0]"), num_tokens)
    opening, closing = encode_json(reply).split(b"\0")
    headers = {"Content-Type": "application/json"}
    return await reply_in_pieces(request, [opening, *items, closing], headers, compress=False)


async def _rerank(models: Models, request: web.Request) -> web.Response:
    body = await read_fields(request, RerankRequest)
    models.log_prompt(body["query"])
    name, llm = models.choose(body.get("model"))
    _check_count("documents", body["documents"])
    texts = [each if isinstance(each, str) else each["text"] for each in body["documents"]]
    top_n, most_tokens = body.get("top_n", 0), body.get("max_tokens_per_doc", 0)
    if min(top_n, most_tokens) < 0:
        raise InvalidRequest("top_n and max_tokens_per_doc must be 0 or more.")
    with naming_fields({"prompt": "documents"}):
        scores, num_tokens = await pooling.score(
            llm, [body["query"]], texts, body, most_tokens or None
        )
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.get("return_documents", True) else {})
        for index in np.argsort(-scores, kind="stable")[: top_n or None].tolist()
    ]
    heading = {"id": f"rerank-{secrets.token_hex(16)}", "model": name, "usage": _usage(num_tokens)}
    return json_reply(heading | {"results": results})


async def _score(models: Models, request: web.Request) -> web.Response:
    body = await read_fields(request, ScoreRequest)
    name, llm = models.choose(body.get("model"))
    queries = _texts("queries", body.get("queries", body.get("text_1")))
    documents = _texts("documents", body.get("documents", body.get("text_2")))
    models.log_prompt(queries)
    with naming_fields({"prompt": "documents"}):
        scores, num_tokens = await pooling.score(llm, queries, documents, body)
    data = [{"object": "score", "index": at, "score": x} for at, x in enumerate(scores.tolist())]
    return json_reply(_listing("score", name, data, num_tokens))


def _texts(field: str, given: str | list[str] | None) -> list[str]:
    _check_count(field, texts := [given] if isinstance(given, str) else given or [])
    return texts


def _check_count(field: str, inputs: Sized) -> None:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise InvalidRequest(f"must have 1 to {MAX_INPUTS} items, not {len(inputs)}.", param=field)


def _listing(kind: str, model: str, data: Iterable[Any] | msgspec.Raw, num_tokens: int) -> Any:
    heading = {"id": f"{kind}-{secrets.token_hex(16)}", "created": int(time.time()), "model": model}
    return heading | {"object": "list", "data": data, "usage": _usage(num_tokens)}


def _usage(num_tokens: int) -> dict[str, int]:
    return {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
