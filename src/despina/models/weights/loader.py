"""From a checkpoint's tensors to one rank's weights, in the layouts of the kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from despina.kernels.interface import Backend, LayerNorm, Norm, Projection
from despina.kernels.quantised import Matrix, fused, quantise
from despina.models.group import Group
from despina.models.sharding import split_layers, split_vocabulary
from despina.models.specs import ModelSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.quantization_config import QuantizationConfig
from despina.models.weights.rope import rope_table
from despina.models.weights.sources import Weights

Part = TypeVar("Part")


class Loader:
    """`rounding` is for the weights that are not stored quantised."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        backend: Backend,
        group: Group,
        rounding: QuantizationConfig | None,
        max_seq_len: int,
        expert_groups: int,
        stages: Group,
        max_num_tokens: int = 0,
    ) -> None:
        self.spec, self.backend, self.group, self.stages = spec, backend, group, stages
        self.layers = split_layers(spec, stages.rank, stages.size)
        self.weights, self._rounding = weights, rounding
        self.max_seq_len, self.max_num_tokens = max_seq_len, max_num_tokens
        self.expert_groups = expert_groups  # The experts are divided among so many sets of ranks.
        self.dequantised: list[str] = []  # Quantised modules that had to be kept in 16 bits.
        self.kept: list[object] = []
        self._table, self._head = weights.tables(spec.embedding, tied=spec.tie_word_embeddings)
        # Layers with the same RoPE share its table.
        entries = max_seq_len + (max_num_tokens if spec.vision and spec.vision.mrope_section else 0)
        self.rope_table = cache(partial(rope_table, positions=entries, device=backend.device))

    def keep(self, name: str, part: Part) -> Part:
        """Each part of a model that holds weights passes through here, so that it can be updated.

        The model must use what is returned.
        """
        self.kept.append(part)
        return part

    def unused(self) -> list[str]:
        """The layers' tensors that neither this stage nor another reads."""
        others = (x for index, x in enumerate(self.spec.layers) if index not in self.layers)
        modules = (block.module.split(".") for layer in others for block in layer if block)
        skipped = *self.spec.skipped, *(f"{layers}.{index}." for layers, index, *_ in modules)
        return [name for name in self.weights.unused() if not name.startswith(skipped)]

    def embedding(self) -> Projection | None:
        """All of it, which saves the ranks an exchange in every step."""
        shape = self.spec.vocab_size, self.spec.hidden_size
        return self.backend.projection(self.weights.get(f"{self._table}.weight", shape), None)

    def head(self, embedding: Projection | None) -> Projection:
        """It is the most sensitive weight, so only the CPU's is rounded, and only to 8 bits."""
        spec, group = self.spec, self.group
        rounds_dense = self._rounding and not self._rounding.experts_only
        is_rounded = self.backend.name == "cpu" and rounds_dense
        if embedding and self._head == self._table and group.alone and not is_rounded:
            return embedding
        words = Axis(spec.vocab_size, split_vocabulary(spec.vocab_size, group.rank, group.size))
        weight = self.plain(self.matrix(self._head, words, Axis.whole(spec.hidden_size)))
        if padding := -(-words.size // group.size) - len(weight):  # To the others' width.
            weight = F.pad(weight, (0, 0, 0, padding))
        return self.backend.projection(quantise(weight, "int8") if is_rounded else weight, None)

    def norm(
        self,
        module: str,
        size: int,
        change: Callable[[Tensor], Tensor] = lambda same: same,
        eps: float | None = None,
    ) -> Norm:
        weight = self.weights.get(f"{module}.weight", (size,)).float() + self.spec.norm_offset
        return self.backend.norm(change(weight), self.spec.norm_eps if eps is None else eps)

    def layer_norm(self, module: str) -> LayerNorm:
        shape, floats = (self.spec.hidden_size,), self.weights.floats
        weight, bias = (floats(f"{module}.{name}", shape) for name in ("weight", "bias"))
        return LayerNorm(weight, bias, self.spec.norm_eps)

    def projection(self, linear: Linear) -> Projection:
        parts, fuse = linear.parts, linear.fuse
        matrices = {name: self.matrix(name, x, linear.inputs) for name, x in parts.items()}
        weight = self.rounded(self.joined(fuse, matrices))
        is_reduced = linear.row_parallel and not self.group.alone
        get = self.weights.get
        bias = None
        if linear.bias and not (is_reduced and self.group.rank):  # A sum takes it only once.
            bias = fuse(*(get(f"{name}.bias", (x.size,), (x.ours,)) for name, x in parts.items()))
        projection = self.backend.projection(weight, bias)
        return replace(projection, reduce=self.group.all_reduce) if is_reduced else projection

    def matrix(self, name: str, outputs: Axis, inputs: Axis) -> Matrix:
        shape, rows, columns = (outputs.size, inputs.size), outputs.ours, inputs.ours
        if (whole := self.weights.quantised(name, shape)) is None:
            return self.weights.get(f"{name}.weight", shape, (rows, columns))
        return self.part(name, whole, rows, columns)

    def part(self, name: str, whole: Matrix, rows: range, columns: range) -> Matrix:
        if not isinstance(whole, Tensor):
            if part := whole.part(rows, columns):
                return part
            self.dequantised.append(name)
        return self.plain(whole)[rows.start : rows.stop, columns.start : columns.stop]

    def joined(self, fuse: Callable[..., Tensor], parts: dict[str, Matrix]) -> Matrix:
        if (weight := fused(fuse, [*parts.values()])) is not None:
            return weight
        self.dequantised += parts
        return fuse(*map(self.plain, parts.values()))

    def rounded(self, weight: Matrix, *, is_expert: bool = False) -> Matrix:
        form = self._rounding
        if form and isinstance(weight, Tensor) and (is_expert or not form.experts_only):
            return quantise(weight, form.kind, form.group)
        return weight

    def plain(self, weight: Matrix) -> Tensor:
        return weight if isinstance(weight, Tensor) else weight.dequantised().to(self.backend.dtype)
