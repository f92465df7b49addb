import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from kfac_train.data.folder_images import IMAGENET, image_transform
from kfac_train.data.image_files import UnreadableImageError, open_image
from kfac_train.runtime import console

DEPTHS = {
    "16 bits": lambda grey: grey.astype("uint16") * 257,
    "12 bits": lambda grey: grey.astype("uint16") * 16,
    "8 bits in 32": lambda grey: grey.astype("int32"),
    "31 bits": lambda grey: grey.astype("int32") << 23,
    "signed": lambda grey: grey.astype("int32") * 10 - 1000,
    "floats to 1": lambda grey: grey.astype("float32") / 255,
    "floats to 255": lambda grey: grey.astype("float32"),
    "floats around 0": lambda grey: grey.astype("float32") / 50 - 2,
}


@pytest.mark.parametrize("depth", DEPTHS)
@given(st.lists(st.integers(0, 255), max_size=9))
def test_a_deep_image_looks_like_its_8_bit_self(depth, values):
    grey = np.array([[0, 255, *values]], "uint8")
    Image.fromarray(DEPTHS[depth](grey)).save("deep.tiff")
    assert np.array_equal(np.asarray(open_image(Path("deep.tiff")))[..., 1], grey)


def colour_png_of_16_bits(value):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(b"\0" + struct.pack(">3H", value, value, value))
    Path("colour.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))
    )
    return Path("colour.png")


def test_what_cannot_be_scaled_is_named():
    Image.fromarray(np.array([[np.nan, 1]], "float32")).save("holes.tiff")
    with pytest.raises(UnreadableImageError, match="holes.tiff.*not finite"):
        open_image(Path("holes.tiff"))
    assert open_image(colour_png_of_16_bits(0x8000)).getpixel((0, 0)) == (128,) * 3
    with pytest.raises(UnreadableImageError, match="colour.png.*12 of 16 bits"):
        open_image(colour_png_of_16_bits(4000))


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png"])
def test_a_photo_is_decoded_small_and_upright(name):
    photo = Image.linear_gradient("L").resize((800, 400)).convert("RGB")
    (exif := Image.Exif())[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(name, exif=exif)
    small = open_image(Path(name), side=100)
    assert small.size == (200, 100)
    assert np.abs(np.asarray(small, int) - np.asarray(photo.reduce(4))).max() < 5


def test_a_strip_is_trimmed_before_it_is_enlarged(monkeypatch):
    strip, sizes, resize = Image.new("RGB", (20_000, 1)), [], Image.Image.resize
    strip.paste("white", (9_990, 0, 10_010, 1))
    monkeypatch.setattr(
        Image.Image, "resize", lambda self, size, **k: sizes.append(size) or resize(self, size, **k)
    )
    assert image_transform(8, IMAGENET, "none")(strip).min() > 2 and sizes == [(256, 8)]


def test_a_name_cannot_steer_the_terminal(capsys):
    console.say("café\x1b[2J\r\udcff\u202e\n")
    console.warn("\x07")
    assert capsys.readouterr() == ("café\\x1b[2J\\r\\udcff\\u202e\n\n", "warning: \\x07\n")
