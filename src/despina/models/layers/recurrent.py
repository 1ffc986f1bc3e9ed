"""Gated DeltaNet and Mamba-2. They differ in a few terms, and in how checkpoints store them."""

from collections.abc import Callable

import torch
from torch import Tensor

from despina.kernels import recurrent
from despina.kernels.interface import Batch, Norm, RecurrentParams, RecurrentWeights, Residual
from despina.models.decoder import LayerCache, StateCache
from despina.models.layers.block import Mixer
from despina.models.sharding import split_heads
from despina.models.specs.recurrent import DeltaNetSpec, MambaSpec, RecurrentSpec
from despina.models.weights.linear import Axis, Linear
from despina.models.weights.loader import Loader


class Recurrent(Mixer):
    """The projection "inputs" gives q, k, v and z. The gates follow, unless they have their own."""

    weights: RecurrentWeights

    def __init__(
        self, spec: RecurrentSpec, load: Loader, next_norm: Norm, bias: bool, **linears: Linear
    ) -> None:
        rank, ranks = load.group.rank, load.group.size
        heads = spec.num_key_heads // ranks, spec.num_heads // ranks
        dims = spec.key_dim, spec.value_dim, spec.conv_size
        delta_rule, max_drafts = isinstance(spec, DeltaNetSpec), load.spec.max_drafts
        self.params = RecurrentParams(*heads, *dims, delta_rule, max_drafts)
        self.keeps = StateCache(load.backend.recurrent_state(self.params))
        self.planner = recurrent.plan, max_drafts
        values = Axis(spec.num_heads, split_heads(spec.num_heads, rank, ranks)).times(
            spec.value_dim
        )
        outputs = {f"{spec.module}.out_proj": Axis.whole(spec.hidden_size)}
        out = Linear(outputs, values, bias, row_parallel=True)
        super().__init__(spec, load, next_norm, out=out, **linears)

    def mix(self, stream: Residual, batch: Batch, cache: LayerCache) -> Tensor:
        params, projected = self.params, self.ops.project(stream, self.projections["inputs"])
        width = params.channels + params.width
        if own := self.projections.get("gates"):
            gates = self.ops.project(stream, own)
        else:
            projected, gates = projected[:, :width], projected[:, width:]
        return self.ops.recur(projected, gates, params, self.weights, cache, batch)


class DeltaNet(Recurrent):
    def __init__(self, spec: DeltaNetSpec, load: Loader, next_norm: Norm) -> None:
        at, hidden, ours = spec.module, Axis.whole(spec.hidden_size), _sharder(load)
        keys, width, heads = spec.num_key_heads * spec.key_dim, spec.width, spec.num_heads

        def channels(qkv: Tensor) -> Tensor:
            return ours(*qkv.split([keys, keys, width]))

        def by_key_head(rows: Tensor, *sizes: int) -> list[Tensor]:
            grouped = rows.unflatten(0, (spec.num_key_heads, -1))
            parts = grouped.split([size // spec.num_key_heads for size in sizes], dim=1)
            return [each.flatten(0, 1) for each in parts]

        def linear(fuse: Callable[..., Tensor], **parts: int) -> Linear:
            outputs = {f"{at}.in_proj_{name}": Axis.whole(size) for name, size in parts.items()}
            return Linear(outputs, hidden, fuse=fuse)

        if spec.stored_by_key_head:
            sizes = keys, keys, width, width
            inputs = linear(lambda x: ours(*by_key_head(x, *sizes)), qkvz=sum(sizes))
            gates = linear(lambda x: ours(*by_key_head(x, heads, heads)[::-1]), ba=2 * heads)
        else:
            inputs = linear(
                lambda x, z: torch.cat([channels(x), ours(z)]), qkv=spec.channels, z=width
            )
            gates = linear(ours, a=heads, b=heads)
        linears = {"inputs": inputs, "gates": gates}
        if not load.spec.quantization:  # Quantised checkpoints often leave the gates in 16 bits.
            linears = {"inputs": _joined(inputs, gates)}
        super().__init__(spec, load, next_norm, False, **linears)
        norm = load.weights.floats(f"{at}.norm.weight", (spec.value_dim,)).repeat(
            self.params.num_heads
        )
        self.weights = _weights(spec, load, channels, norm)


class Mamba(Recurrent):
    def __init__(self, spec: MambaSpec, load: Loader, next_norm: Norm) -> None:
        at, ours, keys = spec.module, _sharder(load), spec.num_key_heads * spec.key_dim
        sizes = [spec.width, spec.channels, spec.num_heads]

        def channels(xbc: Tensor) -> Tensor:
            return ours(*xbc.split([spec.width, keys, keys])[::-1])

        def fuse(rows: Tensor) -> Tensor:
            z, xbc, dt = rows.split(sizes)
            return torch.cat([channels(xbc), ours(z, dt)])

        outputs = {f"{at}.in_proj": Axis.whole(sum(sizes))}
        inputs = Linear(outputs, Axis.whole(spec.hidden_size), spec.bias, fuse)
        super().__init__(spec, load, next_norm, spec.bias, inputs=inputs)
        norm = ours(load.weights.floats(f"{at}.norm.weight", (spec.width,)))
        skip = ours(load.weights.floats(f"{at}.D", (spec.num_heads,)))
        self.weights = _weights(spec, load, channels, norm)._replace(skip=skip)
        if spec.conv_bias:
            bias = channels(load.weights.floats(f"{at}.conv1d.bias", (spec.channels,)))
            self.weights = self.weights._replace(conv_bias=bias)


def _sharder(load: Loader) -> Callable[..., Tensor]:
    """A function that joins this rank's rows of some tensors, each of which goes by heads."""
    rank, ranks = load.group.rank, load.group.size
    return lambda *parts: torch.cat([each.chunk(ranks)[rank] for each in parts])


def _joined(first: Linear, second: Linear) -> Linear:
    def fuse(*parts: Tensor) -> Tensor:
        count = len(first.parts)
        return torch.cat([first.fuse(*parts[:count]), second.fuse(*parts[count:])])

    return Linear(first.parts | second.parts, first.inputs, fuse=fuse)


def _weights(
    spec: RecurrentSpec, load: Loader, channels: Callable[[Tensor], Tensor], norm: Tensor
) -> RecurrentWeights:
    """With no bias in the convolution, and no skip."""
    at, ours = spec.module, _sharder(load)
    conv = channels(load.weights.floats(f"{at}.conv1d.weight", (spec.channels, 1, spec.conv_size)))
    rate = -ours(load.weights.floats(f"{at}.A_log", (spec.num_heads,))).exp()
    return RecurrentWeights(
        conv=conv[:, 0].T.contiguous(),
        conv_bias=conv.new_zeros(len(conv)),
        rate=rate,
        dt_bias=ours(load.weights.floats(f"{at}.dt_bias", (spec.num_heads,))),
        skip=torch.zeros_like(rate),
        norm=norm,
        eps=load.spec.norm_eps,
    )
