"""How each family resizes and cuts an image, and which tokens stand for it in a prompt.

`transformers`' Pillow processors hold the settings, and resize. The engine normalises, so that a
pixel's value travels as one byte.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from despina.errors import StartupError
from despina.models.files import read_json
from despina.protocol.media import EncoderInfo, Media

Pixels = NDArray[np.uint8]  # [channel, height, width]

_UNSCALED = {"do_rescale": False, "do_normalize": False}


class Processed(NamedTuple):
    text: str  # It replaces the placeholder, and has one `token` for each of `media`.
    media: list[Media]


class ImageProcessor(ABC):
    source: ClassVar[tuple[str, str]]  # A model's package in `transformers`, and a class there.
    placeholder: str  # What the chat template writes for an image.
    token: str  # What embeddings replace.

    def __init__(
        self, folder: Path, tokenizer: Any, encoder: EncoderInfo, overrides: Mapping[str, Any]
    ) -> None:
        package, name = self.source
        module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
        kind, self._tokenizer, self._encoder = getattr(module, name), tokenizer, encoder
        if unknown := overrides.keys() - kind.valid_kwargs.__annotations__.keys():
            raise StartupError(f"{name} has no setting {min(unknown)!r}.")
        self._settings = kind(**{**_stored_settings(folder), **overrides})
        self.placeholder = self.token = self._token("image", "<image>")

    def process(self, image: Image.Image) -> Processed:
        text, parts = self._cut(image)
        return Processed(text, list(map(self._media, parts)))

    @abstractmethod
    def _cut(self, image: Image.Image) -> tuple[str, Sequence[Pixels]]: ...

    def _token(self, role: str, default: str) -> str:
        return str(getattr(self._tokenizer, f"{role}_token", None) or default)

    def _media(self, pixels: Pixels) -> Media:
        settings, side, (_, height, width) = self._settings, self._encoder.token_side, pixels.shape
        if (only := self._encoder.image_side) and (height, width) != (only, only):
            raise ValueError(f"its processor gives {width} x {height} pixels, not {only} x {only}")
        unit = 1 / settings.rescale_factor if settings.do_rescale else 1.0
        given = (settings.image_mean, settings.image_std) if settings.do_normalize else (0, 1)
        mean, std = (tuple((np.broadcast_to(each, 3) * unit).tolist()) for each in given)
        values = pixels.astype(np.uint8, copy=False).tobytes()
        digest = hashlib.sha256(values)
        digest.update(repr((pixels.shape, mean, std)).encode())
        num_tokens = (height // side) * (width // side)
        return Media(digest.digest(), num_tokens, pixels.shape, "uint8", values, mean, std)


class _Idefics3(ImageProcessor):
    """Tiles, line by line, and then the whole image."""

    source = "idefics3", "Idefics3ImageProcessorPil"

    def _cut(self, image: Image.Image) -> tuple[str, Sequence[Pixels]]:
        cut = self._settings([[image]], do_pad=False, return_row_col_info=True, **_UNSCALED)
        rows, columns = (range(1, cut[name][0][0] + 1) for name in ("rows", "cols"))
        edge = "<fake_token_around_image>"
        lines = ["".join(f"{edge}<row_{y}_col_{x}>{self.token}" for x in columns) for y in rows]
        tiles = "\n".join(lines) + "\n\n" * bool(lines)
        return f"{tiles}{edge}<global-img>{self.token}{edge}", cut["pixel_values"][0]


class _Qwen(ImageProcessor):
    source = "qwen2_vl", "Qwen2VLImageProcessorPil"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.placeholder = self.token = self._token("image", "<|image_pad|>")

    def _cut(self, image: Image.Image) -> tuple[str, Sequence[Pixels]]:
        settings, side = self._settings, self._encoder.token_side
        pixels = settings.process_image(image)
        return self.token, [settings.resize(pixels, settings.size, settings.resample, side)]


class _Gemma3(ImageProcessor):
    source = "gemma3", "Gemma3ImageProcessorPil"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.placeholder = self._token("boi", "<start_of_image>")
        self.token = self._token("image", "<image_soft_token>")

    def _cut(self, image: Image.Image) -> tuple[str, Sequence[Pixels]]:
        parts = self._settings([image], **_UNSCALED)["pixel_values"]
        text = f"\n\n{self.placeholder}{self.token}{self._token('eoi', '<end_of_image>')}\n\n"
        if crops := " ".join([text] * (len(parts) - 1)):  # In the words that it was trained on.
            introduction = "and here are some crops to help you see better"
            text = f"Here is the original image {text} {introduction} {crops}"
        return text, parts


class _Gemma4(ImageProcessor):
    source = "gemma4", "Gemma4ImageProcessorPil"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.placeholder = self.token = self._token("image", "<|image|>")

    def _cut(self, image: Image.Image) -> tuple[str, Sequence[Pixels]]:
        settings, side = self._settings, self._encoder.token_side
        pixels = settings.aspect_ratio_preserving_resize(
            settings.process_image(image), side, settings.max_soft_tokens, 1, settings.resample
        )
        opening, closing = self._token("boi", "<|image>"), self._token("eoi", "<image|>")
        return opening + self.token + closing, [pixels]


PROCESSORS: Mapping[str, type[ImageProcessor]] = {
    **dict.fromkeys(["idefics3", "smolvlm"], _Idefics3),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _Qwen),
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
}


def _stored_settings(folder: Path) -> dict[str, Any]:
    """Since `transformers` 5, they are a part of the whole processor's."""
    whole = folder / "processor_config.json"
    nested = read_json(whole).get("image_processor") if whole.is_file() else None
    return nested or read_json(folder / "preprocessor_config.json")
