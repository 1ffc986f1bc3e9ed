"""From the tokens of one window to its segments of text."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

FRAMES_PER_TIMESTAMP = 2


class Piece(NamedTuple):
    start: int  # In frames from the window's start, as is the end.
    end: int
    token_ids: list[int]


def split_window(token_ids: Sequence[int], first_stamp: int, size: int) -> tuple[list[Piece], int]:
    """The finished segments of a window of `size` frames, and how far the next one begins after it.

    Two timestamps in a row divide segments. The window may cut the last one off, which then lacks
    its closing timestamp, and is left to the next window.
    """
    frames = [
        (each - first_stamp) * FRAMES_PER_TIMESTAMP if each >= first_stamp else -1
        for each in token_ids
    ]
    cuts = [at for at, pair in enumerate(pairwise(frames), 1) if min(pair) >= 0]
    if not cuts:
        return [Piece(0, max([0, *frames]) or size, [*token_ids])], size
    is_whole = frames[-2] < 0 <= frames[-1]
    pieces = [
        Piece(frames[start], frames[end - 1], [*token_ids[start:end]])
        for start, end in pairwise([0, *cuts, *[len(frames)] * is_whole])
    ]
    return pieces, size if is_whole else pieces[-1].end or size
