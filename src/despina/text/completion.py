"""Completing a batch of prompts as `Options` ask."""

import asyncio
from collections.abc import AsyncIterable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from despina.errors import naming_fields
from despina.protocol.attachments import Adapter, Embeddings
from despina.protocol.generation import GenerateRequest, Sampling
from despina.protocol.validation import check_listed_tokens, validate
from despina.text import grammars
from despina.text.batch import Batch, naming_row
from despina.text.chat.prompting import Chat
from despina.text.generator import TextDelta, TextGeneration, TextGenerator, TextOptions
from despina.text.media.prompt import media_of
from despina.text.options import Options, beams_of, sampling_fields, scheduling_fields

Outcome = Literal["stop", "length", "tool_calls"]

_OPTION_NAMES = {
    "num_samples": "n",
    "end_token_ids": "stop_token_ids",
    "bad_sequences": "bad_words",
    "beam_width": "best_of",
}


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """What each interface asks for in its own way."""

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits: bool = False
    prompt_logits: bool = False
    chat: Chat | None = None
    content_logprobs: bool = False
    adapter: Adapter | None = None
    embeddings: Embeddings | None = None
    phase: Callable[[GenerateRequest], GenerateRequest] | None = None


def num_samples(options: Options) -> int:
    n = options.get("n")
    return 1 if n is None else n


def outcome(delta: TextDelta) -> Outcome | None:
    if delta.finish_reason is None or delta.finish_reason == "length":
        return delta.finish_reason
    return "tool_calls" if delta.has_whole_call else "stop"


async def start(
    llm: TextGenerator, prompts: Sequence[list[int]], options: Options, context: RequestContext
) -> tuple[list[GenerateRequest], Batch[TextDelta]]:
    """Start all of the prompts, or none. `options` have been `checked`."""
    options, scheduling = llm.defaults.applied(options), scheduling_fields(options)
    eos_token_ids = [] if options.get("ignore_eos") else llm.eos_token_ids
    sampling = Sampling(
        **sampling_fields(options),
        end_token_ids=eos_token_ids + (options.get("stop_token_ids") or []),
        bad_sequences=await llm.encode_bad_words(options.get("bad_words") or ()),
        logprobs=context.logprobs,
        prompt_logprobs=context.prompt_logprobs,
        logits=context.logits,
        prompt_logits=context.prompt_logits,
    )
    listed = {
        "logit_bias": len(sampling.logit_bias),
        "stop_token_ids": len(sampling.end_token_ids),
        "bad_words": sum(map(len, sampling.bad_sequences)),
    }
    if len(prompts) > 1:
        check_listed_tokens({name: count * len(prompts) for name, count in listed.items()})
    stop = options.get("stop") or ()
    include_stop = bool(options.get("include_stop_str_in_output"))
    shared = TextOptions(
        stop=[stop] if isinstance(stop, str) else stop,
        include_stop=include_stop,
        include_end=include_stop,
        skip_special_tokens=options.get("skip_special_tokens") is not False,
        content_logprobs=context.content_logprobs,
    )
    n, chat, constraint = num_samples(options), context.chat, grammars.requested(options)
    beams, requests, texts = beams_of(options, n), [], []
    for prompt in prompts:
        form = chat.reply_format(prompt) if chat else None
        if chat:
            grammar = await chat.grammar(form, constraint)
        else:
            grammar = await grammars.compiled(constraint) if constraint else None
        request = GenerateRequest(
            prompt,
            sampling,
            n,
            grammar=grammar,
            tokenizer_spec=llm.tokenizer.spec if grammar else None,
            beams=beams,
            adapter=context.adapter,
            embeddings=context.embeddings,
            media=media_of(prompt),
            **scheduling,
        )
        requests.append(context.phase(request) if context.phase else request)
        texts.append(replace(shared, reply_format=form) if form else shared)
    with naming_fields(_OPTION_NAMES | {"grammar": constraint.param if constraint else "tools"}):
        return requests, await _start_all(llm, requests, texts)


async def _start_all(
    llm: TextGenerator, requests: Sequence[GenerateRequest], texts: Sequence[TextOptions]
) -> Batch[TextDelta]:
    """The engine sees none of them before all are known to be valid. Streams go on meanwhile."""
    for row, request in enumerate(requests if len(requests) > 1 else ()):
        await asyncio.sleep(0)
        with naming_row(row, len(requests)):
            validate(request, llm.tokens.info)
    generations: list[TextGeneration] = []
    with ExitStack() as undo:
        for request, text in zip(requests, texts, strict=True):
            if generations:
                await asyncio.sleep(0)
            generations.append(llm.generate(request, text))
            undo.callback(generations[-1].cancel)
        undo.pop_all()
    return Batch(len(generations), generations.__getitem__)


async def collect(batch: AsyncIterable[tuple[int, TextDelta]]) -> list[tuple[int, TextDelta]]:
    """For each sample in order, its prompt's position and all of its deltas as one."""
    pieces: dict[tuple[int, int], list[TextDelta]] = {}
    async for row, delta in batch:
        pieces.setdefault((row, delta.sample), []).append(delta)
    samples: list[tuple[int, TextDelta]] = []
    for row, sample in sorted(pieces):
        if samples:
            await asyncio.sleep(0)
        samples.append((row, _joined(pieces.pop((row, sample)))))
    return samples


def _joined(deltas: list[TextDelta]) -> TextDelta:
    first, last = deltas[0], deltas[-1]
    has_events = any(delta.chat_events for delta in deltas)
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=first.logprobs and [each for delta in deltas for each in delta.logprobs or ()],
        prompt_logprobs=first.prompt_logprobs,
        chat_events=[event for delta in deltas for event in delta.events] if has_events else (),
        content_logprobs=None
        if first.content_logprobs is None
        else [each for delta in deltas for each in delta.content_logprobs or ()],
    )
