"""What a step needs for a piece of a prompt, besides its tokens."""

import numpy as np
from msgspec.structs import replace

from despina.engine.schedule.sequences import Sequence
from despina.engine.steps import PromptEmbeddings, Scoring
from despina.kernels.interface import Int32Array
from despina.protocol.attachments import Embeddings
from despina.protocol.media import Placement


def take_scoring(
    sequence: Sequence, piece: range, first_row: int, vocab_size: int
) -> Scoring | None:
    """For the positions of the piece whose log-probabilities are still owed."""
    request = sequence.request
    if not (due := request.unscored[: max(piece.stop - request.unscored.start, 0)]):
        return None
    request.unscored = request.unscored[len(due) :]
    following = sequence.tokens[due.start + 1 : due.stop + 1]
    return Scoring(
        first_row + due.start - piece.start,
        np.where(following < vocab_size, following, 0),  # A prompt embedding has no probability.
        request.sampling.prompt_logprobs or 0,
        request.sampling.prompt_logits,
    )


def arriving(sequence: Sequence, vocab_size: int) -> tuple[Int32Array, list[Placement]]:
    """What the device is told of it. An id past the table marks a row of media."""
    tokens, placements = sequence.tokens, sequence.request.media
    tokens = tokens.copy() if placements else tokens
    for each in placements:
        tokens[each.start : each.end] = vocab_size
    return tokens, [Placement(x.start, replace(x.media, values=b"")) for x in placements]


def embedded_rows(
    table: Embeddings, tokens: Int32Array, first_row: int, vocab_size: int
) -> PromptEmbeddings:
    values = np.frombuffer(table.values, table.dtype).reshape(table.rows, -1)
    places = np.flatnonzero(tokens >= vocab_size).astype(np.int32)
    return PromptEmbeddings(places + first_row, values[tokens[places] - vocab_size].ravel())
