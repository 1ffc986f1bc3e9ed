"""The token generator seam: token ids in, a stream of token deltas out."""

from typing import Annotated, Literal, NamedTuple, Protocol, Self

import msgspec

from despina.protocol.attachments import Adapter, Beams, Embeddings, TokenizerSpec
from despina.protocol.control import Command
from despina.protocol.latency import Latencies
from despina.protocol.media import EncoderInfo, Placement, SpeechInfo
from despina.protocol.options import FRACTION, Limit, Option, at_least, between

# "end": one of `end_token_ids` was sampled. "stop": the output ends with a stop sequence, or
# completes its grammar.
FinishReason = Literal["end", "stop", "length"]

_MOST_ROWS_WITH_DRAFTS = 256  # Beyond so many, a step is bound by arithmetic.
_PENALTY = between(-1000, 1000)
_TOP_LOGPROBS = Option(
    "Report log-probabilities, with this many alternatives.", between(0, 20), public=False
)


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to choose tokens and when to stop.

    The order is: penalties, bias and bans, temperature, top-k, top-p, min-p.
    """

    # fmt: off
    max_tokens: Annotated[int | None, Option(
        "Most new tokens. It is lowered to the room that the prompt leaves.", at_least(1),
        unset="no limit", token_tensor="request_output_len",
    )] = None
    min_tokens: Annotated[int, Option(
        "Neither an end token nor a stop string ends the output before this many tokens.",
        at_least(0), tensor="min_length",
    )] = 0
    temperature: Annotated[float, Option(
        "Divides the logits. 0 is greedy.", between(0, 10**6),
    )] = 1.0
    top_k: Annotated[int, Option(
        "Keeps this many of the likeliest tokens, and any that tie. 0 and -1 are no limit.",
        at_least(0), token_tensor="runtime_top_k",
    )] = 0
    top_p: Annotated[float, Option(
        "Keeps the likeliest tokens that add up to this probability, and any that tie.", FRACTION,
        token_tensor="runtime_top_p",
    )] = 1.0
    min_p: Annotated[float, Option(
        "Drops tokens below this share of the top probability.", between(0, 1),
    )] = 0.0
    repetition_penalty: Annotated[float, Option(
        "Penalises tokens of the prompt and the output.", between(0.001, 1000),
    )] = 1.0
    presence_penalty: Annotated[float, Option(
        "Penalises a token of the output once.", _PENALTY,
    )] = 0.0
    frequency_penalty: Annotated[float, Option(
        "Penalises a token each time it is in the output.", _PENALTY,
    )] = 0.0
    logit_bias: Annotated[dict[int, float], Option("A number to add, by token id.")] = {}
    seed: Annotated[int | None, Option(
        "Sample i uses seed + i, modulo 2**64.",
        Limit("a 64-bit integer", lambda n: -(2**63) <= n < 2**64), unset="fresh",
        tensor="random_seed", datatype="UINT64",
    )] = None
    # fmt: on
    end_token_ids: list[int] = []  # The checkpoint's EOS is not implied.
    stop_sequences: list[list[int]] = []  # Matched within the output.
    bad_sequences: list[list[int]] = []  # The last id is banned wherever the others precede it.
    logprobs: Annotated[int | None, _TOP_LOGPROBS] = None
    prompt_logprobs: Annotated[int | None, _TOP_LOGPROBS] = None
    logits: bool = False  # With `logprobs`.
    prompt_logits: bool = False  # With both kinds: the last position's come with the first token.
    measure: bool = False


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
    grammar: str | None = None  # In llguidance's form. It needs `tokenizer_spec`.
    tokenizer_spec: TokenizerSpec | None = None
    beams: Beams | None = None  # The samples are then the best beams, each in one delta.
    adapter: Adapter | None = None
    embeddings: Embeddings | None = None
    # The output is as many of these as the model agrees with, and one token more.
    draft: list[int] | None = None
    media: list[Placement] = []  # In the order of the prompt.
    pools: bool = False  # It gives one delta, with a vector and no token.
    priority: int = 0  # Lower starts sooner, and is preempted later.
    cache_salt: bytes = b""  # A digest. Only requests with the same one share cached prefixes.

    @property
    def cache_key(self) -> bytes:
        """With the prompt and its media, this settles the KV, and who may reuse it."""
        digests = (each.digest for each in (self.adapter, self.embeddings) if each)
        return b"".join(digests) + self.cache_salt


class Logprob(msgspec.Struct, array_like=True, gc=False):
    """The model's own log-probabilities at one position, before any sampling setting."""

    value: float  # Of the token that stands there.
    top: list[tuple[int, float]]  # (token id, log-probability), best first.
    logits: bytes = b""  # float32, if they were asked for.


class Measures(msgspec.Struct, gc=False):
    """Of one sample so far. The times are since the Unix epoch."""

    arrival_time_ns: int
    first_scheduled_time_ns: int = 0
    first_token_time_ns: int = 0
    last_token_time_ns: int = 0
    kv_cache_alloc_total_blocks: int = 0
    kv_cache_reused_blocks: int = 0
    total_draft_tokens: int = 0
    total_accepted_draft_tokens: int = 0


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
    measures: Measures | None = None
    cached_tokens: int = 0  # Those of the prompt that the prefix cache supplied.
    pooled: bytes = b""  # float32


class PoolingInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What the server does around a model that gives one vector for each input."""

    width: int = 0
    normalises: bool = False
    scoring: Literal["logit", "sigmoid"] | None = None  # If it is a cross-encoder.
    num_segments: int = 1  # A token of segment i has its id plus i times the vocabulary's size.
    lower_case: bool = False
    prompts: dict[str, str] = {}  # By name: what to put before a text.
    default_prompt: str = ""


class SpeculationInfo(NamedTuple):
    method: str
    max_drafts: int
    adaptive: bool = True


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
    num_host_blocks: int = 0
    num_cache_groups: int = 1  # Each has its own block for a position, while it keeps that.
    num_stages: int = 1
    is_recurrent: bool = False
    is_bidirectional: bool = False  # As BERT is, so a prompt cannot be cut into chunks.
    encoder: EncoderInfo | None = None  # Of the media that it takes.
    speech: SpeechInfo | None = None
    pooling: PoolingInfo | None = None
    speculation: SpeculationInfo | None = None
    deterministic: bool = False
    hidden_size: int = 0
    num_layers: int = 0
    lora_shapes: dict[str, tuple[int, int]] = {}  # By module: inputs and outputs.
    max_lora_rank: int = 0
    warnings: list[str] = []

    @property
    def max_samples(self) -> int:
        drafts = self.speculation.max_drafts if self.speculation else 0
        return max_samples(self.max_batch_size, self.max_num_tokens, drafts)

    @property
    def kv_cache_tokens(self) -> int:
        """At least: layers with a window hold more of longer sequences."""
        return self.num_blocks // self.num_cache_groups * self.block_size


def max_samples(max_batch_size: int, max_num_tokens: int, max_drafts: int) -> int:
    """The most rows of a step that get logits: one for each sequence, and one for each draft."""
    with_drafts = min(max_batch_size * (1 + max_drafts), _MOST_ROWS_WITH_DRAFTS, max_num_tokens)
    return max(max_batch_size, with_drafts)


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
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    admitted_tokens: int = 0  # Of prompts: once for a request, and not for one that is handed in.
    cached_tokens: int = 0  # Those of them that the prefix cache supplied.
    loaded_tokens: int = 0  # Those of these that came from host memory.


class WorkerState(NamedTuple):
    name: str
    ranks: int
    decodes: bool  # Or else it only reads prompts.
    ready: bool
    restarts: int
    stats: EngineStats


class Generation(Protocol):
    """The deltas of one request's samples, until all have finished.

    Tokens that arrive while nobody reads are merged into the sample's next delta. If the engine
    is lost, iteration gives what had arrived and then raises `Unavailable`. If a grammar cannot be
    followed, it raises `InvalidRequest`.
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
    def adapters_in_use(self) -> set[tuple[str, bool]]:
        """For each open request with a named adapter: the name, and whether it has had a token."""

    @property
    def ready(self) -> bool: ...

    @property
    def workers(self) -> list[WorkerState]:
        """The engines that `info` and `stats` add up."""

    @property
    def is_paused(self) -> bool: ...

    async def command(self, command: Command) -> None:
        """Have all the engines carry it out. Raises `DespinaError`."""

    def generate(self, request: GenerateRequest) -> Generation:
        """Start the request at once, or raise `InvalidRequest` or `Unavailable`."""
