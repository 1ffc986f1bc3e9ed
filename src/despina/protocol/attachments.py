"""What a request may bring besides its prompt and its sampling settings."""

from typing import Any, Literal

import msgspec

MAX_BEAM_WIDTH = 64
MAX_LORA_RANK = 256  # Of one adapter, and of all that are in use at once.
# For llguidance. An object's optional properties take four items each, so it may have 2,000.
GRAMMAR_LIMITS: dict[str, Any] = {
    "max_items_in_row": 8192,
    "step_max_items": 2**20,
    "verbose_errors": False,
}

FloatType = Literal["float16", "float32"]


class Beams(msgspec.Struct, frozen=True):
    """A finished beam scores its log-probability over its new tokens ** `length_penalty`."""

    width: int
    length_penalty: float = 1.0
    # True ends the search once `width` beams have finished, and False once no better is likely.
    early_stopping: bool | Literal["never"] = False


class Embeddings(msgspec.Struct, frozen=True):
    """A prompt's id V + i stands for row i, where V is the size of the vocabulary."""

    digest: bytes
    rows: int
    dtype: FloatType
    values: bytes


class LoraPair(msgspec.Struct, frozen=True, array_like=True):
    """The module's output gains scale * B @ A @ x."""

    module: str  # Such as "layers.3.self_attn.q_proj".
    rank: int
    scale: float
    dtype: FloatType
    a: bytes  # [rank, in]
    b: bytes  # [out, rank]


class Adapter(msgspec.Struct, frozen=True, tag=True):
    digest: bytes
    rank: int = 0  # The highest of its pairs'.
    pairs: list[LoraPair] = []
    name: str = ""  # By which clients choose it, if they do.

    @property
    def num_bytes(self) -> int:
        return sum(len(pair.a) + len(pair.b) for pair in self.pairs)


class TokenizerSpec(msgspec.Struct, frozen=True, tag=True):
    """What a grammar needs to know about the tokens."""

    digest: bytes
    tokenizer_json: str = ""
    eos_token_ids: list[int] = []

    @property
    def num_bytes(self) -> int:
        return len(self.tokenizer_json)


# These are large and recur, so an engine is sent each once, and after that only its digest.
Attachment = Adapter | TokenizerSpec
