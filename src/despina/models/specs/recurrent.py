"""Recurrent mixers, as plain data."""

from dataclasses import dataclass

from despina.models.specs import MAX_HEAD_DIM, BlockSpec

_MAX_CONV_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec(BlockSpec):
    """Each head keeps a [key_dim, value_dim] state. Several may share their queries and keys."""

    num_key_heads: int
    num_heads: int
    key_dim: int
    value_dim: int
    conv_size: int

    def __post_init__(self) -> None:
        if self.num_heads % self.num_key_heads:
            raise ValueError(
                f"its {self.num_heads} recurrent heads must be a multiple of their "
                f"{self.num_key_heads} key heads or groups"
            )
        if max(self.key_dim, self.value_dim) > MAX_HEAD_DIM or self.conv_size > _MAX_CONV_SIZE:
            raise ValueError(
                f"a recurrent head's state may have at most {MAX_HEAD_DIM} rows and columns, and "
                f"its convolution at most {_MAX_CONV_SIZE} taps"
            )

    @property
    def width(self) -> int:
        return self.num_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return 2 * self.num_key_heads * self.key_dim + self.width

    @property
    def num_parameters(self) -> int:
        return (self.channels + 2 * self.width) * self.hidden_size

    def state_bytes(self, ranks: int) -> int:
        return 4 * (self.width * self.key_dim + self.conv_size * self.channels) // ranks

    def check_divisible(self, ranks: int) -> None:
        if self.num_key_heads % ranks:
            raise ValueError(f"{self.num_key_heads} key heads or groups in its recurrent layers")


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrentSpec):
    """Gated DeltaNet."""

    # Qwen3-Next's `in_proj_qkvz` and `in_proj_ba` hold all that belongs to each key head in turn.
    stored_by_key_head: bool = False


@dataclass(frozen=True, kw_only=True)
class MambaSpec(RecurrentSpec):
    """Mamba-2. Its groups are the key heads, and its state size is `key_dim`."""

    bias: bool = False
    conv_bias: bool = True
