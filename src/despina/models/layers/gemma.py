"""The blocks that only Gemma 4 has."""

from torch import Tensor

from despina.kernels.interface import Batch, Norm, PerLayerTable, Projection, Residual
from despina.models.layers.block import Block
from despina.models.layers.experts import Experts
from despina.models.layers.mlp import ACTIVATIONS, mlp_linears
from despina.models.specs.gemma import ExpertsBesideMlpSpec, PerLayerInputSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class ExpertsBesideMlp(Experts):
    def __init__(self, spec: ExpertsBesideMlpSpec, load: Loader, next_norm: Norm) -> None:
        super().__init__(spec, load, next_norm)
        self.linears = mlp_linears(spec.dense, load.group)
        self.projections = {name: load.projection(each) for name, each in self.linears.items()}
        assert spec.dense.norm and spec.dense.post_norm
        self._dense_norm, self._dense_post_norm, self._experts_post_norm = (
            load.norm(module, spec.hidden_size)
            for module in (spec.dense.norm, spec.dense.post_norm, spec.experts_post_norm)
        )
        self._dense_activation = ACTIVATIONS[spec.dense.activation]

    def forward(self, stream: Residual) -> Residual:
        ops, (gate_up, down) = self.ops, self.projections.values()
        inner = ops.glu(ops.renormed(stream, self._dense_norm), gate_up, self._dense_activation)
        dense = ops.project(inner, down), self._dense_post_norm
        branches = dense, (self.output(stream), self._experts_post_norm)
        return ops.add(branches, stream, self.next_norm, self.post_norm, self.stream_scale)


class PerLayerInput(Block):
    """Every rank has all of it.

    The input is (norm(projection / sqrt(hidden)) + sqrt(width) * table) / sqrt(2). A norm follows
    each of these factors, so they are left out, and change only its weight or its epsilon.
    """

    def __init__(self, spec: PerLayerInputSpec, load: Loader, next_norm: Norm) -> None:
        at, width, eps = spec.module, spec.width, load.spec.norm_eps
        hidden, own = Axis.whole(spec.hidden_size), Axis.whole(width)
        gate = Linear({f"{at}.per_layer_input_gate": own}, hidden)
        out = Linear({f"{at}.per_layer_projection": hidden}, own)
        super().__init__(spec, load, next_norm, gate=gate, out=out)
        assert spec.post_norm
        self.post_norm = load.norm(spec.post_norm, hidden.size, eps=eps * 2 / width)
        columns = range(spec.layer * width, (spec.layer + 1) * width)
        shape = spec.vocab_size, len(load.spec.layers) * width
        table = load.weights.get("embed_tokens_per_layer.weight", shape, (range(shape[0]), columns))
        norm = load.norm(
            "per_layer_projection_norm", width, lambda x: x * width**-0.5, eps * hidden.size
        )
        self._table = PerLayerTable(table, norm, ACTIVATIONS[spec.activation])
        self._columns = slice(columns.start, columns.stop)

    def forward(self, stream: Residual, projected: Tensor, batch: Batch) -> Residual:
        """`projected` is the step's embeddings, through `input_projection`."""
        gates = self.ops.project(stream.values, self.projections["gate"])
        gated = self.ops.per_layer_input(gates, projected[:, self._columns], self._table, batch)
        return self.project_add(gated, self.projections["out"], stream)


def input_projection(load: Loader) -> Projection | None:
    """From a token's embedding to all layers' inputs, if the model has such."""
    spec = load.spec
    if not (width := sum(x.width for x in spec.blocks if isinstance(x, PerLayerInputSpec))):
        return None
    parts = {"per_layer_model_projection": Axis.whole(width)}
    return load.projection(Linear(parts, Axis.whole(spec.hidden_size)))
