"""What the scheduler asks of the device in one step, and what it gets back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from despina.engine.sequences import Request
from despina.generation import Logprob
from despina.kernels.interface import Int32Array, Spans


class Arrival(NamedTuple):
    """A sequence takes over a slot."""

    slot: int
    request: Request
    seed: int
    tokens: Int32Array
    blocks: list[int]


class Scoring(NamedTuple):
    """Rows whose logits give a prompt's log-probabilities."""

    request: Request
    first_row: int
    next_tokens: Int32Array  # For each row, the token that follows it.


@dataclass(slots=True)
class Changes:
    """To be made on the device before a step runs."""

    arrivals: list[Arrival] = field(default_factory=list)
    new_blocks: list[tuple[int, int, int]] = field(default_factory=list)  # Slot, index, block.
    copies: list[tuple[int, int]] = field(default_factory=list)  # From and to a block, in order.


@dataclass(slots=True)
class Step:
    changes: Changes
    spans: Spans
    # The first `len(serials)` spans reach the end of their sequences, and each samples a token.
    # A slot's serial changes when its sequence leaves, which voids the steps still under way.
    serials: NDArray[np.int64]
    top_logprobs: Int32Array  # For each of those, how many alternatives to report; -1 for nothing.
    scorings: list[Scoring]


class StepResult(NamedTuple):
    token_ids: Int32Array  # For each span that samples.
    logprobs: dict[int, Logprob]  # By span.
    scores: list[list[Logprob]]  # For each of the step's `scorings`.
