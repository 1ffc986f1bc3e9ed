"""A mixture's launches, in order."""

from torch import Tensor

from despina.kernels.cuda import epilogues
from despina.kernels.cuda.epilogues import Epilogue
from despina.kernels.cuda.experts import tiles
from despina.kernels.cuda.experts.combine import Terms, combine, terms_of
from despina.kernels.cuda.experts.grouped_gemm import grouped_matmul
from despina.kernels.cuda.experts.routing import ListedRoutes
from despina.kernels.cuda.launch import Launcher
from despina.kernels.cuda.linear import fp8
from despina.kernels.cuda.residual import FusedResidual, RowScale
from despina.kernels.interface import ExpertWeights, Projection, Residual, Routes


def apply_experts(
    launch: Launcher,
    stream: Residual,
    routes: Routes,
    experts: ExpertWeights,
    shared: Tensor | None,
    epilogue: Epilogue,
) -> None:
    """The epilogue gets the weighted sum."""
    assert isinstance(stream, FusedResidual) and isinstance(routes, ListedRoutes)

    def matmul(
        x: Tensor,
        scale: RowScale | None,
        stack: Projection,
        ending: Epilogue,
        finish: tuple[Terms, Epilogue] | None = None,
    ) -> None:
        is_first, per_expert = stack is experts.gate_up, routes.per_expert
        is_fp8 = not launch.policy.deterministic and tiles.quantises_activations(
            launch.card, stack, per_expert or 0
        )
        if is_fp8:
            x, scale = fp8.quantise_rows(launch, x, scale, stack.weight.shape[1])
        tile = tiles.choose_tile(launch.card, stack, per_expert, is_first, is_fp8)
        tile = tile.deterministic() if launch.policy.deterministic else tile
        grouped_matmul(
            launch, x, scale, stack, experts.count, routes, ending, tile, is_first, finish
        )

    pairs, x = routes.experts.numel(), stream.normed
    inner, results = x.new_empty(pairs, experts.down.in_features), x.new_empty(pairs, x.shape[1])
    terms = terms_of(results, routes, shared)
    matmul(x, stream.scale, experts.gate_up, epilogues.glu(inner, experts.activation))
    if routes.lists:
        matmul(inner, None, experts.down, epilogues.store(results))
        combine(launch, terms, routes.lists, epilogue)
    else:
        matmul(inner, None, experts.down, epilogues.store(results), (terms, epilogue))
