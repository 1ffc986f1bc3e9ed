"""Generating from Python, with no server."""

import copy
import os
import time
import warnings
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, get_type_hints

import numpy as np
from numpy.typing import NDArray

from despina.cluster.config.plan import Plan, replicated
from despina.cluster.deployment import Deployment, Part
from despina.cluster.launch.progress import Stages
from despina.cluster.launch.tasks import handed_down_task
from despina.cluster.portal import Portal
from despina.models.weights.writing import NamedTensors, write_weights
from despina.protocol.control import (
    Command,
    LoadWeights,
    ResetPrefixCache,
    Sleep,
    WakeUp,
    read_fields,
)
from despina.protocol.messages import Progress
from despina.protocol.options import keywords, public_options
from despina.protocol.settings import EngineSettings
from despina.system.spelling import did_you_mean
from despina.text import offline, pooling
from despina.text.adapters import load_adapter, unload_adapter
from despina.text.deployed import start_with_tokenizer, text_generator
from despina.text.generator import TextGenerator
from despina.text.offline import Call, ChatKeywords, GenerateKeywords, PerPrompt
from despina.text.offline import Completion as Completion
from despina.text.options import checked
from despina.text.pooling import EmbedOptions, PoolingOptions
from despina.text.prompts import split_prompts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from despina.protocol.keywords import SettingKeywords

Prompts = str | list[int] | Sequence[str | list[int]]
Conversation = Sequence[Mapping[str, Any]]

_LONG_CALL_S = 2.0  # Only after so long does a call show its progress.
_DEFAULTS: dict[str, Any] = {"max_queue_size": 2**20}  # One call may bring a whole data set.

# `adapters` stands for lora_modules.
KEYWORD_SETTINGS = {x.name: x for x in public_options(EngineSettings) if x.name != "lora_modules"}
_BY_VLLM_NAME = {
    flag[2:].replace("-", "_"): name
    for name, x in KEYWORD_SETTINGS.items()
    for flag in x.vllm.split()
}
_takes_settings = keywords(
    (name, each.type, _DEFAULTS.get(name, each.default)) for name, each in KEYWORD_SETTINGS.items()
)
_takes_options, _takes_chat_options = (
    keywords((name, kind, None) for name, kind in get_type_hints(schema).items())
    for schema in (GenerateKeywords, ChatKeywords)
)


class _Pairs(TypedDict):
    query: str | list[str]
    documents: str | list[str]


class LLM:
    """A checkpoint, by folder or hub name, loaded into an engine in a child process.

        with despina.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
            print(llm.generate("The capital of France is", max_tokens=8)[0].text)

    Calls from several threads share the engine's batch. In each call, `per_prompt` may hold a dict
    for each prompt, whose options override the call's.
    """

    @_takes_settings
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: str | os.PathLike[str] | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        show_progress: bool = True,
        **settings: Unpack["SettingKeywords"],
    ) -> None:
        modules = tuple(f"{name}={path}" for name, path in (adapters or {}).items())
        engine = EngineSettings(**_DEFAULTS | _read_settings(settings), lora_modules=modules)
        plan = replicated(os.fspath(model), engine, 1, os.fspath(tokenizer) if tokenizer else None)
        self._portal, self._quiet = Portal("This LLM is closed. Make a new one."), not show_progress
        weakref.finalize(self, self._portal.begin_closing)
        try:
            with Stages(quiet=self._quiet) as stages:
                self._llm = self._portal.hold(_running(plan, stages))
            for warning in self._llm.tokens.info.warnings:
                warnings.warn(warning, stacklevel=2)
        except BaseException:
            self.close()
            raise

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """A copy of the model's tokenizer from `transformers`. Changing it affects no call."""
        pretrained: PreTrainedTokenizerBase = self._llm.tokenizer.pretrained
        return copy.deepcopy(pretrained)

    @_takes_options
    def generate(
        self, prompt: Prompts, *, per_prompt: PerPrompt = None, **options: Unpack[GenerateKeywords]
    ) -> list[Completion]:
        """Continue a text, a list of token ids, or each of a list of those, in `index` order."""
        return self._collect(offline.generate, prompt, options, per_prompt)

    @_takes_options
    def generate_stream(
        self, prompt: Prompts, *, per_prompt: PerPrompt = None, **options: Unpack[GenerateKeywords]
    ) -> Generator[Completion, None, None]:
        """`generate`, piece by piece. Closing or dropping the iterator cancels the work."""
        yield from self._stream(offline.generate(self._llm, prompt, options, per_prompt))

    @_takes_chat_options
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        per_prompt: PerPrompt = None,
        **options: Unpack[ChatKeywords],
    ) -> list[Completion]:
        """Answer a conversation, or each of a list of them, in `index` order."""
        return self._collect(offline.chat, messages, options, per_prompt)

    @_takes_chat_options
    def chat_stream(
        self,
        messages: Conversation | Sequence[Conversation],
        *,
        per_prompt: PerPrompt = None,
        **options: Unpack[ChatKeywords],
    ) -> Generator[Completion, None, None]:
        """`chat`, piece by piece. Closing or dropping the iterator cancels the work."""
        yield from self._stream(offline.chat(self._llm, messages, options, per_prompt))

    def embed(self, prompt: Prompts, **options: Unpack[EmbedOptions]) -> NDArray[np.float32]:
        """[input, dimension], for a text, a list of token ids, or a list of either."""
        asked = checked(options, EmbedOptions)
        return self._portal.run(pooling.embed(self._llm, split_prompts(prompt), asked)).values

    def score(
        self,
        query: str | Sequence[str],
        documents: str | Sequence[str],
        **options: Unpack[PoolingOptions],
    ) -> NDArray[np.float32]:
        """How well each document answers the query, or its own query."""
        texts = checked({"query": query, "documents": documents}, _Pairs)
        firsts, seconds = (
            [x] if isinstance(x, str) else x for x in (texts["query"], texts["documents"])
        )
        asked = checked(options, PoolingOptions)
        return self._portal.run(pooling.score(self._llm, firsts, seconds, asked)).values

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Stop, and give the GPU's memory back. Level 1 keeps the weights on the host."""
        self._command(read_fields({"level": level, "mode": mode}, Sleep))

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take back all of the memory, or only that of "weights" or "kv_cache"."""
        self._command(read_fields({} if tags is None else {"tags": tags}, WakeUp))

    def update_weights(self, weights: str | os.PathLike[str] | NamedTensors) -> None:
        """Replace all of them, from a folder or from tensors with the checkpoint's names.

        Open requests finish first, on the old weights.
        """
        if isinstance(weights, str | os.PathLike):
            return self._command(LoadWeights(str(Path(weights).expanduser().absolute())))
        with TemporaryDirectory(prefix="despina-") as folder:
            write_weights(weights, Path(folder))
            self._command(LoadWeights(folder))

    def reset_prefix_cache(self) -> None:
        self._command(ResetPrefixCache())

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """It replaces any of that name. Requests that have begun keep the old one."""
        self._portal.run(load_adapter(self._llm, name, os.fspath(path), replaces=True))

    def unload_adapter(self, name: str) -> None:
        unload_adapter(self._llm, name)

    def close(self) -> None:
        """End the engine's process and free its memory. Dropping the object does so too."""
        self._portal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _command(self, command: Command) -> None:
        self._portal.run(self._llm.tokens.command(command))

    def _collect(
        self, start: Callable[..., Coroutine[Any, Any, Call]], *request: Any
    ) -> list[Completion]:
        shown_from = time.monotonic() + _LONG_CALL_S

        def show(done: int, total: int) -> None:
            if total > 1 and time.monotonic() >= shown_from:
                stages.show_count(Progress("Generating", done, total))

        async def collected() -> list[Completion]:
            call = await start(self._llm, *request)
            return await call.completions(show)

        with Stages(quiet=self._quiet) as stages:
            return self._portal.run(collected())

    def _stream(self, start: Coroutine[Any, Any, Call]) -> Generator[Completion, None, None]:
        call = self._portal.run(start)
        try:
            while piece := self._portal.run(call.next_completion()):
                yield piece
        finally:
            self._portal.call_soon(call.cancel)


def _read_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given.keys() - KEYWORD_SETTINGS.keys():
        advice = did_you_mean(_BY_VLLM_NAME.get(name, name), KEYWORD_SETTINGS)
        raise TypeError(f"LLM() got an unexpected keyword argument {name!r}.{advice}")
    return {
        name: KEYWORD_SETTINGS[name].synonyms.get(value, value) if isinstance(value, str) else value
        for name, value in given.items()
    }


@asynccontextmanager
async def _running(plan: Plan, stages: Stages) -> AsyncIterator[TextGenerator]:
    if task := handed_down_task():
        task.check_fits(plan)
    async with AsyncExitStack() as stack:
        deployment = Deployment(plan, Part(task=task), stack, stages)
        tokenizer = await start_with_tokenizer(deployment)
        assert tokenizer
        yield await text_generator(tokenizer, deployment.pool(), deployment.checkpoint)
