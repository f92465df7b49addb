"""Opening an image, in whichever form it was saved."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from kfac_train.runtime.errors import UsageError, first_line

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MAX_PIXELS = 80_000_000


class UnreadableImageError(Exception):
    pass


def open_image(path: Path, *, header_only: bool = False, side: int | None = None) -> Image.Image:
    """The image upright and in RGB, with anything transparent on white.

    Given `side`, it is shrunk by the whole factor that leaves its short side at least that long.
    """
    too_large = UsageError(f"{path} has over {MAX_PIXELS:,} pixels: shrink it or remove it")
    Image.init()
    try:
        with Image.open(path, formats=[f for f in FORMATS if f in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if header_only:
                return image
            if side:
                image.draft(None, (side, side))  # JPEG then decodes at a half, a quarter or less.
            return _decoded(image, side)
    except (Image.DecompressionBombError, UsageError):
        raise too_large from None
    except Exception as error:  # Damaged bytes can raise anything from a decoder.
        raise UnreadableImageError(f"{path} is unreadable ({first_line(error)})") from None


def is_deep(image: Image.Image) -> bool:
    """Whether it is grey with more than 8 bits, which Pillow would clip and not scale."""
    return image.mode.startswith(("I", "F"))


def _decoded(image: Image.Image, side: int | None) -> Image.Image:
    deep_colour = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
    deep_colour &= image.format in ("PNG", "TIFF") and not is_deep(image)
    ImageOps.exif_transpose(image, in_place=True)
    if is_deep(image):
        image = Image.fromarray(_to_8_bits(np.asarray(image)))
    wanted = "RGBA" if image.has_transparency_data else "RGB"
    image = image if image.mode == wanted else image.convert(wanted)
    image = image.reduce(max(1, min(image.size) // side)) if side else image.copy()
    if deep_colour and np.asarray(image)[..., :3].max() < 16:
        raise ValueError("it is colour that uses at most 12 of 16 bits: save it with 8 bits")
    if wanted == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def _to_8_bits(values: np.ndarray) -> np.ndarray:
    """Scale from the narrowest usual range that holds the values, or else from their own."""
    whole = values.dtype.kind != "f"
    if not (whole or np.isfinite(values).all()):
        raise ValueError("some of its pixels are not finite numbers")
    low, high = float(values.min()), float(values.max())
    if whole and low >= 0 and high < 1 << 16:
        bits = next(bits for bits in (8, 12, 16) if high < 1 << bits)
        return (values >> (bits - 8)).astype(np.uint8)
    if low >= 0 and high <= 1:
        high = 1
    elif low >= 0 and 16 <= high <= 255:
        high = 255
    low = min(low, 0)
    scaled = values.astype(np.float32)
    scaled -= low
    scaled *= 255 / (high - low or 1)
    return scaled.round(out=scaled).astype(np.uint8)
