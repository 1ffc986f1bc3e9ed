"""The memory that one rank of a model takes, worked out from its config."""

from despina.models.specs import ModelSpec
from despina.protocol.settings import EngineSettings, Quantization

GIB = 2**30

_BITS: dict[Quantization | None, float] = {"int4": 4.25, "int8": 8, "fp8": 8}


def quantization_of(spec: ModelSpec, settings: EngineSettings) -> Quantization | None:
    if spec.quantization:
        return spec.quantization.kind
    return None if settings.quantization == "stored" else settings.quantization


def weight_bytes(spec: ModelSpec, settings: EngineSettings, itemsize: int = 2) -> int:
    table, ranks = spec.vocab_size * spec.hidden_size, settings.tp_size
    shared_head = spec.tie_word_embeddings and ranks == 1
    tables = table + (0 if shared_head else table // ranks)  # Each rank holds all embeddings.
    layers = spec.num_parameters - table * (1 if spec.tie_word_embeddings else 2)
    bits = _BITS.get(quantization_of(spec, settings), 8 * itemsize)
    return tables * itemsize + int(layers // ranks * bits / 8)


def token_bytes(spec: ModelSpec, settings: EngineSettings, itemsize: int = 2) -> int:
    """Of the KV cache."""
    values = sum(each.cached_values(settings.tp_size) for each in spec.blocks)
    itemsize = 1 if settings.kv_cache_dtype == "fp8" else itemsize
    return values * itemsize


def state_bytes(spec: ModelSpec, settings: EngineSettings) -> int:
    """Of one sequence's recurrent states."""
    return sum(each.state_bytes(settings.tp_size) for each in spec.blocks)


def in_gib(num_bytes: int) -> str:
    return f"{num_bytes / GIB:,.1f} GiB"
