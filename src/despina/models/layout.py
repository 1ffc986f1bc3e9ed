"""How a layer's seven matrices become one rank's four projections."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from despina.models.config import ModelConfig
from despina.models.group import Group
from despina.models.sharding import shard_of


class Axis(NamedTuple):
    size: int
    ours: range


class Fusion(NamedTuple):
    block: str  # The module that holds the parts.
    parts: dict[str, Axis]  # Each one's name and outputs.
    inputs: Axis
    fuse: Callable[..., Tensor] = lambda only: only  # From the parts' rows to the projection's.


class Layout:
    def __init__(self, config: ModelConfig, group: Group) -> None:
        self._head_dim = dim = config.head_dim
        self.shard = shard = shard_of(config, group.rank, group.size)
        queries, keys = (
            Axis(count * dim, range(ours.start * dim, ours.stop * dim))
            for count, ours in (
                (config.num_attention_heads, shard.query_heads),
                (config.num_key_value_heads, shard.kv_heads),
            )
        )
        self.hidden = hidden = Axis(config.hidden_size, range(config.hidden_size))
        self.words = Axis(config.vocab_size, shard.vocabulary)
        inner = Axis(config.intermediate_size, shard.inner)
        self.fusions = {  # By the projection's name in a layer.
            "qkv": Fusion(
                "self_attn",
                {"q_proj": queries, "k_proj": keys, "v_proj": keys},
                hidden,
                lambda q, k, v: torch.cat([self.paired(q), self.paired(k), v]),
            ),
            "out": Fusion("self_attn", {"o_proj": hidden}, queries),
            "gate_up": Fusion(
                "mlp",
                {"gate_proj": inner, "up_proj": inner},
                hidden,
                lambda gate, up: torch.stack([gate, up], dim=1).flatten(0, 1),
            ),
            "down": Fusion("mlp", {"down_proj": hidden}, inner),
        }

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """By matrix, the whole model's inputs and outputs."""
        return {
            name: (fusion.inputs.size, outputs.size)
            for fusion in self.fusions.values()
            for name, outputs in fusion.parts.items()
        }

    def paired(self, rows: Tensor) -> Tensor:
        """A checkpoint's RoPE turns row i of a head with row i + dim / 2. Make them neighbours."""
        halves: Tensor = rows.unflatten(0, (-1, 2, self._head_dim // 2))
        return halves.transpose(1, 2).flatten(0, 2)
