"""Completing a batch of prompts as `Options` ask."""

from collections.abc import AsyncIterable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from despina.errors import naming_fields
from despina.protocol.attachments import Adapter, Embeddings
from despina.protocol.generation import GenerateRequest, Sampling
from despina.text import grammars
from despina.text.batch import Batch
from despina.text.chat.prompting import Chat
from despina.text.generator import TextDelta, TextGenerator, TextOptions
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
    adapter: Adapter | None = None
    embeddings: Embeddings | None = None
    phase: Callable[[GenerateRequest], GenerateRequest] | None = None


def num_samples(options: Options) -> int:
    n = options.get("n")
    return 1 if n is None else n


def outcome(delta: TextDelta) -> Outcome | None:
    if delta.finish_reason is None or delta.finish_reason == "length":
        return delta.finish_reason
    return "tool_calls" if delta.num_tool_calls else "stop"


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
    stop = options.get("stop") or ()
    include_stop = bool(options.get("include_stop_str_in_output"))
    shared = TextOptions(
        stop=[stop] if isinstance(stop, str) else stop,
        include_stop=include_stop,
        include_end=include_stop,
        skip_special_tokens=options.get("skip_special_tokens") is not False,
    )
    n, chat, constraint = num_samples(options), context.chat, grammars.requested(options)
    beams, requests, texts = beams_of(options, n), [], []
    for prompt in prompts:
        if chat:
            grammar = await chat.grammar(prompt, constraint)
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
            **scheduling,
        )
        requests.append(context.phase(request) if context.phase else request)
        texts.append(replace(shared, reader=chat.reader(prompt)) if chat else shared)
    with naming_fields(_OPTION_NAMES | {"grammar": constraint.param if constraint else "tools"}):
        return requests, Batch(len(requests), lambda row: llm.generate(requests[row], texts[row]))


async def collect(batch: AsyncIterable[tuple[int, TextDelta]]) -> list[tuple[int, TextDelta]]:
    """For each sample in order, its prompt's position and all of its deltas as one."""
    pieces: dict[tuple[int, int], list[TextDelta]] = {}
    async for row, delta in batch:
        pieces.setdefault((row, delta.sample), []).append(delta)
    return [(row, _joined(pieces[row, sample])) for row, sample in sorted(pieces)]


def _joined(deltas: list[TextDelta]) -> TextDelta:
    first, last = deltas[0], deltas[-1]
    return TextDelta(
        first.sample,
        "".join(delta.text for delta in deltas),
        [token for delta in deltas for token in delta.token_ids],
        first.logprobs and [logprob for delta in deltas for logprob in delta.logprobs or ()],
        first.prompt_logprobs,
        last.finish_reason,
        last.stop_reason,
        last.ticket,
        last.measures,
        "".join(delta.reasoning for delta in deltas),
        [call for delta in deltas for call in delta.tool_calls],
        last.num_tool_calls,
    )
