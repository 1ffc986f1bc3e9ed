"""One call of `LLM.generate` or `LLM.chat`: its options, its running prompts and its results."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from despina.errors import InvalidRequest, naming_fields
from despina.models.prompt_embeddings import read_embeddings
from despina.protocol.generation import Logprob
from despina.system.spelling import quoted
from despina.text import completion
from despina.text.batch import Batch
from despina.text.chat.conversation import ToolCall
from despina.text.chat.prompting import Chat
from despina.text.generator import TextDelta, TextGenerator
from despina.text.options import ChatOptions, Options, checked
from despina.text.prompts import encode_chats, encode_prompts, split_chats, split_prompts

PerPrompt = Sequence[Mapping[str, Any]] | None


class _Keywords(Options, total=False):
    logprobs: int | None
    prompt_logprobs: int | None
    logits: bool | None
    prompt_logits: bool | None
    adapter: str | None
    prompt_embedding_table: Any


class GenerateKeywords(_Keywords, total=False):
    images: list[Any] | None


class ChatKeywords(_Keywords, ChatOptions, total=False):
    pass


@dataclass(frozen=True, kw_only=True, slots=True)
class Completion:
    """One sample of one prompt. In a stream, it holds what is new since that sample's last."""

    index: int  # The number of samples of all earlier prompts, plus this sample's position.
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


_Started = tuple[Batch[TextDelta], _Keywords]


class Call:
    """It has one batch for all of its prompts, or one for each. `options` are by prompt."""

    def __init__(self, batches: list[Batch[TextDelta]], options: list[_Keywords]) -> None:
        self._batches, self._options = Batch(len(batches), batches.__getitem__), options
        self._first_indices = [*accumulate(map(completion.num_samples, options), initial=0)]

    def cancel(self) -> None:
        self._batches.cancel()

    async def next_completion(self) -> Completion | None:
        if not (item := await anext(self._batches, None)):
            return None
        batch, (row, delta) = item
        return self._completion(batch + row, delta)

    async def completions(self, on_progress: Callable[[int, int], None]) -> list[Completion]:
        """`on_progress` is given the number of finished samples, and the total."""

        async def deltas() -> AsyncIterator[tuple[int, TextDelta]]:
            finished = 0
            async for batch, (row, delta) in self._batches:
                finished += delta.finish_reason is not None
                on_progress(finished, self._first_indices[-1])
                yield batch + row, delta

        with self._batches:
            return [self._completion(*each) for each in await completion.collect(deltas())]

    def _completion(self, row: int, delta: TextDelta) -> Completion:
        asked, logprobs, context = self._options[row], delta.logprobs or [], delta.prompt_logprobs
        return Completion(
            index=self._first_indices[row] + delta.sample,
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


async def generate(
    llm: TextGenerator, given: Any, shared: Mapping[str, Any], per_prompt: PerPrompt
) -> Call:
    async def start(prompts: list[Any], fields: Mapping[str, Any]) -> _Started:
        options = checked(fields, GenerateKeywords)
        encoded = await encode_prompts(llm, prompts, options, options.get("images") or ())
        return await _start(llm, encoded, options), options

    return await _call(start, split_prompts(given), shared, per_prompt)


async def chat(
    llm: TextGenerator, given: Any, shared: Mapping[str, Any], per_prompt: PerPrompt
) -> Call:
    async def start(conversations: list[Any], fields: Mapping[str, Any]) -> _Started:
        options = checked(fields, ChatKeywords)
        with naming_fields({"prompt": "messages"}):
            chat = Chat(llm.tokenizer, options)
            prompts = await encode_chats(llm, chat, conversations, options)
            return await _start(llm, prompts, options, chat), options

    return await _call(start, split_chats(given), shared, per_prompt)


async def _call(
    start: Callable[[list[Any], Mapping[str, Any]], Awaitable[_Started]],
    prompts: list[Any],
    shared: Mapping[str, Any],
    per_prompt: PerPrompt,
) -> Call:
    """Starts all of the prompts, or none."""
    if per_prompt is None:
        batch, options = await start(prompts, shared)
        return Call([batch], [options] * len(prompts))
    is_list = isinstance(per_prompt, Sequence) and all(isinstance(x, Mapping) for x in per_prompt)
    if not is_list or len(per_prompt) != len(prompts):
        raise InvalidRequest(
            f"must be a list of {len(prompts)} dicts of options, one for each prompt.",
            param="per_prompt",
        )
    batches, all_options = [], []
    with ExitStack() as started:
        for row, (prompt, own) in enumerate(zip(prompts, per_prompt, strict=True)):
            await asyncio.sleep(0)  # Or a long list would hold up other threads' calls.
            try:
                batch, options = await start([prompt], {**shared, **own})
            except InvalidRequest as error:
                where = f"at index {row}" if error.param else f"At index {row}:"
                raise InvalidRequest(f"{where} {error.problem}", param=error.param) from None
            batches.append(started.enter_context(batch))
            all_options.append(options)
        started.pop_all()
    return Call(batches, all_options)


async def _start(
    llm: TextGenerator,
    prompts: list[list[int]],
    options: _Keywords,
    chat: Chat | None = None,
) -> Batch[TextDelta]:
    name, embeddings = options.get("adapter"), None
    if name is not None and name not in llm.adapters:
        raise InvalidRequest(f"{quoted(name)} is not among the LLM's adapters.", param="adapter")
    if (table := options.get("prompt_embedding_table")) is not None:
        embeddings = await asyncio.to_thread(read_embeddings, np.asarray(table), llm.tokens.info)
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
    return batch


def _logits(logprobs: list[Logprob]) -> NDArray[np.float32]:
    return np.stack([np.frombuffer(each.logits, np.float32) for each in logprobs])
