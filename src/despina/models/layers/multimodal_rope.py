"""Multimodal RoPE, in which each pair of a head turns with an image's time, row or column."""

import torch
from torch import Tensor


class MultimodalRope:
    """The RoPE table ends in a spare entry for each row of a step.

    An image's row gets its angles written there, so the kernels need only the entry's index.
    """

    def __init__(self, table: Tensor, section: tuple[int, int, int], first_spare: int) -> None:
        self._table, self.first_spare = table, first_spare
        pairs = self._pairs = torch.arange(table.shape[1], device=table.device)
        counts = torch.tensor(section, device=table.device)[pairs % 3]
        self._axes = torch.where(pairs // 3 < counts, pairs % 3, 0)  # They take turns.

    def write(self, first_row: int, positions: Tensor) -> None:
        """positions: [row, (time, image's row, image's column)]"""
        entries = self._table[self.first_spare + first_row :][: len(positions)]
        entries.copy_(self._table[positions[:, self._axes], self._pairs])
