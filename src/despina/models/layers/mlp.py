"""The dense feed-forward."""

import torch

from despina.kernels.interface import GEGLU, SWIGLU, Norm, Residual
from despina.models.layers.block import FeedForward
from despina.models.sharding import split_width
from despina.models.specs import MlpSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader

ACTIVATIONS = {"silu": SWIGLU, "gelu_tanh": GEGLU}


class Mlp(FeedForward):
    def __init__(self, spec: MlpSpec, load: Loader, next_norm: Norm) -> None:
        at, hidden = spec.module, Axis.whole(spec.hidden_size)
        inner = Axis(spec.width, split_width(spec.width, load.group.rank, load.group.size))
        gate_up = Linear(
            {f"{at}.gate_proj": inner, f"{at}.up_proj": inner},
            hidden,
            spec.bias,
            lambda gate, up: torch.stack([gate, up], dim=1).flatten(0, 1),
        )
        down = Linear({f"{at}.down_proj": hidden}, inner, spec.bias, row_parallel=True)
        super().__init__(spec, load, next_norm, gate_up=gate_up, down=down)
        self._activation = ACTIVATIONS[spec.activation]

    def forward(self, stream: Residual) -> Residual:
        inner = self.ops.glu(stream, self.projections["gate_up"], self._activation)
        return self.project_add(inner, self.projections["down"], stream)
