"""Completing a batch of prompts as `Options` ask."""

from collections.abc import Callable, Sequence
from typing import Literal

from despina.errors import naming_fields
from despina.generation import FinishReason, GenerateRequest, Sampling
from despina.text.batch import Batch
from despina.text.generator import TextDelta, TextGenerator, TextOptions
from despina.text.options import Options, sampling_fields

FINISH_REASONS: dict[FinishReason | None, Literal["stop", "length"] | None] = {
    None: None,
    "end": "stop",
    "stop": "stop",
    "length": "length",
}
_OPTION_NAMES = {
    "num_samples": "n",
    "end_token_ids": "stop_token_ids",
    "bad_sequences": "bad_words",
}


def num_samples(options: Options) -> int:
    n = options.get("n")
    return 1 if n is None else n


async def start(
    llm: TextGenerator,
    prompts: Sequence[list[int]],
    options: Options,
    *,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
    phase: Callable[[GenerateRequest], GenerateRequest] = lambda whole: whole,
) -> Batch[TextDelta]:
    """Start all of the prompts, or none. `options` have been `checked`."""
    eos_token_ids = [] if options.get("ignore_eos") else llm.eos_token_ids
    sampling = Sampling(
        **sampling_fields(options),
        end_token_ids=eos_token_ids + (options.get("stop_token_ids") or []),
        bad_sequences=await llm.encode_bad_words(options.get("bad_words") or ()),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
    )
    stop = options.get("stop") or ()
    include_stop = bool(options.get("include_stop_str_in_output"))
    text_options = TextOptions(
        stop=[stop] if isinstance(stop, str) else stop,
        include_stop=include_stop,
        include_end=include_stop,
        skip_special_tokens=options.get("skip_special_tokens") is not False,
    )
    requests = [phase(GenerateRequest(each, sampling, num_samples(options))) for each in prompts]
    with naming_fields(_OPTION_NAMES):
        return Batch(len(requests), lambda row: llm.generate(requests[row], text_options))


async def collect(batch: Batch[TextDelta]) -> list[tuple[int, TextDelta]]:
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
    )
