"""A request, and each of its samples, as the engine keeps them."""

import secrets
import time
from dataclasses import dataclass, field

import numpy as np

from despina.engine.cache.blocks import chained_key
from despina.engine.schedule.grammar import GrammarMatcher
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


@dataclass(eq=False, slots=True)
class Request:
    """What the samples of one prompt have in common."""

    client: int
    first_id: int
    seed: int
    sampling: Sampling
    prompt_len: int
    limit: int  # The most tokens that a sample may reach, prompt included.
    last_tokens: list[int]  # Each token that may end a sample, once.
    unscored: range  # Prompt positions whose logits are wanted, and are in no step yet.
    prompt_logprobs: list[Logprob] | None  # Until they are sent.
    salt: bytes  # Its blocks are found only by requests with the same.
    context_only: bool
    ticket: Ticket | None  # Until its fetch begins.
    adapter: Adapter | None
    embeddings: Embeddings | None
    draft: list[int] | None
    is_beam: bool = False  # It gives one token's best choices, and others go on from its blocks.
    granted: Ticket | None = None

    def finish_reason(self, tokens: Int32Array, limit: int) -> FinishReason | None:
        """Why a sample with these tokens is over, if it is."""
        last, output = int(tokens[-1]), tokens[self.prompt_len :]
        if last in self.sampling.end_token_ids:
            return "end"
        for word in self.sampling.stop_sequences:
            if word[-1] == last and output[-len(word) :].tolist() == word:
                return "stop"
        return "length" if len(tokens) >= limit else None


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    id: int  # The client's.
    seed: int
    tokens: Int32Array  # As of when it last had no slot. A slot's are in the scheduler's table.
    matcher: GrammarMatcher | None = None
    measures: Measures | None = None
    slot: int | None = None
    blocks: list[int] = field(default_factory=list)
    _keys: list[bytes] = field(default_factory=list)

    def continued(self, request: Request, sequence_id: int, token: int) -> "Sequence":
        """A sequence with another token in place of this one's last."""
        tokens = self.tokens.copy()
        tokens[-1] = token
        return Sequence(request, sequence_id, self.seed, tokens, _keys=[*self._keys])

    def block_keys(self, tokens: Int32Array, block_size: int) -> list[bytes]:
        """A key for each full block of `tokens`, which are a beginning of this sequence."""
        keys, count = self._keys, len(tokens) // block_size
        for start in range(len(keys) * block_size, count * block_size, block_size):
            keys.append(
                chained_key(
                    keys[-1] if keys else self.request.salt, tokens[start : start + block_size]
                )
            )
        return keys[:count]

    def tail_key(self, block_size: int) -> bytes | None:
        """A key for the part-filled block that ends just before the last of `tokens`.

        The last token is left out because it is always computed again, for its logits.
        """
        head = self.tokens[:-1]
        if not (rest := len(head) % block_size):
            return None
        return chained_key(
            [self.request.salt, *self.block_keys(head, block_size)][-1], head[-rest:]
        )


def new_sequences(
    client: int,
    first_id: int,
    given: GenerateRequest,
    max_seq_len: int,
    salt: bytes,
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
        sampling,
        prompt_len=len(prompt),
        limit=min(max_seq_len, len(prompt) + max_tokens),
        last_tokens=[*{*sampling.end_token_ids, *(word[-1] for word in sampling.stop_sequences)}],
        unscored=range(len(prompt) - 1 if scored else 0),
        prompt_logprobs=[] if scored else None,
        salt=salt + given.cache_key,
        context_only=given.context_only,
        ticket=given.ticket,
        adapter=given.adapter,
        embeddings=given.embeddings,
        draft=given.draft,
    )
    return [
        Sequence(
            request,
            first_id + sample,
            (seed + sample) % 2**64,
            prompt,
            matcher and matcher.copy(sampling.end_token_ids),
            Measures(time.time_ns()) if sampling.measure else None,
        )
        for sample in range(given.num_samples)
    ]
