"""Gemma 4's tower, whose layers are like its decoder's. It keeps an image's proportions."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from despina.models.specs.vision import Gemma4Vision
from despina.models.vision.tower import Function, Grid, Tower, TowerWeights, gelu_tanh, rotated


class _Layer:
    def __init__(self, spec: Gemma4Vision, load: TowerWeights, at: str) -> None:
        self._spec = spec
        width = spec.hidden_size
        inner = spec.intermediate_size
        dim = spec.head_dim
        heads, kv_heads = spec.num_attention_heads, spec.num_key_value_heads
        linear = partial(_clipped_linear, load, spec.use_clipped_linears)
        self._input_norm, self._out_norm, self._mlp_norm, self._down_norm = (
            load.rms_norm(f"{at}.{name}_layernorm", width)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._qkv = [
            (
                linear(f"{at}.self_attn.{name}_proj", width, count * dim),
                load.rms_norm(None if name == "v" else f"{at}.self_attn.{name}_norm", dim),
            )
            for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        ]
        self._out = linear(f"{at}.self_attn.o_proj", heads * dim, width)
        self._gate, self._up = (linear(f"{at}.mlp.{x}_proj", width, inner) for x in ("gate", "up"))
        self._down = linear(f"{at}.mlp.down_proj", inner, width)

    def qkv(self, x: Tensor, turns: Tensor | None) -> Sequence[Tensor]:
        assert turns is not None
        x, spec = self._input_norm(x), self._spec
        q, k, v = (norm(project(x).view(len(x), -1, spec.head_dim)) for project, norm in self._qkv)
        q, k = (rotated(each.unflatten(2, (2, -1)), turns).flatten(2) for each in (q, k))
        group = spec.num_attention_heads // spec.num_key_value_heads
        return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._out_norm(self._out(attended))
        normed = self._mlp_norm(x)
        return x + self._down_norm(self._down(gelu_tanh(self._gate(normed)) * self._up(normed)))


def _clipped_linear(
    load: TowerWeights, clips: bool, module: str, inputs: int, outputs: int
) -> Function:
    linear = load.linear(f"{module}.linear", inputs, outputs, bias=False)
    if not clips:
        return linear
    before, after = (
        [float(load.tensor(f"{module}.{side}_{bound}")) for bound in ("min", "max")]
        for side in ("input", "output")
    )
    return lambda x: linear(x.clamp(*before)).clamp(*after)


class Gemma4Tower(Tower):
    spec: Gemma4Vision
    attention_scale = 1.0

    def __init__(self, spec: Gemma4Vision, load: TowerWeights, text_width: int) -> None:
        self.spec, width, at = spec, spec.hidden_size, "vision_tower"
        inputs, places = 3 * spec.patch_size**2, spec.position_embedding_size
        self._patch = load.linear(f"{at}.patch_embedder.input_proj", inputs, width, bias=False)
        table = load.tensor(f"{at}.patch_embedder.position_embedding_table", 2, places, width)
        self._columns, self._rows = table
        indices = range(spec.num_hidden_layers)
        self.layers = [_Layer(spec, load, f"{at}.encoder.layers.{index}") for index in indices]
        self._bias, self._scale = (
            load.tensor(f"{at}.std_{name}", width).float() if spec.standardize else neutral
            for name, neutral in (("bias", 0.0), ("scale", 1.0))
        )
        self._norm = load.rms_norm(None, width)
        self._out = load.linear("embed_vision.embedding_projection", width, text_width, bias=False)

    def embed(self, patches: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
        x = self._patch(2 * patches.movedim(1, 3).flatten(1) - 1)
        positions = self._rows[: grid.height, None] + self._columns[: grid.width]
        turns = grid.turns(self.spec.head_dim, self.spec.rope_theta, x.device)
        return x + positions.flatten(0, 1), turns.flip(2)[:, :, None]  # Columns come first.

    def project(self, x: Tensor, grid: Grid, level: int) -> Tensor:
        pooled = grid.merged(x, self.spec.merge_size).float().mean(1) * x.shape[1] ** 0.5
        return self._out(self._norm((pooled - self._bias) * self._scale).to(x.dtype))
