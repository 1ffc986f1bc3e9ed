"""What an engine can carry out."""

import math
from collections.abc import Collection, Mapping
from itertools import chain

from despina.errors import InvalidRequest, PromptTooLong
from despina.protocol.attachments import MAX_BEAM_WIDTH, Beams
from despina.protocol.generation import EngineInfo, GenerateRequest, Sampling
from despina.protocol.media import MAX_IMAGE_TOKENS
from despina.protocol.options import options_of

MAX_SAMPLES = 1024
MAX_WORD_LIST_TOKENS = 16384  # In each of a request's lists of end, stop and bad words.
MAX_LISTED_TOKENS = 2**20  # In those lists and the biases, over all of a request's prompts.
MAX_LOGITS_BYTES = 2**30  # That one prompt may ask for.

_LIMITS = {name: each.limit for name, each in options_of(Sampling).items() if each.limit}


def validate(request: GenerateRequest, info: EngineInfo) -> None:
    """Raise `InvalidRequest` for anything that the engine could not carry out."""
    if not request.prompt:
        raise InvalidRequest("is empty. Send at least one token.", param="prompt")
    if info.pooling and not request.pools:
        raise InvalidRequest(
            "This model gives embeddings or scores, and no text. Use /v1/embeddings or /rerank."
        )
    if info.speech and not request.media:
        raise InvalidRequest("This model takes speech, and no text. Use /v1/audio/transcriptions.")
    if len(request.prompt) + (not request.pools) > info.max_seq_len:
        raise PromptTooLong(len(request.prompt), info.max_seq_len)
    embedded_rows = request.embeddings.rows if request.embeddings else 0
    check_ids("prompt", request.prompt, info.vocab_size + embedded_rows)
    if not 1 <= request.num_samples <= MAX_SAMPLES:
        raise InvalidRequest(
            f"must be from 1 to {MAX_SAMPLES}, not {request.num_samples}.", param="num_samples"
        )
    sampling = request.sampling
    for name, (expected, accepts) in _LIMITS.items():
        value = getattr(sampling, name)
        if value is not None and not accepts(value):
            raise InvalidRequest(f"must be {expected}, not {value}.", param=name)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise InvalidRequest(
            f"is {sampling.min_tokens}, more than the {sampling.max_tokens} tokens asked for. "
            "Lower it, or ask for more.",
            param="min_tokens",
        )
    check_ids("logit_bias", sampling.logit_bias, info.vocab_size)
    if not all(map(math.inf.__gt__, sampling.logit_bias.values())):
        raise InvalidRequest("must hold finite numbers, or -inf for a ban.", param="logit_bias")
    _check_words(
        "end_token_ids", [ends] if (ends := sampling.end_token_ids) else [], info.vocab_size
    )
    _check_words("stop_sequences", sampling.stop_sequences, info.vocab_size)
    _check_words("bad_sequences", sampling.bad_sequences, info.vocab_size)
    check_ids("draft", request.draft or (), info.vocab_size)
    if request.draft and info.is_recurrent:
        raise InvalidRequest("cannot be verified by recurrent layers. Leave it out.", param="draft")
    longest = max((each.media.num_tokens for each in request.media), default=0)
    if longest > MAX_IMAGE_TOKENS:
        raise InvalidRequest(
            f"has an image of {longest} tokens; the limit is {MAX_IMAGE_TOKENS}.", param="prompt"
        )
    if info.encoder and info.encoder.bidirectional and longest > info.max_num_tokens:
        raise InvalidRequest(
            f"has an image of {longest} tokens, which this model reads in one step, but a step "
            f"holds {info.max_num_tokens}. Raise --max-num-tokens.",
            param="prompt",
        )
    if request.beams:
        _check_beams(request, request.beams)
    if sampling.logits or sampling.prompt_logits:
        _check_logits(request, info)
    if request.adapter and info.deterministic:
        raise InvalidRequest("cannot be used with --deterministic.", param="adapter")
    if request.adapter and request.adapter.rank > info.max_lora_rank:
        raise InvalidRequest(
            f"has rank {request.adapter.rank}, but there is room for {info.max_lora_rank}. On a "
            "GPU, a smaller KV cache leaves more.",
            param="adapter",
        )


def check_listed_tokens(counts: Mapping[str, int]) -> None:
    """`counts` are by field, over all prompts. Samples share their prompt's lists."""
    if (total := sum(counts.values())) > MAX_LISTED_TOKENS:
        raise InvalidRequest(
            f"and the other lists of tokens hold {total} over all prompts; the limit is "
            f"{MAX_LISTED_TOKENS}. Split the batch.",
            param=max(counts, key=counts.__getitem__),
        )


def _check_beams(request: GenerateRequest, beams: Beams) -> None:
    if not request.num_samples <= beams.width <= MAX_BEAM_WIDTH:
        raise InvalidRequest(
            f"must be from {request.num_samples}, the number of sequences asked for, to "
            f"{MAX_BEAM_WIDTH}, not {beams.width}.",
            param="beam_width",
        )
    if not abs(beams.length_penalty) <= 32:
        raise InvalidRequest("must be from -32 to 32.", param="length_penalty")
    for name in ("grammar", "draft"):
        if getattr(request, name) is not None:
            raise InvalidRequest("cannot be combined with beam search. Drop one.", param=name)


def _check_logits(request: GenerateRequest, info: EngineInfo) -> None:
    sampling, length = request.sampling, len(request.prompt)
    new_tokens = min(sampling.max_tokens or info.max_seq_len, info.max_seq_len - length)
    copies = request.beams.width if request.beams else request.num_samples
    positions = length * sampling.prompt_logits + new_tokens * copies * sampling.logits
    if positions > (most := MAX_LOGITS_BYTES // (4 * info.vocab_size)):
        raise InvalidRequest(
            f"asks for {positions} positions; with this vocabulary the limit is {most}. Shorten "
            "the prompt, or ask for fewer tokens.",
            param="logits" if sampling.logits else "prompt_logits",
        )


def check_ids(name: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token in (min(token_ids), max(token_ids)) if token_ids else ():
        if not 0 <= token < vocab_size:
            raise InvalidRequest(
                f"holds token id {token}, but this model's ids are 0 to {vocab_size - 1}.",
                param=name,
            )


def _check_words(name: str, words: list[list[int]], vocab_size: int) -> None:
    if not words:
        return
    if not all(words):
        raise InvalidRequest("holds a word of no tokens. Remove it.", param=name)
    if (total := sum(map(len, words))) > MAX_WORD_LIST_TOKENS:
        raise InvalidRequest(
            f"holds {total} tokens; the limit is {MAX_WORD_LIST_TOKENS}.", param=name
        )
    check_ids(name, [*chain.from_iterable(words)], vocab_size)
