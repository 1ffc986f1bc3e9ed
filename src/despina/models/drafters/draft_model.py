"""A smaller language model with the same tokenizer, as a drafter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from despina.kernels.interface import Batch
from despina.models.decoder import LayerCache
from despina.models.drafters.base import Drafter
from despina.models.native import NativeDecoder
from despina.models.weights.loader import Loader


class DraftModel(Drafter):
    lookahead = 0

    def __init__(self, load: Loader, vocab_size: int) -> None:
        shared = None
        if load.spec.vocab_size != vocab_size:  # Models of one family pad theirs differently.
            shared = torch.arange(min(load.spec.vocab_size, vocab_size), device=load.backend.device)
        super().__init__(NativeDecoder(load), shared, vocab_size, load.max_num_tokens)

    def catch_up(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> None:
        self.decoder.forward([self._reading(batches[0]), *batches[1:]], caches)

    def draft(
        self, sources: Tensor, batches: Sequence[Batch], caches: Sequence[LayerCache]
    ) -> Tensor:
        hidden = self.decoder.forward([self._reading(batches[0]), *batches[1:]], caches)
        return self._for_target(self.decoder.logits(hidden, self._every_row[: len(sources)]))
