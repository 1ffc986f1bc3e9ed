"""From an image's file to the picture that a viewer would show."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from despina.errors import InvalidRequest

MAX_PIXELS = 2**26
MAX_ASPECT_RATIO = 200
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
_TOO_LARGE = f"has over {MAX_PIXELS} pixels. Make it smaller."


def decode_image(given: bytes | Image.Image) -> Image.Image:
    """Upright, in RGB, and on white. Of several frames, the first.

    An error's problem continues "... an image that".
    """
    if isinstance(given, bytes) and not given:
        raise InvalidRequest("is empty. Send the bytes of its file.")
    try:
        image = (
            Image.open(io.BytesIO(given), formats=_FORMATS) if isinstance(given, bytes) else given
        )
        _check_size(*image.size)  # So far only the header has been read.
        return _as_rgb(ImageOps.exif_transpose(image))
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequest(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise InvalidRequest(f"is in none of the formats {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise InvalidRequest(f"is damaged: {str(error)[:200]}. Save it again.") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InvalidRequest(_TOO_LARGE)
    if not 0 < max(width, height) <= MAX_ASPECT_RATIO * min(width, height):
        raise InvalidRequest(
            f"is {width} x {height} pixels. One side may be up to {MAX_ASPECT_RATIO} times the "
            "other: crop or pad it."
        )


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these values to 8 bits.
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
