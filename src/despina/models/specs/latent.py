"""Multi-head latent attention (MLA), as plain data."""

from dataclasses import dataclass

from despina.models.specs import BlockSpec, Rope


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(BlockSpec):
    """All heads' keys and values are projections of one latent, beside one rotated key."""

    num_heads: int
    query_rank: int | None  # The queries' own latent, if they have one.
    latent_dim: int
    plain_dim: int  # Of a head's query and key, the part that RoPE leaves alone,
    rotary_dim: int  # and the part that it rotates.
    value_dim: int
    scale: float  # Of the scores.
    rope: Rope
    interleaved: bool  # Whether RoPE's pairs are stored as neighbours.
    bias: bool = False  # Of the projections from the stream, and of the one back to it.

    @property
    def num_parameters(self) -> int:
        rank, hidden = self.query_rank or 0, self.hidden_size
        queries = (self.plain_dim + self.rotary_dim) * (rank or hidden)
        head = (
            queries + (self.plain_dim + self.value_dim) * self.latent_dim + self.value_dim * hidden
        )
        return (rank + self.cached_values(1)) * hidden + self.num_heads * head

    @property
    def attention_width(self) -> int:
        return self.num_heads * (self.rotary_dim + 2 * self.latent_dim)

    def cached_values(self, ranks: int) -> int:
        return self.rotary_dim + self.latent_dim

    def check_divisible(self, ranks: int) -> None:
        if self.num_heads % ranks:
            raise ValueError(f"{self.num_heads} heads")
