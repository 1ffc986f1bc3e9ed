"""Generating from Python, with no server."""

import asyncio
import os
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self, get_type_hints

import numpy as np
from numpy.typing import NDArray

from despina.cluster.config.plan import Plan, replicated
from despina.cluster.deployment import Deployment, Part
from despina.cluster.launch.progress import Stages
from despina.cluster.launch.tasks import handed_down_task
from despina.cluster.portal import Portal
from despina.errors import InvalidRequest, naming_fields
from despina.models.prompt_embeddings import read_embeddings
from despina.protocol.generation import Logprob
from despina.protocol.options import keywords, public_options
from despina.protocol.settings import EngineSettings
from despina.system.spelling import did_you_mean, quoted
from despina.text import completion
from despina.text.batch import Batch
from despina.text.chat.parser import ToolCall
from despina.text.chat.prompting import Chat
from despina.text.deployed import start_with_tokenizer, text_generator
from despina.text.generator import TextDelta, TextGenerator
from despina.text.options import ChatOptions, Options, checked
from despina.text.prompts import encode_chats, encode_prompts, split_chats, split_prompts

Prompts = str | list[int] | Sequence[str | list[int]]
Conversation = Sequence[Mapping[str, Any]]


class _GenerateOptions(Options, total=False):
    logprobs: int | None
    prompt_logprobs: int | None
    logits: bool | None
    prompt_logits: bool | None
    adapter: str | None
    prompt_embedding_table: Any


class _ChatOptions(_GenerateOptions, ChatOptions, total=False):
    pass


# `adapters` stands for lora_modules.
_SETTINGS = {x.name: x for x in public_options(EngineSettings) if x.name != "lora_modules"}
_takes_settings = keywords((name, each.type, each.default) for name, each in _SETTINGS.items())
_takes_options, _takes_chat_options = (
    keywords((name, kind, None) for name, kind in get_type_hints(schema).items())
    for schema in (_GenerateOptions, _ChatOptions)
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Completion:
    """One sample of one prompt. In a stream, it holds what is new since that sample's last."""

    index: int  # The prompt's position x n + the sample's.
    text: str
    token_ids: list[int]  # With the token that ended the sample.
    finish_reason: Literal["stop", "length", "tool_calls"] | None  # None while a stream goes on.
    stop_reason: str | int | None  # Which of `stop` or `stop_token_ids` ended it.
    logprobs: list[Logprob] | None  # One for each of `token_ids`.
    prompt_logprobs: list[Logprob] | None  # One for each token of the prompt but the first.
    logits: NDArray[np.float32] | None  # Those from which each of `token_ids` was chosen.
    prompt_logits: NDArray[np.float32] | None  # Those after each token of the prompt.
    reasoning: str
    tool_calls: list[ToolCall]


@dataclass(frozen=True)
class _Running:
    batch: Batch[TextDelta]
    options: _GenerateOptions

    def completion(self, row: int, delta: TextDelta) -> Completion:
        asked, logprobs, context = self.options, delta.logprobs or [], delta.prompt_logprobs
        return Completion(
            index=row * completion.num_samples(asked) + delta.sample,
            text=delta.text,
            token_ids=delta.token_ids,
            finish_reason=completion.outcome(delta),
            stop_reason=delta.stop_reason,
            logprobs=delta.logprobs if "logprobs" in asked else None,
            prompt_logprobs=context if "prompt_logprobs" in asked else None,
            logits=_logits(logprobs) if asked.get("logits") else None,
            prompt_logits=_logits([*context, logprobs[0]])
            if asked.get("prompt_logits") and context is not None
            else None,
            reasoning=delta.reasoning,
            tool_calls=list(delta.tool_calls),
        )

    async def next_completion(self) -> Completion | None:
        item = await anext(self.batch, None)
        return self.completion(*item) if item else None


def _logits(logprobs: list[Logprob]) -> NDArray[np.float32]:
    return np.stack([np.frombuffer(each.logits, np.float32) for each in logprobs])


_Start = Coroutine[Any, Any, _Running]


class LLM:
    """A checkpoint, by folder or hub name, loaded into an engine in a child process.

        with despina.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            print(llm.generate("The capital of France is", max_tokens=8)[0].text)

    Calls from several threads share the engine's batch.
    """

    @_takes_settings
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        show_progress: bool = True,
        **settings: Any,
    ) -> None:
        for name in settings.keys() - _SETTINGS.keys():
            advice = did_you_mean(name, _SETTINGS)
            raise TypeError(f"LLM() got an unexpected keyword argument {name!r}.{advice}")
        modules = tuple(f"{name}={path}" for name, path in (adapters or {}).items())
        plan = replicated(os.fspath(model), EngineSettings(**settings, lora_modules=modules))
        self._portal = Portal("This LLM is closed. Make a new one.")
        weakref.finalize(self, self._portal.begin_closing)
        try:
            with Stages(quiet=not show_progress) as stages:
                self._llm = self._portal.hold(_running(plan, stages))
            for warning in self._llm.tokens.info.warnings:
                warnings.warn(warning, stacklevel=2)
        except BaseException:
            self.close()
            raise

    @_takes_options
    def generate(self, prompt: Prompts, **options: Any) -> list[Completion]:
        """Continue a text, a list of token ids, or each of a list of those, in `index` order."""
        return self._portal.run(_collected(self._start_prompts, prompt, options))

    @_takes_options
    def generate_stream(self, prompt: Prompts, **options: Any) -> Generator[Completion, None, None]:
        """`generate`, piece by piece. Closing or dropping the iterator cancels the work."""
        yield from self._stream(self._start_prompts(prompt, options))

    @_takes_chat_options
    def chat(
        self, messages: Conversation | Sequence[Conversation], **options: Any
    ) -> list[Completion]:
        """Answer a conversation, or each of a list of them, in `index` order."""
        return self._portal.run(_collected(self._start_chats, messages, options))

    @_takes_chat_options
    def chat_stream(
        self, messages: Conversation | Sequence[Conversation], **options: Any
    ) -> Generator[Completion, None, None]:
        """`chat`, piece by piece. Closing or dropping the iterator cancels the work."""
        yield from self._stream(self._start_chats(messages, options))

    def close(self) -> None:
        """End the engine's process and free its memory. Dropping the object does so too."""
        self._portal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, start: _Start) -> Generator[Completion, None, None]:
        running = self._portal.run(start)
        try:
            while piece := self._portal.run(running.next_completion()):
                yield piece
        finally:
            self._portal.call_soon(running.batch.cancel)

    async def _start_prompts(self, given: Prompts, fields: Mapping[str, Any]) -> _Running:
        options = checked(fields, _GenerateOptions)
        return await self._start(
            await encode_prompts(self._llm, split_prompts(given), options), options
        )

    async def _start_chats(self, given: Any, fields: Mapping[str, Any]) -> _Running:
        options = checked(fields, _ChatOptions)
        with naming_fields({"prompt": "messages"}):
            chat = Chat(self._llm.tokenizer, options)
            prompts = await encode_chats(self._llm, chat, split_chats(given), options)
            return await self._start(prompts, options, chat)

    async def _start(
        self, prompts: list[list[int]], options: _GenerateOptions, chat: Chat | None = None
    ) -> _Running:
        llm, name, embeddings = self._llm, options.get("adapter"), None
        if name is not None and name not in llm.adapters:
            raise InvalidRequest(
                f"{quoted(name)} is not among the LLM's adapters.", param="adapter"
            )
        if (table := options.get("prompt_embedding_table")) is not None:
            embeddings = await asyncio.to_thread(
                read_embeddings, np.asarray(table), llm.tokens.info
            )
        logits, prompt_logits = bool(options.get("logits")), bool(options.get("prompt_logits"))
        context = completion.RequestContext(
            logprobs=options.get("logprobs", 0 if logits or prompt_logits else None),
            prompt_logprobs=options.get("prompt_logprobs", 0 if prompt_logits else None),
            logits=logits,
            prompt_logits=prompt_logits,
            chat=chat,
            adapter=llm.adapters.get(name or ""),
            embeddings=embeddings,
        )
        _, batch = await completion.start(llm, prompts, options, context)
        return _Running(batch, options)


@asynccontextmanager
async def _running(plan: Plan, stages: Stages) -> AsyncIterator[TextGenerator]:
    if task := handed_down_task():
        task.check_fits(plan)
    async with AsyncExitStack() as stack:
        deployment = Deployment(plan, Part(task=task), stack, stages)
        tokenizer = await start_with_tokenizer(deployment)
        assert tokenizer
        yield await text_generator(tokenizer, deployment.pool())


async def _collected(start: Callable[..., _Start], *request: Any) -> list[Completion]:
    running = await start(*request)
    with running.batch:
        return [running.completion(*each) for each in await completion.collect(running.batch)]
