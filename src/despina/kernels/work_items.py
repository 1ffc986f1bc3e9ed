"""What the planners of attention and of recurrent layers share."""

import numpy as np

from despina.kernels.interface import Int32Array


def join_drafts(items: Int32Array, most: int) -> Int32Array:
    """Work items of one token become items of up to `most` tokens of the same slot.

    An item begins with its first row, its slot, its position and its number of tokens.
    """
    index = np.arange(len(items))
    is_first = np.diff(items[:, 1], prepend=-1) != 0
    firsts = np.flatnonzero((index - np.maximum.accumulate(index * is_first)) % most == 0)
    joined: Int32Array = items[firsts]
    joined[:, 3] = np.diff(firsts, append=len(items))
    return joined
