"""What the scheduler asks of the device in one step, and what it gets back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.kernels.interface import Int32Array, Spans
from despina.protocol.attachments import Adapter
from despina.protocol.generation import Logprob, Sampling
from despina.protocol.media import Media, Placement


class Bitmask(NamedTuple):
    samples: Int32Array
    words: Int32Array  # [sample, word]: a bit for each token that it may be.


# They are worked out as they are read, which may wait for the previous step. So read them once the
# forward pass has been queued.
Masks = Iterable[Bitmask]


class Rules(NamedTuple):
    """A request's logit bias, bad words and minimum length."""

    words: Int32Array  # The rules, laid out as `kernels.sampling.RULE`, and then their prefixes.
    num_rules: int
    longest_prefix: int


class Arrival(NamedTuple):
    """A sequence takes over a slot."""

    slot: int
    sampling: Sampling  # Without its lists of tokens.
    rules: int | None  # Their key in the same `Changes`.
    prompt_len: int
    seed: int
    tokens: Int32Array
    tables: list[list[int]]  # Its blocks, by group.
    adapter: int  # The number under which it was loaded, or 0.
    media: Sequence[Placement] = ()  # Without their values.


class Encode(NamedTuple):
    """Bring the encoder to this share of its work."""

    media: Media | None  # To begin on. None goes on with the last.
    share: float
    evicted: list[bytes]  # The digests of results to drop.


class AdapterLoad(NamedTuple):
    number: int
    columns: list[int]  # One for each unit of its rank.
    adapter: Adapter


class PromptEmbeddings(NamedTuple):
    """Rows whose embeddings came with their request."""

    rows: Int32Array
    values: NDArray[np.generic]  # Flat.


class Scoring(NamedTuple):
    """Rows whose logits give a prompt's log-probabilities."""

    first_row: int
    next_tokens: Int32Array  # For each row, the token that follows it.
    top: int
    logits: bool


class Report(NamedTuple):
    """A sample whose log-probabilities are wanted."""

    sample: int
    top: int
    logits: bool
    edited: bool  # After the penalties and rules, as beam search ranks them.


class Drafts(NamedTuple):
    """What speculation adds to a step."""

    # By slot. If it has unverified drafts: the position that its first span assumes. Or else 0.
    assumed: Int32Array
    given_rows: Int32Array  # Those of the host's drafts. The drafter's are on the device.
    given_ids: Int32Array
    # After sampling, the drafter makes `num_next` drafts for each of these slots.
    next_slots: Int32Array
    next_assumed: Int32Array  # The position of each one's newest token, at the most.
    num_next: int


@dataclass(slots=True)
class Changes:
    """To be made on the device before a step runs, in this order."""

    # Stores that cannot go on beside the step, since it overwrites their blocks.
    urgent_stores: list[tuple[int, int]] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    new_blocks: list[tuple[int, ...]] = field(default_factory=list)  # Group, slot, index, block.
    # Slots, positions and ids. In a pipeline, only the last stage has seen what was sampled.
    sampled: tuple[Int32Array, Int32Array, Int32Array] | None = None
    # A slot's recurrent states, to a snapshot's blocks and from them. No blocks stand for zeros.
    saves: list[tuple[int, list[int]]] = field(default_factory=list)
    restores: list[tuple[int, list[int]]] = field(default_factory=list)
    # From some blocks to as many others, at once.
    copies: list[tuple[list[int], list[int]]] = field(default_factory=list)
    rules: dict[int, Rules] = field(default_factory=dict)  # The samples of a request share theirs.
    adapters: list[AdapterLoad] = field(default_factory=list)
    prompt_embeddings: list[PromptEmbeddings] = field(default_factory=list)
    encodes: list[Encode] = field(default_factory=list)
    # From the device's blocks to the host's, and then back. These two go on beside the step.
    stores: list[tuple[int, int]] = field(default_factory=list)
    loads: list[tuple[int, int]] = field(default_factory=list)

    @property
    def are_work(self) -> bool:
        """Whether they are worth a step with no rows."""
        return bool(self.saves or self.encodes or self.loads)


@dataclass(slots=True)
class Step:
    changes: Changes
    spans: Spans  # None of them, if the step is only for its changes.
    sampled: Int32Array  # The spans after which a token is sampled.
    reports: list[Report]
    scorings: list[Scoring]
    adapted: bool  # Some row may have an adapter.
    drafts: Drafts | None = None
    skips_drafter: bool = False  # It stores no KV for these rows.


class StepResult(NamedTuple):
    token_ids: Int32Array  # For each of `sampled`.
    logprobs: dict[int, Logprob]  # By sample.
    scores: list[list[Logprob]]  # For each of the step's `scorings`.
    pooled: Sequence[bytes] = ()  # For each of `sampled`, in the place of a token.
    # These two come if the step has `drafts`. By sample: it was the draft that stood in its place.
    accepted: NDArray[np.bool_] = np.zeros(0, np.bool_)
    drafts: Int32Array = np.zeros((0, 0), np.int32)  # [draft, one of `next_slots`]
