"""A model's architecture as plain data, whichever family it is of. No tensors.

A decoder is a list of layers. Each is a mixer, which looks at earlier positions, and then a
feed-forward. Both are *blocks*: they read the normed residual stream, and add to it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec

from despina.models.specs.pooling import EncoderSpec, PoolingSpec
from despina.models.weights.quantization_config import QuantizationConfig

if TYPE_CHECKING:
    from despina.models.specs.speech import SpeechSpec
    from despina.models.specs.vision import VisionSpec

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

MAX_HEAD_DIM = 512


class Rope(msgspec.Struct, frozen=True, kw_only=True):
    """As `rope_parameters` in config.json has it."""

    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    factor: Positive = 1.0
    original_max_position_embeddings: Size
    # llama3
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    # yarn
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Annotated[float, msgspec.Meta(ge=0)] = 0.0  # 0 stands for 32,
    beta_slow: Annotated[float, msgspec.Meta(ge=0)] = 0.0  # and here for 1.
    truncate: bool = True

    def rotary_dim(self, head_dim: int) -> int:
        """How many of a head's first values form pairs. The others are not rotated."""
        is_whole = self.rope_type == "proportional"  # Its last pairs stand still instead.
        return head_dim if is_whole else int(head_dim * self.partial_rotary_factor) // 2 * 2


@dataclass(frozen=True, kw_only=True)
class BlockSpec(ABC):
    """Blocks that differ only in their names are equal."""

    module: str = field(compare=False)  # Such as "layers.3.self_attn".
    norm: str | None = field(compare=False)  # The module that norms its input.
    post_norm: str | None = field(default=None, compare=False)  # And its output, if any does.
    # With a `post_norm`: the tensor by which it then multiplies the whole stream.
    stream_scale: str | None = field(default=None, compare=False)
    hidden_size: int

    @property
    @abstractmethod
    def num_parameters(self) -> int:
        """Those of its matrices. Norms and biases add next to nothing."""

    @property
    def num_active(self) -> int:
        """The parameters that one token is multiplied by."""
        return self.num_parameters

    @property
    def attention_width(self) -> int:
        """The multiplications with which a token attends to one position."""
        return 0

    def cached_values(self, ranks: int) -> int:
        """What one rank keeps for each position."""
        return 0

    def state_bytes(self, ranks: int) -> int:
        """What one rank keeps for each sequence."""
        return 0

    def check_divisible(self, ranks: int) -> None:
        """Raises `ValueError`, with what that many ranks do not divide."""
        return


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # Of the scores.
    rope: Rope | None
    window: int | None = None  # How many positions a token attends to. None is all.
    cap: float = 0.0  # Unless it is 0, a score becomes cap * tanh(score / cap).
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    sinks: bool = (
        False  # Each head has a learned score, `sinks`, that only joins the softmax's sum.
    )
    output_gate: bool = False  # `q_proj` gives each head's query, and then a gate for its output.
    value_norm: bool = False  # With `qk_norm`, values get a norm too, which has no weight.
    keys_as_values: bool = False  # `k_proj` also stands for `v_proj`.
    bidirectional: bool = False  # The tokens of an image all attend to each other.
    kv_layer: int | None = None  # An earlier layer, whose keys and values it reads.
    input_size: int | None = None  # If it does not read the stream alone.

    def __post_init__(self) -> None:
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(
                f"head_dim is {self.head_dim}, and must be even and at most {MAX_HEAD_DIM}"
            )
        if self.num_heads % self.num_kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")

    @property
    def rotary_dim(self) -> int:
        return self.rope.rotary_dim(self.head_dim) if self.rope else 0

    @property
    def kv_projections(self) -> tuple[str, ...]:
        if self.kv_layer is not None:
            return ()
        return ("k_proj",) if self.keys_as_values else ("k_proj", "v_proj")

    @property
    def num_parameters(self) -> int:
        heads = (2 + self.output_gate) * self.num_heads + len(
            self.kv_projections
        ) * self.num_kv_heads
        return heads * self.head_dim * self.hidden_size

    @property
    def attention_width(self) -> int:
        return 2 * self.num_heads * self.head_dim

    def cached_values(self, ranks: int) -> int:
        return (
            2 * max(self.num_kv_heads // ranks, 1) * self.head_dim if self.kv_layer is None else 0
        )

    def check_divisible(self, ranks: int) -> None:
        if self.num_heads % ranks or (self.num_kv_heads % ranks and ranks % self.num_kv_heads):
            raise ValueError(f"{self.num_heads} query and {self.num_kv_heads} KV heads")


@dataclass(frozen=True, kw_only=True)
class MlpSpec(BlockSpec):
    width: int
    activation: Literal["silu", "gelu_tanh", "relu2"] = "silu"
    bias: bool = False
    stored_fused: bool = False  # As `input_linear`, with gates and then ups, and `output_linear`.

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def num_parameters(self) -> int:
        return (2 + self.gated) * self.width * self.hidden_size


class LayerSpec(NamedTuple):
    mixer: BlockSpec
    feed_forward: BlockSpec | None
    per_layer_input: BlockSpec | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    model_type: str
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tie_word_embeddings: bool
    dtype: str
    # Tensors are named without the prefix of the text model, such as "model.".
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    skipped: tuple[str, ...] = ()  # Prefixes of layers that are stored, and rightly not used.
    # Parts of names that `transformers` 5 changes as it loads, each with the published form.
    renames: tuple[tuple[str, str], ...] = ()
    norm_offset: float = 0.0  # It is added to the stored weight of a norm.
    embedding_scale: float = 1.0  # Of the table alone.
    input_scale: float = 1.0  # Of the table, and of prompt embeddings.
    residual_scale: float = 1.0  # Of what each block adds to the stream.
    logit_scale: float = 1.0
    logit_cap: float | None = None  # A logit becomes cap * tanh(logit / cap).
    pooling: PoolingSpec | None = None  # If it gives embeddings or scores, and no tokens.
    encoder: EncoderSpec | None = None
    vision: "VisionSpec | None" = None
    speech: "SpeechSpec | None" = None
    max_drafts: int = 0  # That one step may verify for a stream.
    warnings: tuple[str, ...] = ()
    quantization: QuantizationConfig | None = None  # If the checkpoint is quantised.
    # A model that runs through `transformers` has layers here only for estimates of its size.
    not_native: str | None = None  # Why it does.
    stored_values: int = 0  # In its weights, if they are here.

    @property
    def blocks(self) -> Iterator[BlockSpec]:
        return (block for layer in self.layers for block in layer if block)

    @property
    def ropes(self) -> set[Rope]:
        return {rope for block in self.blocks if (rope := getattr(block, "rope", None))}

    @property
    def has_bidirectional_images(self) -> bool:
        return bool(self.vision) and any(getattr(x, "bidirectional", False) for x in self.blocks)

    @property
    def is_recurrent(self) -> bool:
        return any(block.state_bytes(1) for block in self.blocks)

    @property
    def has_uniform_cache(self) -> bool:
        """If so, a hand-off goes head by head, between any two tensor-parallel sizes."""
        return not self.is_recurrent and len({x.cached_values(1) for x in self.blocks} - {0}) == 1

    @property
    def num_parameters(self) -> int:
        tables = self.vocab_size * self.hidden_size * (1 if self.tie_word_embeddings else 2)
        return self.stored_values or tables + sum(each.num_parameters for each in self.blocks)

    @property
    def num_active(self) -> int:
        return self.num_parameters - sum(x.num_parameters - x.num_active for x in self.blocks)
