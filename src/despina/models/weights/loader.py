"""From a checkpoint's tensors to one rank's layers, in the fused layouts of the kernels."""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from despina.kernels.interface import Backend, Norm, Projection
from despina.kernels.quantised import Matrix, fused, quantise
from despina.models.config import ModelConfig
from despina.models.group import Group
from despina.models.layout import Axis, Fusion, Layout
from despina.models.weights.sources import Weights
from despina.protocol.settings import Quantization


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Projection
    qk_norms: tuple[Norm, Norm] | None
    window: int | None
    out: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection
    next_norm: Norm  # Of the next layer's input, or of the last layer's output.


class Loader:
    """`rounding` is for the weights that are not stored quantised."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        backend: Backend,
        group: Group,
        rounding: Quantization | None,
    ) -> None:
        self.backend, self.group, self._rounding = backend, group, rounding
        self.widened: list[str] = []  # Quantised modules that had to be kept in 16 bits.
        self.config, self._weights = config, weights
        self.layout = Layout(config, group)
        self._hidden, self._words = self.layout.hidden, self.layout.words

    def embedding(self) -> Projection:
        """All of it, which saves the ranks an exchange in every step."""
        shape = self._words.size, self._hidden.size
        return self.backend.projection(self._weights.get("model.embed_tokens.weight", shape), None)

    def head(self, embedding: Projection) -> Projection:
        """It is the most sensitive weight, so only the CPU's is rounded, and only to 8 bits."""
        tied, words = self.config.tie_word_embeddings, self._words
        is_rounded = self.backend.name == "cpu" and self._rounding
        if tied and self.group.alone and not is_rounded:
            return embedding
        weight = self._matrix("model.embed_tokens" if tied else "lm_head", words, self._hidden)
        weight = self._plain(weight)
        if padding := -(-words.size // self.group.size) - len(weight):  # To the others' width.
            weight = F.pad(weight, (0, 0, 0, padding))
        return self.backend.projection(quantise(weight, "int8") if is_rounded else weight, None)

    def norm(self, name: str) -> Norm:
        weight = self._weights.get(f"{name}.weight", (self._hidden.size,))
        return self.backend.norm(weight, self.config.rms_norm_eps)

    def layer(self, index: int) -> Layer:
        config, at = self.config, f"model.layers.{index}"
        last, fusions = index + 1 == config.num_hidden_layers, self.layout.fusions
        return Layer(
            qkv=self._projection(at, fusions["qkv"], config.qkv_bias),
            qk_norms=(self._head_norm(at, "q"), self._head_norm(at, "k"))
            if config.qk_norm
            else None,
            window=config.window(index),
            out=self._summed(at, fusions["out"], config.attention_bias),
            mlp_norm=self.norm(f"{at}.post_attention_layernorm"),
            gate_up=self._projection(at, fusions["gate_up"], config.mlp_bias),
            down=self._summed(at, fusions["down"], config.mlp_bias),
            next_norm=self.norm(
                "model.norm" if last else f"model.layers.{index + 1}.input_layernorm"
            ),
        )

    def _summed(self, layer: str, fusion: Fusion, biased: bool) -> Projection:
        """Each rank has some of the inputs, and only the first has the bias."""
        part = self._projection(layer, fusion, biased and not self.group.rank)
        return part if self.group.alone else replace(part, reduce=self.group.sum)

    def _projection(self, layer: str, fusion: Fusion, biased: bool) -> Projection:
        parts = {f"{layer}.{fusion.block}.{name}": axis for name, axis in fusion.parts.items()}
        inputs, fuse = fusion.inputs, fusion.fuse
        matrices = [self._matrix(name, outputs, inputs) for name, outputs in parts.items()]
        if (weight := fused(fuse, matrices)) is None:
            weight = fuse(*map(self._plain, matrices))
            self.widened += parts
        elif self._rounding and isinstance(weight, Tensor):
            weight = quantise(weight, self._rounding)
        get, bias = self._weights.get, None
        if biased:
            bias = fuse(*(get(f"{name}.bias", (x.size,), (x.ours,)) for name, x in parts.items()))
        return self.backend.projection(weight, bias)

    def _matrix(self, name: str, outputs: Axis, inputs: Axis) -> Matrix:
        shape, rows, columns = (outputs.size, inputs.size), outputs.ours, inputs.ours
        if (whole := self._weights.quantised(name, shape)) is None:
            return self._weights.get(f"{name}.weight", shape, (rows, columns))
        if part := whole.part(rows, columns):
            return part
        self.widened.append(name)
        return self._plain(whole)[rows.start : rows.stop, columns.start : columns.stop]

    def _plain(self, weight: Matrix) -> Tensor:
        return weight if isinstance(weight, Tensor) else weight.dequantised().to(self.backend.dtype)

    def _head_norm(self, layer: str, kind: str) -> Norm:
        name = f"{layer}.self_attn.{kind}_norm.weight"
        weight = self._weights.get(name, (self.config.head_dim,))
        return self.backend.norm(self.layout.paired(weight), self.config.rms_norm_eps)
