"""The memory that one rank of a model takes, worked out from its config."""

from despina.models.config import ModelConfig, count_parameters
from despina.protocol.settings import EngineSettings, Quantization

GIB = 2**30

_BITS: dict[Quantization | None, float] = {"int4": 4.25, "int8": 8, "fp8": 8}


def quantization_of(config: ModelConfig, settings: EngineSettings) -> Quantization | None:
    return config.scheme.kind if config.scheme else settings.quantization


def weight_bytes(config: ModelConfig, settings: EngineSettings, itemsize: int = 2) -> int:
    table, ranks = config.vocab_size * config.hidden_size, settings.tp_size
    shared_head = config.tie_word_embeddings and ranks == 1
    tables = table + (0 if shared_head else table // ranks)  # Each rank holds all embeddings.
    layers = count_parameters(config) - table * (1 if config.tie_word_embeddings else 2)
    bits = _BITS.get(quantization_of(config, settings), 8 * itemsize)
    return tables * itemsize + int(layers // ranks * bits / 8)


def token_bytes(config: ModelConfig, settings: EngineSettings, itemsize: int = 2) -> int:
    """Of the KV cache."""
    heads = max(config.num_key_value_heads // settings.tp_size, 1)
    itemsize = 1 if settings.kv_cache_dtype == "fp8" else itemsize
    return config.num_hidden_layers * 2 * heads * config.head_dim * itemsize


def in_gib(num_bytes: int) -> str:
    return f"{num_bytes / GIB:,.1f} GiB"
