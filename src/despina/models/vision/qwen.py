"""The tower of Qwen3-VL and Qwen3.5, which takes an image at its own size."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from despina.models.specs.vision import QwenVision
from despina.models.vision.tower import Function, Grid, Tower, TowerWeights, VitLayer, rotated


class _Layer(VitLayer):
    def __init__(self, spec: QwenVision, load: TowerWeights, at: str) -> None:
        super().__init__(spec, load, f"{at}.norm", f"{at}.attn.proj", f"{at}.mlp.linear_fc")
        self._qkv = load.linear(f"{at}.attn.qkv", spec.hidden_size, 3 * spec.hidden_size)

    def qkv(self, x: Tensor, turns: Tensor | None) -> Sequence[Tensor]:
        assert turns is not None
        q, k, v = self._qkv(self._norm(x)).view(len(x), 3, self._heads, -1).unbind(1)
        return rotated(q, turns), rotated(k, turns), v


class QwenTower(Tower):
    spec: QwenVision

    def __init__(self, spec: QwenVision, load: TowerWeights, text_width: int) -> None:
        self.spec, width, size = spec, spec.hidden_size, spec.patch_size
        shape = width, 3, spec.temporal_patch_size, size, size
        # An image is a video whose frames are all the same.
        self._patch = load.tensor("visual.patch_embed.proj.weight", *shape).sum(2).flatten(1)
        self._patch_bias = load.tensor("visual.patch_embed.proj.bias", width)
        side = math.isqrt(spec.num_position_embeddings)
        positions = load.tensor("visual.pos_embed.weight", side * side, width)
        self._positions = positions.float().view(1, side, side, width).movedim(3, 1)
        indices = range(spec.num_hidden_layers)
        self.layers = [_Layer(spec, load, f"visual.blocks.{index}") for index in indices]

        def merger(at: str, normed: int) -> Function:
            merged = spec.merge_size**2 * width
            norm = load.layer_norm(f"{at}.norm", normed)
            up = load.linear(f"{at}.linear_fc1", merged, merged)
            down = load.linear(f"{at}.linear_fc2", merged, text_width)
            return lambda x: down(F.gelu(up(norm(x.reshape(-1, normed)).view(-1, merged))))

        self._mergers = [merger("visual.merger", width)] + [
            merger(f"visual.deepstack_merger_list.{index}", spec.merge_size**2 * width)
            for index in range(len(spec.deepstack_visual_indexes))
        ]

    def embed(self, patches: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
        spec, x = self.spec, F.linear(patches.flatten(1), self._patch, self._patch_bias)
        positions = F.interpolate(self._positions, tuple(grid), mode="bilinear", align_corners=True)
        turns = grid.turns(spec.hidden_size // spec.num_attention_heads, spec.rope_theta, x.device)
        return x + positions[0].flatten(1).T.to(x.dtype), turns.flatten(2)[:, :, None]

    def project(self, x: Tensor, grid: Grid, level: int) -> Tensor:
        return self._mergers[level](grid.merged(x, self.spec.merge_size))
