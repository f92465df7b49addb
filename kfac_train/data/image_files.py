"""Opening an image, in whichever form it was saved."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kfac_train.runtime.errors import UsageError, first_line

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MAX_PIXELS = 80_000_000
# For deep grey images with "integer" or "float" pixels, the values of black and of white.
GreyRanges = dict[str, list[float]]


class UnreadableImageError(Exception):
    pass


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = UsageError(f"{path} has over {MAX_PIXELS:,} pixels: shrink it or remove it")
    Image.init()
    try:
        with Image.open(path, formats=[f for f in FORMATS if f in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except (Image.DecompressionBombError, UsageError):
        raise too_large from None
    except Exception as error:  # Damaged bytes can raise anything from a decoder.
        raise UnreadableImageError(f"{path} is unreadable ({first_line(error)})") from None


def open_image(
    path: Path,
    *,
    header_only: bool = False,
    side: int | None = None,
    grey_ranges: GreyRanges | None = None,
) -> Image.Image:
    """The image upright and in RGB, with anything transparent on white.

    Given `side`, it is shrunk by the whole factor that leaves its short side at least that long.
    Grey of more than 8 bits is scaled by the data set's `grey_ranges`, or else by its own range.
    """
    with _opened(path) as image:
        if header_only:
            return image
        if side:
            image.draft(None, (side, side))  # JPEG then decodes at a half, a quarter or less.
        return _decoded(image, side, grey_ranges or {})


def deep_pixels(path: Path) -> np.ndarray:
    """The unscaled values of a grey image of more than 8 bits."""
    with _opened(path) as image:
        return _finite(np.asarray(image))


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey with more than 8 bits, which Pillow would clip and not scale."""
    return image.mode.startswith(("I", "F"))


def _decoded(image: Image.Image, side: int | None, grey_ranges: GreyRanges) -> Image.Image:
    deep_colour = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    deep_colour &= image.format in ("PNG", "TIFF") and not is_deep(image)
    ImageOps.exif_transpose(image, in_place=True)
    if is_deep(image):
        image = Image.fromarray(_to_8_bits(_finite(np.asarray(image)), grey_ranges))
    wanted = "RGBA" if image.has_transparency_data else "RGB"
    image = image if image.mode == wanted else image.convert(wanted)
    image = image.reduce(max(1, min(image.size) // side)) if side else image.copy()
    if deep_colour and np.asarray(image)[..., :3].max() < 16:
        raise ValueError("it is colour that uses at most 12 of 16 bits: save it with 8 bits")
    if wanted == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are not finite numbers")
    return values


def pixel_kind(values: np.ndarray) -> str:
    return "float" if values.dtype.kind == "f" else "integer"


def usual_range(kind: str, low: float, high: float) -> list[float]:
    """The narrowest of the usual ranges that holds these values, or else their own."""
    if low >= 0 and kind == "integer" and high < 1 << 16:
        high = next(top for top in (255, 4095, 65535) if high <= top)
    elif low >= 0 and high <= 1:
        high = 1
    elif low >= 0 and 16 <= high <= 255:
        high = 255
    return [min(low, 0), high]


def _to_8_bits(values: np.ndarray, grey_ranges: GreyRanges) -> np.ndarray:
    kind = pixel_kind(values)
    low, high = grey_ranges.get(kind) or usual_range(kind, float(values.min()), float(values.max()))
    scaled = values.astype(np.float32)
    if kind == "integer" and low == 0 and high in (4095, 65535):
        scaled //= (high + 1) / 256  # Dropping the low bits undoes either way of adding them.
    else:
        scaled -= low
        scaled *= 255 / (high - low or 1)
    return scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
