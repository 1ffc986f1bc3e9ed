"""The token generator seam: token ids in, a stream of token deltas out."""

import math
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol, Self

import msgspec

from despina.errors import InvalidRequest
from despina.latency import Latencies

MAX_SAMPLES = 1024
MAX_TOP_LOGPROBS = 20
MAX_WORD_LIST_TOKENS = 16384  # In each of a request's lists of end, stop and bad words.

# "end": one of `end_token_ids` was sampled. "stop": the output ends with a stop sequence.
FinishReason = Literal["end", "stop", "length"]


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to choose tokens and when to stop.

    The order is: penalties, bias and bans, temperature, top-k, top-p, min-p.
    """

    max_tokens: int | None = None  # Clamped to the room that the prompt leaves.
    min_tokens: int = 0  # `end_token_ids` cannot be sampled before this many new tokens.
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 is no limit.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # Counts the prompt and the output.
    presence_penalty: float = 0.0  # These two count the output alone.
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    end_token_ids: list[int] = []  # The checkpoint's EOS is not implied.
    stop_sequences: list[list[int]] = []  # Matched within the output.
    bad_sequences: list[list[int]] = []  # The last id is banned wherever the others precede it.
    seed: int | None = None  # Sample i uses seed + i, modulo 2**64. None draws a fresh one.
    logprobs: int | None = None  # Report log-probabilities, with this many best alternatives.
    prompt_logprobs: int | None = None


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    """Where a prompt's KV waits to be fetched."""

    host: str
    port: int
    lease: bytes
    seed: int  # For a request that has none, so that both sides sample the same first token.


class GenerateRequest(msgspec.Struct, frozen=True):
    prompt: list[int]
    sampling: Sampling
    num_samples: int = 1
    context_only: bool = False  # Each sample gives its first token, and a ticket.
    lease_s: float = 0.0  # How long a ticket that has been read is good for, after `cancel`.
    ticket: Ticket | None = None  # Fetch the prompt's KV, or compute it if that fails.


class Logprob(msgspec.Struct, array_like=True, gc=False):
    """The model's own log-probabilities at one position, before any sampling setting."""

    value: float  # Of the token that stands there.
    top: list[tuple[int, float]]  # (token id, log-probability), best first.


class TokenDelta(msgspec.Struct, gc=False):
    """What one sample has gained since its last delta: never less than one token.

    The token that ends a sample is included, whatever the reason.
    """

    sample: int
    token_ids: list[int]
    logprobs: list[Logprob] | None = None  # One for each of `token_ids`, if asked for.
    # On each sample's first delta, if asked for: one for each prompt token but the first.
    prompt_logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    ticket: Ticket | None = None


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the engine settled on at start."""

    architecture: str
    device: str  # For people: "NVIDIA H100 80GB HBM3", "CPU (2 threads)".
    kernels: Literal["cuda", "cpu", "reference"]
    dtype: str  # Of the weights, but for those that are quantised.
    quantization: str | None = None
    vocab_size: int
    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    block_size: int
    num_blocks: int
    warnings: list[str] = []


class EngineStats(msgspec.Struct, array_like=True, gc=False):
    running: int = 0  # Sequences that hold a place in the batch.
    waiting: int = 0  # Sequences that do not, paused ones included.
    paused: int = 0  # Preempted and not yet resumed.
    scheduled: int = 0  # Sequences in the latest step; 0 when idle.
    prefilling: int = 0  # Those of them that were reading their prompt.
    used_blocks: int = 0  # By sequences and hand-offs. Evictable prefix blocks count as free.
    # Totals since the start:
    steps: int = 0
    prompt_tokens: int = 0  # Computed, so not those found in the cache.
    generated_tokens: int = 0
    reused_blocks: int = 0
    preemptions: int = 0
    fetches: int = 0  # Hand-offs received.
    fetched_blocks: int = 0
    fetch_s: float = 0.0
    failed_fetches: int = 0  # Their prompts were computed again.


class WorkerState(NamedTuple):
    name: str
    ready: bool
    restarts: int
    stats: EngineStats


class Generation(Protocol):
    """The deltas of one request's samples, until all have finished.

    Tokens that arrive while nobody reads are merged into the sample's next delta. If the engine
    is lost, iteration gives what had arrived and then raises `Unavailable`.
    """

    def __aiter__(self) -> Self: ...

    async def __anext__(self) -> TokenDelta: ...

    def cancel(self, sample: int | None = None) -> None:
        """Drop one sample or all, with their unread tokens. Harmless once they have ended.

        A reader that leaves early must call this. A reader that is waiting sees the end.
        """


class TokenGenerator(Protocol):
    @property
    def info(self) -> EngineInfo: ...

    @property
    def stats(self) -> EngineStats: ...

    @property
    def latencies(self) -> Latencies: ...

    @property
    def ready(self) -> bool: ...

    @property
    def workers(self) -> list[WorkerState]:
        """The engines that `info` and `stats` add up."""

    def generate(self, request: GenerateRequest) -> Generation:
        """Start the request at once, or raise `InvalidRequest` or `Unavailable`."""


def validate(request: GenerateRequest, info: EngineInfo) -> None:
    """Raise `InvalidRequest` for anything that the engine could not carry out."""
    if not request.prompt:
        raise InvalidRequest("is empty. Send at least one token.", param="prompt")
    if len(request.prompt) >= info.max_seq_len:
        raise InvalidRequest(
            f"has {len(request.prompt)} tokens, but the maximum sequence length is "
            f"{info.max_seq_len}, output included. Shorten it, or raise --max-seq-len.",
            param="prompt",
        )
    _check_ids("prompt", request.prompt, info.vocab_size)
    if not 1 <= request.num_samples <= MAX_SAMPLES:
        raise InvalidRequest(
            f"must be from 1 to {MAX_SAMPLES}, not {request.num_samples}.", param="num_samples"
        )
    sampling = request.sampling
    for name, (accepts, expected) in _RANGES.items():
        value = getattr(sampling, name)
        if value is not None and not accepts(value):
            raise InvalidRequest(f"must be {expected}, not {value}.", param=name)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise InvalidRequest(
            f"is {sampling.min_tokens}, more than the {sampling.max_tokens} tokens asked for. "
            "Lower it, or ask for more.",
            param="min_tokens",
        )
    _check_ids("logit_bias", sampling.logit_bias, info.vocab_size)
    if any(math.isnan(bias) or bias == math.inf for bias in sampling.logit_bias.values()):
        raise InvalidRequest("must hold finite numbers, or -inf for a ban.", param="logit_bias")
    _check_words("end_token_ids", [[token] for token in sampling.end_token_ids], info.vocab_size)
    _check_words("stop_sequences", sampling.stop_sequences, info.vocab_size)
    _check_words("bad_sequences", sampling.bad_sequences, info.vocab_size)


# The comparisons are written so that NaN fails them.
_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "max_tokens": (lambda n: 1 <= n < 2**63, "at least 1 and below 2**63"),
    "min_tokens": (lambda n: 0 <= n < 2**63, "at least 0 and below 2**63"),
    "temperature": (lambda x: 0 <= x <= 1e6, "from 0 (greedy) to 1000000"),
    "top_k": (lambda n: 0 <= n < 2**63, "at least 0 (no limit) and below 2**63"),
    "top_p": (lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda x: 1e-3 <= x <= 1e3, "from 0.001 to 1000"),
    "presence_penalty": (lambda x: abs(x) <= 1e3, "from -1000 to 1000"),
    "frequency_penalty": (lambda x: abs(x) <= 1e3, "from -1000 to 1000"),
    "seed": (lambda n: -(2**63) <= n < 2**64, "a 64-bit integer"),
    "logprobs": (lambda n: 0 <= n <= MAX_TOP_LOGPROBS, f"from 0 to {MAX_TOP_LOGPROBS}"),
    "prompt_logprobs": (lambda n: 0 <= n <= MAX_TOP_LOGPROBS, f"from 0 to {MAX_TOP_LOGPROBS}"),
}


def _check_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token < vocab_size:
            raise InvalidRequest(
                f"holds token id {token}, but this model's ids are 0 to {vocab_size - 1}.",
                param=name,
            )


def _check_words(name: str, words: list[list[int]], vocab_size: int) -> None:
    if not all(words):
        raise InvalidRequest("holds a word of no tokens. Remove it.", param=name)
    if (total := sum(map(len, words))) > MAX_WORD_LIST_TOKENS:
        raise InvalidRequest(
            f"holds {total} tokens; the limit is {MAX_WORD_LIST_TOKENS}.", param=name
        )
    for word in words:
        _check_ids(name, word, vocab_size)
