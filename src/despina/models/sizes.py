"""The memory that one rank of a model takes, worked out from its config."""

from despina.models.config import ModelConfig, count_parameters
from despina.settings import EngineSettings

GIB = 2**30


def weight_bytes(config: ModelConfig, settings: EngineSettings, itemsize: int = 2) -> int:
    table, ranks = config.vocab_size * config.hidden_size, settings.tp_size
    shared_head = config.tie_word_embeddings and ranks == 1
    tables = table + (0 if shared_head else table // ranks)  # Each rank holds all embeddings.
    layers = count_parameters(config) - table * (1 if config.tie_word_embeddings else 2)
    return (tables + layers // ranks) * itemsize


def token_bytes(config: ModelConfig, settings: EngineSettings, itemsize: int = 2) -> int:
    """Of the KV cache."""
    heads = max(config.num_key_value_heads // settings.tp_size, 1)
    return config.num_hidden_layers * 2 * heads * config.head_dim * itemsize


def in_gib(num_bytes: int) -> str:
    return f"{num_bytes / GIB:,.1f} GiB"
