"""A speech model's encoder, as plain data."""

from typing import NamedTuple

from despina.models.specs import LayerSpec
from despina.protocol.media import SpeechInfo


class SpeechSpec(NamedTuple):
    layers: tuple[LayerSpec, ...]
    info: SpeechInfo
