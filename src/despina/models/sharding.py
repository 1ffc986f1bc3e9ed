"""Which part of a model each rank of a tensor-parallel engine holds."""

from despina.errors import StartupError
from despina.models.specs import AttentionSpec, ModelSpec

_UNITS = 128, 64, 8, 1  # A width is cut at multiples of the first that fits.


def check_divisible(spec: ModelSpec, size: int) -> None:
    if spec.not_native and size > 1:
        raise StartupError(
            f"{spec.not_native}, and so no tensor parallelism for this model. Use a "
            "tensor-parallel size of 1, with replicas."
        )
    for queries, kv in {(each.num_heads, each.num_kv_heads) for each in spec.attention}:
        sizes = [n for n in range(1, queries + 1) if queries % n == 0 and not (kv % n and n % kv)]
        if size not in sizes:
            raise StartupError(
                f"A tensor-parallel size of {size} does not divide this model's {queries} query "
                f"and {kv} KV heads. Use one of {', '.join(map(str, sizes))}."
            )


def split_heads(spec: AttentionSpec, rank: int, size: int) -> tuple[range, range]:
    """Query heads and KV heads. With more ranks than KV heads, several hold the same one."""
    queries, first_kv = spec.num_heads // size, rank * spec.num_kv_heads // size
    kv_heads = range(first_kv, first_kv + max(spec.num_kv_heads // size, 1))
    return range(rank * queries, (rank + 1) * queries), kv_heads


def split_width(width: int, rank: int, size: int) -> range:
    unit = next((each for each in _UNITS if width % each == 0 and width >= each * size), 1)
    return range(*(width // unit * edge // size * unit for edge in (rank, rank + 1)))


def split_vocabulary(vocab_size: int, rank: int, size: int) -> range:
    """Only the last rank's share may be shorter than the others."""
    words = -(-vocab_size // size)
    return range(vocab_size)[rank * words : (rank + 1) * words]
