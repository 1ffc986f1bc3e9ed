"""The pooling head: from an input's rows to its one vector, in fp32."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.models.specs.pooling import DenseSpec, PoolingSpec
from despina.models.weights.sources import Weights


class Pooler:
    def __init__(self, spec: PoolingSpec, weights_in: Callable[[str], Weights]) -> None:
        self._mode = spec.mode
        self._dense = [(*_load(each, weights_in(each.folder)), each.tanh) for each in spec.dense]

    def reduce(self, rows: Tensor, lengths: Tensor, num_rows: int) -> Tensor:
        """The inputs' rows follow one another."""
        ends = lengths.cumsum(0)
        if self._mode in ("cls", "lasttoken"):
            return rows[ends - lengths if self._mode == "cls" else ends - 1]
        every = torch.arange(num_rows, device=rows.device)
        return F.embedding_bag(every, rows.float(), ends - lengths, mode=self._mode)

    def project(self, pooled: Tensor) -> Tensor:
        x = pooled.float()
        for weight, bias, tanh in self._dense:
            x = F.linear(x, weight, bias).tanh() if tanh else F.linear(x, weight, bias)
        return x


def _load(spec: DenseSpec, weights: Weights) -> tuple[Tensor, Tensor | None]:
    weight = weights.floats(f"{spec.module}.weight", (spec.outputs, spec.inputs))
    return weight, weights.floats(f"{spec.module}.bias", (spec.outputs,)) if spec.bias else None
