"""Which part of a model each rank of a tensor-parallel engine holds."""

from dataclasses import dataclass

from despina.errors import StartupError
from despina.models.config import ModelConfig

_UNITS = 128, 64, 8, 1  # The feed-forward is cut at multiples of the first that fits.


@dataclass(frozen=True)
class Shard:
    query_heads: range
    kv_heads: range  # With more ranks than heads, several ranks hold the same one.
    inner: range
    vocabulary: range  # Of the output head. Only the last rank's may be shorter than the others.


def check_divisible(config: ModelConfig, size: int) -> None:
    if config.borrowed and size > 1:
        raise StartupError(
            f"{config.borrowed}, and so no tensor parallelism for this model. Use a "
            "tensor-parallel size of 1, with replicas."
        )
    queries, kv = config.num_attention_heads, config.num_key_value_heads
    sizes = [n for n in range(1, queries + 1) if queries % n == 0 and not (kv % n and n % kv)]
    if size not in sizes:
        raise StartupError(
            f"A tensor-parallel size of {size} does not divide this model's {queries} query and "
            f"{kv} KV heads. Use one of {', '.join(map(str, sizes))}."
        )


def shard_of(config: ModelConfig, rank: int, size: int) -> Shard:
    queries, kv = config.num_attention_heads // size, config.num_key_value_heads
    inner, first_kv = config.intermediate_size, rank * kv // size
    unit = next((each for each in _UNITS if inner % each == 0 and inner >= each * size), 1)
    words = -(-config.vocab_size // size)
    return Shard(
        range(rank * queries, (rank + 1) * queries),
        range(first_kv, first_kv + max(kv // size, 1)),
        range(*(inner // unit * edge // size * unit for edge in (rank, rank + 1))),
        range(config.vocab_size)[rank * words : (rank + 1) * words],
    )
