"""Pictures as people save them read as a viewer shows them."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from despina.errors import InvalidRequest
from despina.text.media.decoding import decode_image


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def drawn(background="white", mode="RGB"):
    image = Image.new(mode, (64, 32), background)
    ImageDraw.Draw(image).rectangle((0, 0, 15, 15), "gray")
    return image


def paletted():
    image = drawn("red").quantize(2)
    return saved(image, "GIF", transparency=image.getpixel((40, 20)))


def sideways():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(drawn().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100)


FILES = {
    "rotated by EXIF": sideways(),
    "transparent": saved(drawn((0, 0, 0, 0), "RGBA"), "PNG"),
    "transparent palette": paletted(),
    "grey": saved(drawn().convert("L"), "PNG"),
    "grey in 16 bits": saved(Image.fromarray(np.uint16(drawn().convert("L")) * 257), "PNG"),
    "CMYK": saved(drawn().convert("CMYK"), "JPEG", quality=100),
    "WebP": saved(drawn(), "WEBP", lossless=True),
    "animated": saved(drawn(), "GIF", save_all=True, append_images=[drawn("black")]),
}


@pytest.mark.parametrize("name", FILES)
def test_it_looks_like_the_original(name):
    assert np.int16(decode_image(FILES[name])) == pytest.approx(np.int16(drawn()), abs=3)


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"", "is empty"),
        (b"<svg/>", "none of the formats"),
        (saved(Image.effect_noise((64, 64), 50), "PNG")[:-2000], "is damaged"),
        (saved(Image.new("1", (9000, 9000)), "PNG"), "over 67108864 pixels"),
        (saved(Image.new("1", (201, 1)), "PNG"), "201 x 1 pixels"),
    ],
    ids=["empty", "text", "cut short", "huge", "thin"],
)
def test_a_bad_one_is_refused(file, problem):
    with pytest.raises(InvalidRequest, match=problem):
        decode_image(file)
