"""A mixture of experts, as plain data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from despina.models.specs import BlockSpec, MlpSpec, ModelSpec


class ExpertNames(NamedTuple):
    """Where a checkpoint keeps a mixture's tensors, relative to its module."""

    router: str = "gate"
    # A module for each expert. "{}" stands for its number.
    gate: str = "experts.{}.gate_proj"
    up: str = "experts.{}.up_proj"
    down: str = "experts.{}.down_proj"
    # Or else tensors of [expert, out, in] or [expert, in, out]. A bias's name ends in "_bias".
    all_gate_up: str = "experts.gate_up_proj"
    all_down: str = "experts.down_proj"
    interleaved: bool = False  # Whether gate and up alternate there. If not, all gates come first.


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(BlockSpec):
    """Each token goes to the `top_k` experts with the best scores, and gets their weighted sum."""

    num_experts: int
    top_k: int
    width: int  # Of one expert.
    names: ExpertNames = ExpertNames()  # noqa: RUF009  It is immutable.
    activation: Literal["silu", "gelu_tanh", "relu2"] = "silu"
    clamped: tuple[float, float] | None = None  # Instead, gpt-oss's SwiGLU: its alpha and limit.
    bias: bool = False

    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True  # The chosen experts' scores are divided by their sum,
    scale: float = 1.0  # and then multiplied by this.
    router_bias: bool = False
    correction_bias: bool = False  # The router's `e_score_correction_bias` sways only the choice.
    num_groups: int = 1  # Experts are chosen only within the `top_groups` groups
    top_groups: int = 1  # whose best two scores have the largest sums.
    # Gemma 4's tensors, relative to the module: a factor for each expert, and the weight of the
    # router's own norm of the stream, which is also divided by the root of `hidden_size`.
    expert_scales: str | None = None
    router_norm: str | None = None

    shared: MlpSpec | None = None  # An expert that every token takes. Its `norm` is not read.
    shared_gate: str | None = None  # A module whose one output, through a sigmoid, weights that.

    def __post_init__(self) -> None:
        per_group, rest = divmod(self.num_experts, self.num_groups)
        if rest or self.top_groups > self.num_groups or (self.num_groups > 1 and per_group < 2):
            raise ValueError("n_group must divide the experts by twos or more, and hold topk_group")
        if self.top_k > per_group * self.top_groups:
            raise ValueError(f"a token cannot go to {self.top_k} experts, since there are fewer")

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def expert_parameters(self) -> int:
        """Those of one routed expert."""
        return (2 + self.gated) * self.width * self.hidden_size

    @property
    def num_parameters(self) -> int:
        shared = self.shared.num_parameters if self.shared else 0
        return self.num_experts * (self.expert_parameters + self.hidden_size) + shared

    @property
    def num_active(self) -> int:
        return self.num_parameters - (self.num_experts - self.top_k) * self.expert_parameters


def mixtures_of(spec: ModelSpec) -> Iterator[ExpertsSpec]:
    return (each for each in spec.blocks if isinstance(each, ExpertsSpec))
