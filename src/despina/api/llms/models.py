"""The language models that a server has, and starting a chat with one."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from despina.api import request_log
from despina.api.settings import ApiSettings
from despina.errors import InvalidRequest, NotFound, naming_fields
from despina.repository.completions import current_completion
from despina.repository.registry import Repository
from despina.text import completion
from despina.text.batch import Batch
from despina.text.chat.conversation import Message
from despina.text.chat.prompting import Chat
from despina.text.generator import TextDelta, TextGenerator
from despina.text.options import ChatOptions
from despina.text.prompts import encode_chats

MAX_COUNTED_CHARS = 2**22  # Of a text that is tokenised and not run.


class Model(NamedTuple):
    name: str  # The model's own, or that of one of its adapters.
    llm: TextGenerator

    async def start_chat(
        self, messages: Sequence[Message], options: ChatOptions, logprobs: int | None = None
    ) -> tuple[list[int], Batch[TextDelta]]:
        """The prompt and its one sample, for the APIs that have no `n`."""
        if completion.num_samples(options) != 1:
            raise InvalidRequest("must be 1 on this route. Use chat completions.", param="n")
        llm = self.llm
        with naming_fields({"prompt": "messages"}):
            chat = Chat(llm.tokenizer, options)
            (prompt,) = await encode_chats(llm, chat, [messages], options)
            context = completion.RequestContext(
                chat=chat,
                adapter=llm.adapters.get(self.name),
                logprobs=logprobs,
                content_logprobs=logprobs is not None,
            )
            _, batch = await completion.start(llm, [prompt], options, context)
        return prompt, batch

    async def tokenize_chat(self, messages: Sequence[Any], options: ChatOptions) -> list[int]:
        llm, add_special_tokens = self.llm, bool(options.get("add_special_tokens"))
        with naming_fields({"prompt": "messages"}):
            chat = Chat(llm.tokenizer, options)
            text, images = await chat.render(messages, takes_images=bool(llm.images))
            if images:
                return await llm.encode(text, images, add_special_tokens=add_special_tokens)
            return await self.tokenize(text, add_special_tokens)

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        """It may be longer than the model can read, since that is what clients want to learn."""
        if len(text) > MAX_COUNTED_CHARS:
            raise InvalidRequest(
                f"has {len(text)} characters; the limit is {MAX_COUNTED_CHARS}.", param="prompt"
            )
        return await self.llm.tokenizer.encode(text, add_special_tokens=add_special_tokens)


class Models:
    def __init__(self, repository: Repository, settings: ApiSettings) -> None:
        self._repository, self._llms, self._settings = repository, repository.llms, settings

    @property
    def by_name(self) -> dict[str, TextGenerator]:
        """The models, and then their other names and their adapters."""
        adapted = {name: llm for llm in self._llms.values() for name in llm.adapters}
        aliased = {alias: self._llms[name] for alias, name in self._repository.aliases.items()}
        return {**self._llms, **aliased, **adapted}

    def choose(self, name: str | None) -> Model:
        model = self._find(name)
        current_completion().llm = model.llm
        return model

    def _find(self, name: str | None) -> Model:
        """A lone model answers to any name, because clients of `trtllm-serve` send any.

        But a request for an adapter that has been unloaded must not get the base model.
        """
        named = self.by_name
        is_lone = len(named) == 1 and not any(x.has_had_adapters for x in named.values())
        if is_lone or (name is None and len(self._llms) == 1):
            return Model(*next(iter(named.items())))
        if name is None:
            raise InvalidRequest("is required. /v1/models lists the names.", param="model")
        if name in named:
            return Model(self._repository.aliases.get(name, name), named[name])
        for own_name, llm in self._llms.items():
            if name.rstrip("/") in llm.checkpoint_names:
                return Model(own_name, llm)
        raise self.not_found(name)

    def not_found(self, name: str) -> NotFound:
        # A path's folders would be taken out of the message, which could leave a served name.
        which = "at that path" if name.startswith("/") else f"named {name[:200]!r}"
        served = ", ".join(self.by_name) or "no language model"
        return NotFound(f"There is no model {which}. This server has {served}.")

    def log_prompt(self, prompt: Any) -> None:
        if self._settings.log_prompts:
            request_log.log_prompt(prompt)

    def counted(self, handler: Handler) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        """For a route that generates: a draining server refuses it, and waits for it."""

        async def count(request: web.Request) -> web.StreamResponse:
            self._repository.check_open()
            with self._repository.completions.counting():
                return await handler(request)

        return count
