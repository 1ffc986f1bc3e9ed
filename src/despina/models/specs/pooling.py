"""How a model's rows become one vector for each input, as plain data."""

from typing import Literal, NamedTuple

from despina.protocol.generation import PoolingInfo

PoolingMode = Literal["cls", "max", "mean", "lasttoken"]


class DenseSpec(NamedTuple):
    module: str
    inputs: int
    outputs: int
    tanh: bool = False
    bias: bool = True
    folder: str = ""  # Within the checkpoint's, if its weights have a file of their own.


class PoolingSpec(NamedTuple):
    mode: PoolingMode
    dense: tuple[DenseSpec, ...]  # They follow the pooling.
    max_seq_len: int | None  # That it was trained with, if that is less than it can take.
    info: PoolingInfo


class EncoderSpec(NamedTuple):
    """It reads each input whole, and keeps no cache."""

    num_segments: int = 1  # Token types, by which it tells the two texts of a pair apart.
    first_position: int = 0
    head: tuple[DenseSpec, ...] = ()  # From the first token's row to a score.
