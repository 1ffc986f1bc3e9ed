"""From a request body to a running batch and its reply."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from aiohttp import web

from despina.api.bodies import json_reply
from despina.api.http_server import Api
from despina.api.llms.fields import read_fields
from despina.api.llms.models import Models
from despina.api.openai import audio_routes, pooling_routes, responses, tokenizer_routes
from despina.api.openai.choices import ChatChoices, Choices, CompletionChoices
from despina.api.openai.errors import error_reply
from despina.api.openai.replies import streamed_reply, whole_reply
from despina.api.openai.requests import (
    ChatRequest,
    CompletionRequest,
    HandOff,
    Request,
    StreamOptions,
)
from despina.api.settings import ApiSettings
from despina.errors import InvalidRequest, Unavailable, naming_fields
from despina.protocol.generation import GenerateRequest
from despina.repository.registry import Repository
from despina.text import completion
from despina.text.batch import Batch
from despina.text.chat.prompting import Chat
from despina.text.generator import TextDelta
from despina.text.prompts import encode_chats, encode_prompts, split_prompts
from despina.version import __version__

MAX_CHOICES = 4096  # Prompts times samples, in one request.


def api(repository: Repository, models: Models, settings: ApiSettings) -> Api:
    routes = _Routes(repository, models, settings.continuous_usage)
    table = [
        web.post("/v1/completions", models.counted(routes.complete)),
        web.post("/v1/chat/completions", models.counted(routes.chat)),
        *responses.routes(models),
        *pooling_routes.routes(models),
        *audio_routes.routes(models),
        *tokenizer_routes.routes(models),
        web.get("/v1/models", routes.models),
        web.get("/v1/models/{name:.+}", routes.model),
        web.get("/health", routes.health),
        web.get("/version", routes.version),
    ]
    return Api(table, error_reply, public_paths={"/health"})


class _Routes:
    def __init__(self, repository: Repository, models: Models, continuous_usage: bool) -> None:
        self._repository, self._models = repository, models
        self._continuous_usage, self._created = continuous_usage, int(time.time())

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await read_fields(request, CompletionRequest)
        self._models.log_prompt(body["prompt"])
        name, llm = self._models.choose(body.get("model"))
        given, n = body["prompt"], completion.num_samples(body)
        is_batch = isinstance(given, list) and given and isinstance(given[0], list)
        sent = await asyncio.to_thread(split_prompts, given) if is_batch else split_prompts(given)
        if len(sent) > 1 and len(sent) * n > MAX_CHOICES:
            raise InvalidRequest(
                f"asks for {len(sent)} x {n} choices; the limit is {MAX_CHOICES}. Split the batch.",
                param="prompt",
            )
        echo, logprobs = body.get("echo", False), body.get("logprobs")
        if echo_only := echo and body.get("max_tokens") == 0:
            body["max_tokens"] = 1
        prompts = await encode_prompts(llm, sent, body)
        scored = [x for x in (_prompt_logprobs(body), logprobs if echo else None) if x is not None]
        context = completion.RequestContext(
            logprobs=logprobs,
            prompt_logprobs=max(scored, default=None),
            adapter=llm.adapters.get(name),
            phase=_phase(body),
        )
        choices = CompletionChoices(
            llm.tokenizer, prompts, body, echo=sent if echo else None, echo_only=echo_only
        )
        started = await completion.start(llm, prompts, body, context)
        return await self._reply(request, body, name, choices, *started)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await read_fields(request, ChatRequest)
        self._models.log_prompt(body["messages"])
        name, llm = self._models.choose(body.get("model"))
        names = {
            "prompt": "prompt_token_ids" if "prompt_token_ids" in body else "messages",
            "logprobs": "top_logprobs",
        }
        if "max_completion_tokens" in body:
            body["max_tokens"] = body["max_completion_tokens"]
            names["max_tokens"] = "max_completion_tokens"
        if body.get("top_logprobs") and not body.get("logprobs"):
            raise InvalidRequest("needs logprobs set to true.", param="top_logprobs")
        logprobs = body.get("top_logprobs", 0) if body.get("logprobs") else None
        with naming_fields(names):
            chat = Chat(llm.tokenizer, body)
            if "prompt_token_ids" in body:
                (prompt,) = await encode_prompts(llm, [body["prompt_token_ids"]], body)
            else:
                (prompt,) = await encode_chats(llm, chat, [body["messages"]], body)
            context = completion.RequestContext(
                logprobs=logprobs,
                content_logprobs=logprobs is not None,
                prompt_logprobs=_prompt_logprobs(body),
                chat=chat,
                adapter=llm.adapters.get(name),
                phase=_phase(body),
            )
            started = await completion.start(llm, [prompt], body, context)
        choices = ChatChoices(llm.tokenizer, prompt, body)
        return await self._reply(request, body, name, choices, *started)

    async def models(self, _: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": list(map(self._card, self._models.by_name))})

    async def model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._models.by_name:
            raise self._models.not_found(name)
        return json_reply(self._card(name))

    async def health(self, _: web.Request) -> web.Response:
        self._repository.check_open()
        if not all(llm.tokens.ready for llm in self._repository.llms.values()):
            raise Unavailable("The engine has stopped. See the server's log.")
        if not self._repository.ready:
            raise Unavailable("A model cannot answer. /v2/repository/index says which, and why.")
        return web.Response()

    async def version(self, _: web.Request) -> web.Response:
        return json_reply({"version": __version__})

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tensorrt_llm",  # As `trtllm-serve` reports, whose clients may look for it.
            "max_model_len": self._models.by_name[name].tokens.info.max_seq_len,
        }

    async def _reply(
        self,
        request: web.Request,
        body: Request,
        model: str,
        choices: Choices,
        requests: list[GenerateRequest],
        batch: Batch[TextDelta],
    ) -> web.StreamResponse:
        with batch:
            if not body.get("stream"):
                return await whole_reply(request, model, choices, requests, batch)
            options = body.get("stream_options", StreamOptions(include_usage=False))
            options = options.with_defaults(self._continuous_usage)
            return await streamed_reply(request, model, choices, batch, options)


def _prompt_logprobs(body: Request) -> int | None:
    if "prompt_logprobs" in body and body.get("stream"):
        raise InvalidRequest("cannot be streamed. Set stream to false.", param="prompt_logprobs")
    return body.get("prompt_logprobs")


def _phase(body: Request) -> Callable[[GenerateRequest], GenerateRequest]:
    hand_off = body.get("disaggregated_params") or HandOff()
    if hand_off.request_type == "context_only" and body.get("stream"):
        raise InvalidRequest("must be false in a context_only request.", param="stream")
    return hand_off.apply
