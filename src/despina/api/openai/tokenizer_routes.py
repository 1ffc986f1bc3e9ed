"""vLLM's routes for a model's tokenizer."""

import asyncio
from functools import partial
from typing import Any, Required

from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.llms.fields import read_fields
from despina.api.llms.models import Models
from despina.errors import InvalidRequest
from despina.protocol.validation import check_ids
from despina.text.options import ChatOptions, Options

MAX_DETOKENIZED_TOKENS = 2**20


class TokenizeRequest(ChatOptions, total=False):
    model: str
    prompt: str
    messages: list[Any]
    return_token_strs: bool


class DetokenizeRequest(Options, total=False):
    model: str
    tokens: Required[list[int]]


def routes(models: Models) -> list[web.RouteDef]:
    return [
        web.post("/tokenize", partial(_tokenize, models)),
        web.post("/detokenize", partial(_detokenize, models)),
        web.get("/tokenizer_info", partial(_describe, models)),
    ]


async def _tokenize(models: Models, request: web.Request) -> web.Response:
    body = await read_fields(request, TokenizeRequest)
    model = models.choose(body.get("model"))
    if ("prompt" in body) == ("messages" in body):
        raise InvalidRequest("or messages is required, and not both.", param="prompt")
    if "prompt" in body:
        tokens = await model.tokenize(body["prompt"], body.get("add_special_tokens") is not False)
    else:
        tokens = await model.tokenize_chat(body["messages"], body)
    pieces = None
    if body.get("return_token_strs"):
        pieces = await asyncio.to_thread(model.llm.tokenizer.pieces, tokens)
    limit = model.llm.tokens.info.max_seq_len
    return json_reply(
        {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces}
    )


async def _detokenize(models: Models, request: web.Request) -> web.Response:
    body = await read_fields(request, DetokenizeRequest)
    llm, tokens = models.choose(body.get("model")).llm, body["tokens"]
    if len(tokens) > MAX_DETOKENIZED_TOKENS:
        raise InvalidRequest(
            f"holds {len(tokens)} ids; the limit is {MAX_DETOKENIZED_TOKENS}.", param="tokens"
        )
    check_ids("tokens", tokens, max(llm.tokens.info.vocab_size, llm.tokenizer.vocab_size))
    skip = bool(body.get("skip_special_tokens"))
    text = await asyncio.to_thread(llm.tokenizer.decode, tokens, skip_special_tokens=skip)
    return json_reply({"prompt": text})


async def _describe(models: Models, request: web.Request) -> web.Response:
    llm = models.choose(request.query.get("model")).llm
    return json_reply(llm.tokenizer.description | {"model_max_length": llm.tokens.info.max_seq_len})
