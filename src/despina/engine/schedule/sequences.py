"""A request, and each of its samples, as the engine keeps them."""

import secrets
import time
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from despina.engine.cache.keys import BlockKeys
from despina.engine.cache.manager import Allocation
from despina.engine.schedule.grammar import GrammarMatcher
from despina.engine.schedule.rules import Endings, rules_of
from despina.engine.steps import Rules
from despina.kernels.interface import Int32Array
from despina.protocol.attachments import Adapter, Embeddings
from despina.protocol.generation import (
    FinishReason,
    GenerateRequest,
    Logprob,
    Measures,
    Sampling,
    Ticket,
)
from despina.protocol.media import Placement


@dataclass(eq=False, slots=True)
class Request:
    """What the samples of one prompt have in common."""

    client: int
    first_id: int
    seed: int
    sampling: Sampling  # Without its lists of tokens, which `rules` and `endings` stand for.
    rules: Rules | None
    endings: Endings
    prompt_len: int
    limit: int  # The most tokens that a sample may reach, prompt included.
    unscored: range  # Prompt positions whose logits are wanted, and are in no step yet.
    prompt_logprobs: list[Logprob] | None  # Until they are sent.
    context_only: bool
    ticket: Ticket | None  # Until its fetch begins.
    adapter: Adapter | None
    embeddings: Embeddings | None
    draft: list[int] | None
    priority: int
    media: list[Placement]
    is_beam: bool = False  # It gives one token's best choices, and others go on from its blocks.
    granted: Ticket | None = None
    on_device: int | None = None  # Tokens of its prefix hit, before a load from host memory.
    has_begun: bool = False  # From then on, what the cache holds may be its own work.

    def finish_reason(self, tokens: Int32Array, limit: int) -> FinishReason | None:
        """Why a sample with these tokens is over, if it is."""
        if reason := self.endings.reason(tokens[self.prompt_len :]):
            return reason
        return "length" if len(tokens) >= limit else None


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    id: int  # The client's.
    seed: int
    tokens: Int32Array  # As of when it last had no slot. A slot's are in `HostSlotState`.
    allocation: Allocation
    matcher: GrammarMatcher | None = None
    measures: Measures | None = None
    slot: int | None = None

    def continued(self, request: Request, sequence_id: int, token: int) -> "Sequence":
        """A sequence with another token in place of this one's last."""
        tokens, allocation = self.tokens.copy(), Allocation(self.allocation.keys.copy())
        tokens[-1] = token
        return Sequence(request, sequence_id, self.seed, tokens, allocation)

    @property
    def reusable(self) -> Int32Array:
        """The tokens that need no logits, so that the cache may supply them."""
        unscored = self.request.unscored
        return self.tokens[: unscored.start if unscored else -1]


def new_sequences(
    client: int,
    first_id: int,
    given: GenerateRequest,
    max_seq_len: int,
    keys: BlockKeys,
    matcher: GrammarMatcher | None,
) -> list[Sequence]:
    sampling, prompt = given.sampling, np.array(given.prompt, np.int32)
    scored = sampling.prompt_logprobs is not None
    seed = sampling.seed
    if seed is None:
        seed = given.ticket.seed if given.ticket else secrets.randbits(64)
    max_tokens = 1 if given.context_only else sampling.max_tokens or max_seq_len
    request = Request(
        client,
        first_id,
        seed % 2**64,
        replace(sampling, logit_bias={}, end_token_ids=[], stop_sequences=[], bad_sequences=[]),
        rules_of(sampling, len(prompt)),
        Endings(sampling),
        prompt_len=len(prompt),
        limit=min(max_seq_len, len(prompt) + max_tokens),
        unscored=range(len(prompt) - 1 if scored else 0),
        prompt_logprobs=[] if scored else None,
        context_only=given.context_only,
        ticket=given.ticket,
        adapter=given.adapter,
        embeddings=given.embeddings,
        draft=given.draft,
        priority=given.priority,
        media=given.media,
        has_begun=given.ticket is not None,
    )
    end_token_ids = np.array(sampling.end_token_ids, np.int32)
    return [
        Sequence(
            request,
            first_id + sample,
            (seed + sample) % 2**64,
            prompt,
            Allocation(keys.copy()),
            matcher and matcher.copy(end_token_ids),
            Measures(time.time_ns()) if sampling.measure else None,
        )
        for sample in range(given.num_samples)
    ]
