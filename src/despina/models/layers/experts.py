"""The mixture-of-experts feed-forward."""

import torch
from torch import Tensor

from despina.kernels.interface import Activation, Norm, Residual, Router
from despina.models.layers.block import FeedForward
from despina.models.layers.mlp import ACTIVATIONS, mlp_linears
from despina.models.sharding import split_experts
from despina.models.specs.experts import ExpertsSpec
from despina.models.weights.experts import load_experts
from despina.models.weights.linear import Axis
from despina.models.weights.loader import Loader


class Experts(FeedForward):
    """A shared expert is a dense MLP, which LoRA can adapt. One all-reduce serves both kinds."""

    def __init__(self, spec: ExpertsSpec, load: Loader, next_norm: Norm) -> None:
        linears = mlp_linears(spec.shared, load.group, row_parallel=False) if spec.shared else {}
        super().__init__(spec, load, next_norm, **linears)
        ours, columns = split_experts(spec, load.group.rank, load.group.size, load.expert_groups)
        activation = ACTIVATIONS[spec.activation]
        if spec.clamped:
            activation = Activation(slope=spec.clamped[0], shift=1.0, limit=spec.clamped[1])
        self._router = _load_router(spec, load, ours)
        self._experts = load_experts(spec, load, ours, columns, activation)
        self._shared_activation = ACTIVATIONS[spec.shared.activation] if spec.shared else None

    def forward(self, stream: Residual) -> Residual:
        if self.post_norm:
            return self.ops.add(self.output(stream), stream, self.next_norm, self.post_norm)
        shared, routes = self._shared(stream), self.ops.route(stream, self._router)
        return self.ops.experts_add(stream, routes, self._experts, shared, self.next_norm)

    def output(self, stream: Residual) -> Tensor:
        """What `forward` would add to the stream, before any `post_norm`."""
        shared, routes = self._shared(stream), self.ops.route(stream, self._router)
        return self.ops.experts(stream, routes, self._experts, shared)

    def _shared(self, stream: Residual) -> Tensor | None:
        if not self._shared_activation:
            return None
        inner = self.ops.glu(stream, self.projections["gate_up"], self._shared_activation)
        return self.ops.project(inner, self.projections["down"])


def _load_router(spec: ExpertsSpec, load: Loader, ours: range) -> Router:
    """It is never quantised."""
    at, count, size = f"{spec.module}.{spec.names.router}", spec.num_experts, spec.hidden_size
    backend, floats, hidden = load.backend, load.weights.floats, Axis.whole(size)
    weight, plain_norm = load.plain(load.matrix(at, Axis.whole(count), hidden)), None
    if spec.router_norm:
        weight = weight * floats(f"{spec.module}.{spec.router_norm}", (size,)) * size**-0.5
        weight = weight.to(backend.dtype)
        plain_norm = backend.norm(weight.new_ones(size), load.spec.norm_eps)
    if spec.shared_gate:
        gate = load.matrix(f"{spec.module}.{spec.shared_gate}", Axis.whole(1), hidden)
        # cuBLAS is ten times as slow if the number of outputs is odd.
        weight = torch.cat([weight, load.plain(gate), weight.new_zeros(7, size)])
    scales = torch.full((count,), spec.scale, dtype=torch.float32, device=backend.device)
    if spec.expert_scales:
        scales *= floats(f"{spec.module}.{spec.expert_scales}", (count,))
    correction = f"{at}.e_score_correction_bias"
    return Router(
        projection=backend.projection(weight, None),
        plain_norm=plain_norm,
        bias=floats(f"{at}.bias", (count,)) if spec.router_bias else None,
        correction=floats(correction, (count,)) if spec.correction_bias else None,
        scales=scales,
        top_k=spec.top_k,
        sigmoid=spec.scoring == "sigmoid",
        renormalise=spec.renormalise,
        num_groups=spec.num_groups,
        top_groups=spec.top_groups,
        ours=ours,
    )
