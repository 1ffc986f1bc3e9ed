"""What all towers have in common. They run in plain PyTorch, and never wait for the GPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from despina.kernels.bidirectional import attention
from despina.models.decoder import Encoding
from despina.models.specs.vision import VisionSpec
from despina.models.weights.linear import Axis
from despina.models.weights.loader import Loader

Function = Callable[[Tensor], Tensor]

_STAGE_PATCHES = {"cpu": 256, "cuda": 8192}  # That go through a layer between two pauses.

gelu_tanh = partial(F.gelu, approximate="tanh")


class Grid(NamedTuple):
    """An image's patches. They are the rows of every activation, line by line."""

    height: int
    width: int

    def merged(self, x: Tensor, size: int) -> Tensor:
        """[token, its size**2 patches, hidden]"""
        squares = x.view(self.height // size, size, self.width // size, size, -1).transpose(1, 2)
        return squares.reshape(-1, size * size, x.shape[1])

    def turns(self, head_dim: int, theta: float, device: torch.device) -> Tensor:
        """Axial RoPE, in fp32: [(cos, sin), patch, (by row, by column), a quarter of a head]."""
        speeds = theta ** (torch.arange(head_dim // 4, device=device) * (-4 / head_dim))
        places = torch.cartesian_prod(*(torch.arange(size, device=device) for size in self))
        angles = places[:, :, None] * speeds
        return torch.stack([angles.cos(), angles.sin()])


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    """The first half of the last dimension pairs with the second."""
    (real, imaginary), (cos, sin) = x.chunk(2, -1), turns
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1).to(x.dtype)


class TowerWeights:
    """In the precision of the decoder's activations."""

    def __init__(self, load: Loader, spec: VisionSpec) -> None:
        self._load, self._eps, self.has = load, spec.layer_norm_eps, load.weights.has

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._load.weights.floats(name, shape).to(self._load.backend.dtype)

    def linear(self, module: str, inputs: int, outputs: int, *, bias: bool = True) -> Function:
        weight = self._load.plain(self._load.matrix(module, *map(Axis.whole, (outputs, inputs))))
        added = self.tensor(f"{module}.bias", outputs) if bias else None
        return partial(F.linear, weight=weight.to(self._load.backend.dtype), bias=added)

    def layer_norm(self, module: str, size: int) -> Function:
        weight, bias = (self.tensor(f"{module}.{part}", size) for part in ("weight", "bias"))
        return lambda x: F.layer_norm(x, (size,), weight, bias, self._eps)

    def rms_norm(self, module: str | None, size: int, offset: float = 0.0) -> Function:
        """Without a module, it has no weight."""
        weight = self._load.weights.floats(f"{module}.weight", (size,)) + offset if module else None
        return lambda x: F.rms_norm(x.float(), (size,), weight, self._eps).to(x.dtype)


class TowerLayer(Protocol):
    def qkv(self, x: Tensor, turns: Tensor | None) -> Sequence[Tensor]:
        """Each is [patch, head, dim]."""

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """The attention's output and the feed-forward, in which each patch stands alone."""


class VitLayer:
    """What the layers of a plain vision transformer share. A family adds its `qkv`."""

    def __init__(self, spec: VisionSpec, load: TowerWeights, norm: str, out: str, mlp: str) -> None:
        """The modules of the two norms are `norm` and a number, and those of the MLP likewise."""
        width, inner = spec.hidden_size, spec.intermediate_size
        self._heads = spec.num_attention_heads
        self._norm, self._mlp_norm = (load.layer_norm(norm + number, width) for number in "12")
        self._out = load.linear(out, width, width)
        self._up = load.linear(f"{mlp}1", width, inner)
        self._down = load.linear(f"{mlp}2", inner, width)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self._out(attended)
        return x + self._down(gelu_tanh(self._up(self._mlp_norm(x))))


class Tower(ABC):
    spec: VisionSpec
    layers: Sequence[TowerLayer]
    attention_scale: float | None = None

    @abstractmethod
    def embed(self, patches: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
        """From [patch, channel, height, width], the first layer's input and the layers' `turns`."""

    @abstractmethod
    def project(self, x: Tensor, grid: Grid, level: int) -> Tensor:
        """From a layer's output, one level of the result."""

    def encode(self, pixels: Tensor) -> Encoding:
        """pixels: [channel, height, width], normalised."""
        size, taps = self.spec.patch_size, self.spec.deepstack_visual_indexes
        patches = pixels.unfold(1, size, size).unfold(2, size, size).movedim(0, 2)
        grid, stage = Grid(*patches.shape[:2]), _STAGE_PATCHES[pixels.device.type]
        (x, turns), deepstack = self.embed(patches.flatten(0, 1), grid), []
        for index, layer in enumerate(self.layers):
            queries, keys, values = (each.transpose(0, 1) for each in layer.qkv(x, turns))
            for start in range(0, len(x), stage):
                rows = slice(start, start + stage)
                attended = attention(queries[:, rows], keys, values, self.attention_scale, None)
                x[rows] = layer.finish(x[rows], attended)
                yield (index + min(rows.stop / len(x), 1)) / len(self.layers)
            if index in taps:
                deepstack.append(self.project(x, grid, 1 + taps.index(index)))
        return torch.stack([self.project(x, grid, 0), *deepstack])
