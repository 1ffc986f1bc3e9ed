"""SigLIP, which takes squares of one size, and what SmolVLM and Gemma 3 each put after it."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from despina.models.specs.vision import VisionSpec
from despina.models.vision.tower import Grid, Tower, TowerWeights, VitLayer


class _Layer(VitLayer):
    def __init__(self, spec: VisionSpec, load: TowerWeights, at: str) -> None:
        super().__init__(spec, load, f"{at}.layer_norm", f"{at}.self_attn.out_proj", f"{at}.mlp.fc")
        width = spec.hidden_size
        self._qkv = [load.linear(f"{at}.self_attn.{name}_proj", width, width) for name in "qkv"]

    def qkv(self, x: Tensor, turns: Tensor | None) -> Sequence[Tensor]:
        x = self._norm(x)
        return [project(x).view(len(x), self._heads, -1) for project in self._qkv]


class _Siglip(Tower):
    def __init__(self, spec: VisionSpec, load: TowerWeights, at: str) -> None:
        self.spec, width, size = spec, spec.hidden_size, spec.patch_size
        patch, position = (f"{at}.embeddings.{name}_embedding" for name in ("patch", "position"))
        self._patch = load.tensor(f"{patch}.weight", width, 3, size, size).flatten(1)
        self._patch_bias = load.tensor(f"{patch}.bias", width)
        self._positions = load.tensor(f"{position}.weight", (spec.image_size // size) ** 2, width)
        indices = range(spec.num_hidden_layers)
        self.layers = [_Layer(spec, load, f"{at}.encoder.layers.{index}") for index in indices]
        self._norm = load.layer_norm(f"{at}.post_layernorm", width)

    def embed(self, patches: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
        return F.linear(patches.flatten(1), self._patch, self._patch_bias) + self._positions, None


class SmolVlmTower(_Siglip):
    """A token is its patches side by side."""

    def __init__(self, spec: VisionSpec, load: TowerWeights, text_width: int) -> None:
        super().__init__(spec, load, "vision_model")
        module, width = "connector.modality_projection.proj", spec.merge_size**2 * spec.hidden_size
        self._out = load.linear(module, width, text_width, bias=False)

    def project(self, x: Tensor, grid: Grid, level: int) -> Tensor:
        return self._out(grid.merged(self._norm(x), self.spec.merge_size).flatten(1))


class Gemma3Tower(_Siglip):
    """A token is the mean of its patches."""

    def __init__(self, spec: VisionSpec, load: TowerWeights, text_width: int) -> None:
        is_nested = load.has("vision_tower.vision_model.post_layernorm.weight")  # As published.
        super().__init__(spec, load, "vision_tower" + ".vision_model" * is_nested)
        at, width = "multi_modal_projector", spec.hidden_size
        self._out_norm = load.rms_norm(f"{at}.mm_soft_emb_norm", width, offset=1.0)
        self._out = load.tensor(f"{at}.mm_input_projection_weight", width, text_width)

    def project(self, x: Tensor, grid: Grid, level: int) -> Tensor:
        return self._out_norm(grid.merged(self._norm(x), self.spec.merge_size).mean(1)) @ self._out
