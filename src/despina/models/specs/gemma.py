"""The blocks that only Gemma 4 has, as plain data."""

from dataclasses import dataclass, field
from typing import Literal

from despina.models.specs import BlockSpec, MlpSpec
from despina.models.specs.experts import ExpertsSpec


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMlpSpec(ExpertsSpec):
    """Two branches read the stream, each through its own norm. Their outputs are normed and added.

    `norm` is the experts' and `post_norm` is the sum's.
    """

    dense: MlpSpec
    experts_post_norm: str = field(compare=False)

    @property
    def num_parameters(self) -> int:
        return super().num_parameters + self.dense.num_parameters


@dataclass(frozen=True, kw_only=True)
class PerLayerInputSpec(BlockSpec):
    """A layer's own small embedding of each token, which the stream gates and then takes in."""

    layer: int = field(compare=False)
    width: int
    vocab_size: int
    activation: Literal["silu", "gelu_tanh"]

    @property
    def num_parameters(self) -> int:
        return self.num_active + self.vocab_size * self.width

    @property
    def num_active(self) -> int:
        return 3 * self.hidden_size * self.width
