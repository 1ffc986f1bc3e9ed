"""From a request body to a running batch and its reply."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from despina.api import request_log
from despina.api.bodies import json_reply, read_body
from despina.api.http_server import Api
from despina.api.openai.choices import ChatChoices, Choices, CompletionChoices
from despina.api.openai.errors import error_reply
from despina.api.openai.replies import streamed_reply, whole_reply
from despina.api.openai.requests import ChatRequest, CompletionRequest, HandOff, Request, parse
from despina.api.settings import ApiSettings
from despina.errors import InvalidRequest, NotFound, Unavailable, naming_fields
from despina.protocol.generation import GenerateRequest
from despina.repository.registry import Repository
from despina.text import completion
from despina.text.batch import Batch
from despina.text.chat.prompting import Chat
from despina.text.generator import TextDelta, TextGenerator
from despina.text.prompts import encode_chats, encode_prompts, split_prompts
from despina.version import __version__

MAX_CHOICES = 4096  # Prompts times samples, in one request.


def api(repository: Repository, settings: ApiSettings) -> Api:
    routes = _Routes(repository, settings.log_prompts)
    table = [
        web.post("/v1/completions", partial(routes.counted, routes.complete)),
        web.post("/v1/chat/completions", partial(routes.counted, routes.chat)),
        web.get("/v1/models", routes.models),
        web.get("/v1/models/{name:.+}", routes.model),
        web.get("/health", routes.health),
        web.get("/version", routes.version),
    ]
    return Api(table, error_reply, public_paths={"/health"})


class _Routes:
    def __init__(self, repository: Repository, log_prompts: bool) -> None:
        self._repository, self._llms, self._log_prompts = repository, repository.llms, log_prompts
        self._created = int(time.time())

    async def counted(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        self._repository.check_open()
        self._repository.open_completions += 1
        try:
            return await handler(request)
        finally:
            self._repository.open_completions -= 1

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = parse(await read_body(request), CompletionRequest)
        if self._log_prompts:
            request_log.log_prompt(body["prompt"])
        name, llm = self._choose(body.get("model"))
        sent, n = split_prompts(body["prompt"]), completion.num_samples(body)
        if len(sent) > 1 and len(sent) * n > MAX_CHOICES:
            raise InvalidRequest(
                f"asks for {len(sent)} x {n} choices; the limit is {MAX_CHOICES}. Split the batch.",
                param="prompt",
            )
        echo, logprobs = body.get("echo", False), body.get("logprobs")
        if echo_only := echo and body.get("max_tokens") == 0:
            body["max_tokens"] = 1
        prompts = await encode_prompts(llm, sent, body)
        choices = CompletionChoices(
            llm.tokenizer,
            prompts,
            n,
            logprobs=logprobs is not None,
            skip_special_tokens=body.get("skip_special_tokens") is not False,
            echo=sent if echo else None,
            echo_only=echo_only,
        )
        context = completion.RequestContext(
            logprobs=logprobs,
            prompt_logprobs=logprobs if echo else None,
            adapter=llm.adapters.get(name),
            phase=_phase(body),
        )
        started = await completion.start(llm, prompts, body, context)
        return await _reply(request, body, name, choices, *started)

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = parse(await read_body(request), ChatRequest)
        if self._log_prompts:
            request_log.log_prompt(body["messages"])
        name, llm = self._choose(body.get("model"))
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
            prompt = body.get("prompt_token_ids")
            if prompt is None:
                (prompt,) = await encode_chats(llm, chat, [body["messages"]], body)
            context = completion.RequestContext(
                logprobs=logprobs, chat=chat, adapter=llm.adapters.get(name), phase=_phase(body)
            )
            started = await completion.start(llm, [prompt], body, context)
        vocabulary, n = llm.tokenizer.vocabulary, completion.num_samples(body)
        choices = ChatChoices(vocabulary, prompt, n, logprobs=logprobs is not None)
        return await _reply(request, body, name, choices, *started)

    async def models(self, _: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": [self._card(name) for name in self._named]})

    async def model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._named:
            raise self._not_found(name)
        return json_reply(self._card(name))

    async def health(self, _: web.Request) -> web.Response:
        self._repository.check_open()
        if not all(llm.tokens.ready for llm in self._llms.values()):
            raise Unavailable("The engine has stopped. See the server's log.")
        return web.Response()

    async def version(self, _: web.Request) -> web.Response:
        return json_reply({"version": __version__})

    @property
    def _named(self) -> dict[str, TextGenerator]:
        """The models, and then their adapters."""
        adapted = {name: llm for llm in self._llms.values() for name in llm.adapters}
        aliased = {alias: self._llms[name] for alias, name in self._repository.aliases.items()}
        return {**self._llms, **aliased, **adapted}

    def _choose(self, name: str | None) -> tuple[str, TextGenerator]:
        """A lone model answers to any name, because clients of `trtllm-serve` send any."""
        if len(named := self._named) == 1 or (name is None and len(self._llms) == 1):
            return next(iter(named.items()))
        if name is None:
            raise InvalidRequest("is required. /v1/models lists the names.", param="model")
        if name not in named:
            raise self._not_found(name)
        return self._repository.aliases.get(name, name), named[name]

    def _not_found(self, name: str) -> NotFound:
        served = ", ".join(self._named) or "no language model"
        return NotFound(f"There is no model named {name[:200]!r}. This server has {served}.")

    def _card(self, name: str) -> dict[str, Any]:
        # The owner is the one that `trtllm-serve` reports, which its clients may look for.
        return {"id": name, "object": "model", "created": self._created, "owned_by": "tensorrt_llm"}


def _phase(body: Request) -> Callable[[GenerateRequest], GenerateRequest]:
    hand_off = body.get("disaggregated_params") or HandOff()
    if hand_off.request_type == "context_only" and body.get("stream"):
        raise InvalidRequest("must be false in a context_only request.", param="stream")
    return hand_off.apply


async def _reply(
    request: web.Request,
    body: Request,
    model: str,
    choices: Choices,
    requests: list[GenerateRequest],
    batch: Batch[TextDelta],
) -> web.StreamResponse:
    with batch:
        if body.get("stream"):
            options = body.get("stream_options")
            return await streamed_reply(request, model, choices, batch, options)
        return await whole_reply(model, choices, requests, batch)
