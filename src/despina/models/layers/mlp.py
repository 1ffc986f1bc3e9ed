"""The dense feed-forward."""

from torch import Tensor

from despina.kernels.interface import GEGLU, RELU2, SWIGLU, Norm, Residual
from despina.models.group import Group
from despina.models.layers.block import FeedForward
from despina.models.sharding import split_width
from despina.models.specs import MlpSpec
from despina.models.weights.linear import Axis, Linear, interleaved
from despina.models.weights.loader import Loader

ACTIVATIONS = {"silu": SWIGLU, "gelu_tanh": GEGLU, "relu2": RELU2}


class Mlp(FeedForward):
    def __init__(self, spec: MlpSpec, load: Loader, next_norm: Norm) -> None:
        super().__init__(spec, load, next_norm, **mlp_linears(spec, load.group))
        self._activation = ACTIVATIONS[spec.activation]

    def forward(self, stream: Residual) -> Residual:
        inner = self.ops.glu(stream, self.projections["gate_up"], self._activation)
        return self.project_add(inner, self.projections["down"], stream)


def mlp_linears(spec: MlpSpec, group: Group, *, row_parallel: bool = True) -> dict[str, Linear]:
    at, hidden = spec.module, Axis.whole(spec.hidden_size)
    inner = Axis(spec.width, split_width(spec.width, group.rank, group.size))
    names, down = ["gate_proj"] * spec.gated + ["up_proj"], "down_proj"
    gate_up = Linear({f"{at}.{x}": inner for x in names}, hidden, spec.bias, interleaved)
    if spec.stored_fused:

        def fuse(rows: Tensor) -> Tensor:
            return interleaved(*(x[inner.ours.start : inner.ours.stop] for x in rows.chunk(2)))

        parts, down = {f"{at}.input_linear": Axis.whole(2 * spec.width)}, "output_linear"
        gate_up = Linear(parts, hidden, spec.bias, fuse)
    return {
        "gate_up": gate_up,
        "down": Linear({f"{at}.{down}": hidden}, inner, spec.bias, row_parallel=row_parallel),
    }
