"""Which part of a model each rank of a tensor-parallel engine holds."""

from despina.errors import StartupError
from despina.models.specs import ModelSpec

_MOST_RANKS = 128  # That an error suggests.
_UNITS = 128, 64, 8, 1  # A width is cut at multiples of the first that fits.


def check_divisible(spec: ModelSpec, size: int) -> None:
    if spec.not_native and size > 1:
        raise StartupError(
            f"{spec.not_native}, and so no tensor parallelism for this model. Use a "
            "tensor-parallel size of 1, with replicas."
        )
    if fault := _indivisible(spec, size):
        sizes = [str(each) for each in range(1, _MOST_RANKS + 1) if not _indivisible(spec, each)]
        raise StartupError(
            f"A tensor-parallel size of {size} does not divide this model's {fault}. Use one of "
            f"{', '.join(sizes)}."
        )


def _indivisible(spec: ModelSpec, size: int) -> ValueError | None:
    try:
        for block in spec.blocks:
            block.check_divisible(size)
    except ValueError as fault:
        return fault
    return None


def split_heads(num_heads: int, rank: int, size: int) -> range:
    """With more ranks than heads, several hold the same one."""
    first = rank * num_heads // size
    return range(first, first + max(num_heads // size, 1))


def split_width(width: int, rank: int, size: int) -> range:
    unit = next((each for each in _UNITS if width % each == 0 and width >= each * size), 1)
    return range(*(width // unit * edge // size * unit for edge in (rank, rank + 1)))


def split_vocabulary(vocab_size: int, rank: int, size: int) -> range:
    """Only the last rank's share may be shorter than the others."""
    words = -(-vocab_size // size)
    return range(vocab_size)[rank * words : (rank + 1) * words]
