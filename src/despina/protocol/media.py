"""Media, such as an image, on its way to the encoder that turns it into prompt embeddings."""

from typing import Literal, NamedTuple

import msgspec

MAX_IMAGE_TOKENS = 16384

_LARGEST_BLOCK = 64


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


class SpeechTokens(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are those of Whisper's generation_config.json."""

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int  # The timestamps follow it, and "no speech" comes before it.
    prev_sot_token_id: int | None = None
    lang_to_id: dict[str, int] = {}  # A model for English alone has neither this nor the next.
    task_to_id: dict[str, int] = {}
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    max_initial_timestamp_index: int | None = None

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1


class SpeechInfo(msgspec.Struct, frozen=True):
    """Every prompt begins with one window of sound, which is [mel bin, frame]."""

    num_mel_bins: int
    num_positions: int  # Of the encoder.
    tokens: SpeechTokens

    @property
    def num_tokens(self) -> int:
        """That stand for the window. They fill whole KV blocks, on any backend."""
        return -(-self.num_positions // _LARGEST_BLOCK) * _LARGEST_BLOCK

    @property
    def num_frames(self) -> int:
        return 2 * self.num_positions

    def window(self, digest: bytes, values: bytes) -> list[Placement]:
        shape = self.num_mel_bins, self.num_frames
        return [Placement(0, Media(digest, self.num_tokens, shape, "float32", values))]
