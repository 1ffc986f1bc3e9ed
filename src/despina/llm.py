"""Generating from Python, with no server."""

import os
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self, Unpack

from despina.cluster.deployment import Deployment, Part
from despina.cluster.launch import handed_down_task
from despina.cluster.plan import Plan, replicated
from despina.cluster.portal import Portal
from despina.cluster.progress import Stages
from despina.errors import naming_fields
from despina.generation import Logprob
from despina.settings import DType, EngineSettings, KvCacheDType, LoadFormat, Quantization
from despina.text import completion
from despina.text.batch import Batch
from despina.text.deployed import start_with_tokenizer
from despina.text.generator import TextDelta, TextGenerator
from despina.text.options import ChatOptions, Options, checked
from despina.text.prompts import encode_chats, encode_prompts, split_chats, split_prompts

Prompts = str | list[int] | Sequence[str | list[int]]
Conversation = Sequence[Mapping[str, Any]]


class _GenerateOptions(Options, total=False):
    logprobs: int | None
    prompt_logprobs: int | None


class _ChatOptions(_GenerateOptions, ChatOptions, total=False):
    pass


@dataclass(frozen=True, kw_only=True, slots=True)
class Completion:
    """One sample of one prompt. In a stream, it holds what is new since that sample's last."""

    index: int  # The prompt's position x n + the sample's.
    text: str
    token_ids: list[int]  # With the token that ended the sample.
    finish_reason: Literal["stop", "length"] | None  # None while a stream goes on.
    stop_reason: str | int | None  # Which of `stop` or `stop_token_ids` ended it.
    logprobs: list[Logprob] | None  # One for each of `token_ids`.
    prompt_logprobs: list[Logprob] | None  # One for each token of the prompt but the first.


@dataclass(frozen=True)
class _Running:
    batch: Batch[TextDelta]
    num_samples: int

    def completion(self, row: int, delta: TextDelta) -> Completion:
        return Completion(
            index=row * self.num_samples + delta.sample,
            text=delta.text,
            token_ids=delta.token_ids,
            finish_reason=completion.FINISH_REASONS[delta.finish_reason],
            stop_reason=delta.stop_reason,
            logprobs=delta.logprobs,
            prompt_logprobs=delta.prompt_logprobs,
        )

    async def next_completion(self) -> Completion | None:
        item = await anext(self.batch, None)
        return self.completion(*item) if item else None


_Start = Coroutine[Any, Any, _Running]


class LLM:
    """A checkpoint, by folder or hub name, loaded into an engine in a child process.

        with despina.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            print(llm.generate("The capital of France is", max_tokens=8)[0].text)

    Calls from several threads share the engine's batch.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: DType = "auto",
        quantization: Quantization | None = None,
        kv_cache_dtype: KvCacheDType = "auto",
        max_seq_len: int | None = None,
        max_batch_size: int | None = None,
        max_num_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
        load_format: LoadFormat = "auto",
        tp_size: int = 1,
        show_progress: bool = True,
    ) -> None:
        settings = EngineSettings(
            device=device,
            dtype=dtype,
            quantization=quantization,
            kv_cache_dtype=kv_cache_dtype,
            max_seq_len=max_seq_len,
            max_batch_size=max_batch_size,
            max_num_tokens=max_num_tokens,
            kv_cache_tokens=kv_cache_tokens,
            load_format=load_format,
            tp_size=tp_size,
        )
        self._portal = Portal("This LLM is closed. Make a new one.")
        weakref.finalize(self, self._portal.begin_closing)
        try:
            with Stages(quiet=not show_progress) as stages:
                self._llm = self._portal.hold(
                    _running(replicated(os.fspath(model), settings), stages)
                )
            for warning in self._llm.tokens.info.warnings:
                warnings.warn(warning, stacklevel=2)
        except BaseException:
            self.close()
            raise

    def generate(self, prompt: Prompts, **options: Unpack[_GenerateOptions]) -> list[Completion]:
        """Continue a text, a list of token ids, or each of a list of those, in `index` order."""
        return self._portal.run(_collected(self._start_prompts, prompt, options))

    def generate_stream(
        self, prompt: Prompts, **options: Unpack[_GenerateOptions]
    ) -> Generator[Completion, None, None]:
        """`generate`, piece by piece. Closing or dropping the iterator cancels the work."""
        yield from self._stream(self._start_prompts(prompt, options))

    def chat(
        self, messages: Conversation | Sequence[Conversation], **options: Unpack[_ChatOptions]
    ) -> list[Completion]:
        """Answer a conversation, or each of a list of them, in `index` order."""
        return self._portal.run(_collected(self._start_chats, messages, options))

    def chat_stream(
        self, messages: Conversation | Sequence[Conversation], **options: Unpack[_ChatOptions]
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

    async def _start_prompts(self, given: Prompts, options: _GenerateOptions) -> _Running:
        options = checked(options, _GenerateOptions)
        return await self._start(
            await encode_prompts(self._llm, split_prompts(given), options), options
        )

    async def _start_chats(self, given: Any, options: _ChatOptions) -> _Running:
        options = checked(options, _ChatOptions)
        with naming_fields({"prompt": "messages"}):
            return await self._start(
                await encode_chats(self._llm, split_chats(given), options), options
            )

    async def _start(self, prompts: list[list[int]], options: _GenerateOptions) -> _Running:
        batch = await completion.start(
            self._llm,
            prompts,
            options,
            logprobs=options.get("logprobs"),
            prompt_logprobs=options.get("prompt_logprobs"),
        )
        return _Running(batch, completion.num_samples(options))


@asynccontextmanager
async def _running(plan: Plan, stages: Stages) -> AsyncIterator[TextGenerator]:
    if task := handed_down_task():
        task.check_fits(plan)
    async with AsyncExitStack() as stack:
        deployment = Deployment(plan, Part(task=task), stack, stages)
        tokenizer = await start_with_tokenizer(deployment)
        assert tokenizer
        yield TextGenerator(tokenizer, deployment.fleet())


async def _collected(start: Callable[..., _Start], *request: Any) -> list[Completion]:
    running = await start(*request)
    with running.batch:
        return [running.completion(*each) for each in await completion.collect(running.batch)]
