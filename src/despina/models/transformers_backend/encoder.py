"""Any other model for embeddings or scores, as `transformers` defines it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from despina.kernels.interface import Backend, Batch, Int32Array, Residual, Spans
from despina.models.decoder import LayerCache, StateCache
from despina.models.encoder import Encoder
from despina.models.group import Group
from despina.models.specs import ModelSpec


class TransformersEncoder(Encoder):
    """It runs one input at a time, so none is padded. A classifier's score fills all its rows."""

    replayable = False

    def __init__(self, model: Any, backend: Backend, spec: ModelSpec) -> None:
        assert spec.encoder
        self.backend, self.group, self._model = backend, Group(), model
        self._vocab_size, self._has_segments = spec.vocab_size, spec.encoder.num_segments > 1
        self.keeps, self.planners = [StateCache(())], [(_lengths, None)]
        self.embedding_size = spec.hidden_size
        self._rows(torch.zeros(2, dtype=torch.int64, device=backend.device))  # As a trial.

    def forward(self, batches: Sequence[Batch], caches: Sequence[LayerCache]) -> Residual:
        (batch,) = batches
        lengths = batch.work[1 : 1 + int(batch.work[0])].tolist() or [1]
        ids = batch.tokens[batch.slots, batch.positions][: sum(lengths)].long()
        rows = torch.cat([*map(self._rows, ids.split(lengths))])
        return Residual(rows, rows)

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        segments = {"token_type_ids": ids[None] // self._vocab_size} if self._has_segments else {}
        output = self._model(input_ids=ids[None] % self._vocab_size, **segments)
        rows = output.logits.expand(len(ids), -1) if "logits" in output else output[0][0]
        return rows  # type: ignore[no-any-return]


def _lengths(spans: Spans, _: None) -> Int32Array:
    return np.append(len(spans.counts), spans.counts).astype(np.int32)
