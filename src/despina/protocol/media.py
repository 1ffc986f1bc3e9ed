"""Media, such as an image, on its way to the encoder that turns it into prompt embeddings."""

from typing import Literal, NamedTuple

import msgspec

MAX_IMAGE_TOKENS = 16384


class Media(msgspec.Struct, frozen=True):
    """One input of an encoder. An image that its model cuts into tiles is one for each tile.

    The encoder reads (values - mean) / std, by channel. An image is [channel, height, width].
    """

    digest: bytes
    num_tokens: int = 0
    shape: tuple[int, ...] = ()
    dtype: Literal["uint8", "float32"] = "uint8"
    values: bytes = b""
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    @property
    def num_bytes(self) -> int:
        return len(self.values)


class Placement(NamedTuple):
    """The media's embeddings replace those of a prompt's placeholder tokens."""

    start: int
    media: Media

    @property
    def end(self) -> int:
        return self.start + self.media.num_tokens


class EncoderInfo(msgspec.Struct, frozen=True, kw_only=True):
    cache_tokens: int  # The most whose embeddings are kept at once.
    # Encoding n tokens takes as long as n * (token_rows + n * pair_rows) rows of a step do.
    token_rows: float
    pair_rows: float
    bidirectional: bool = False  # In the decoder, the tokens of one input all attend to each other.
    token_side: int = 0  # A token stands for a square of an image, this many pixels wide.
    image_side: int = 0  # Unless it is 0, every input is a square this wide.

    def rows(self, media: Media) -> float:
        return media.num_tokens * (self.token_rows + media.num_tokens * self.pair_rows)
