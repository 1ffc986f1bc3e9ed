"""What the engine asks of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from despina.kernels.interface import Batch
from despina.models.decoder import Keeps, LayerCache, SharedCache
from despina.models.native import NativeDecoder


class Drafter(ABC):
    """Its layers keep their KV in the target's blocks, so it shares every prefix hit and hand-off.

    Whatever it computes, the answers stay the same. Only the number of steps depends on it.
    """

    # 1 if the row at a position reads the token after it, and so drafts the one after that.
    lookahead: int

    def __init__(
        self, decoder: NativeDecoder, target_ids: Tensor | None, vocab_size: int, max_rows: int
    ) -> None:
        """`target_ids` has the target's id for each of its own, unless the vocabularies are one."""
        backend = decoder.backend
        self.decoder, self._ops = decoder, backend
        self._target_ids, self._vocab_size = target_ids, vocab_size
        self._every_row = torch.arange(max_rows, dtype=torch.int32, device=backend.device)
        self._blank = torch.zeros(
            max_rows, decoder.embedding_size, dtype=backend.dtype, device=backend.device
        )

    def keeps(self, first_layer: int) -> list[Keeps]:
        """For a layout in which its layers are counted from there."""
        return [
            SharedCache(first_layer + each.layer) if isinstance(each, SharedCache) else each
            for each in self.decoder.keeps
        ]

    @abstractmethod
    def catch_up(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> None:
        """Store its KV for the rows that the target has just computed and sampled after."""

    @abstractmethod
    def draft(
        self, sources: Tensor, batches: Sequence[Batch], caches: Sequence[LayerCache]
    ) -> Tensor:
        """Logits over the target's vocabulary, for a batch with one row of each sequence.

        `sources` are the rows of the last call, to either method, from which these go on.
        """

    def _reading(self, batch: Batch) -> Batch:
        """To embed its tokens. Ids that it has no embedding for, such as an image's, are zeros."""
        positions = batch.positions + self.lookahead if self.lookahead else batch.positions
        return replace(batch, positions=positions, prompt_embeddings=self._blank)

    def _for_target(self, logits: Tensor) -> Tensor:
        """The sampler's noise goes by the target's ids."""
        if (ids := self._target_ids) is None:
            return logits
        spread = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return spread.index_copy_(1, ids, logits[:, : len(ids)])
