"""Finding and opening the images in class folders, as such folders really are."""

import os
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError, first_line

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
)
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MAX_PIXELS = 80_000_000
# Up to this many, every image is decoded before training. Past it, only headers are read.
DECODE_UP_TO = 10_000
NAMES_SHOWN = 20


class UnreadableImageError(Exception):
    pass


class Listing(NamedTuple):
    """Paths are one block of bytes: workers would each copy a list of millions of strings."""

    root: Path
    classes: list[str]
    names: bytes
    offsets: np.ndarray
    labels: np.ndarray

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.names[self.offsets[index] : self.offsets[index + 1]])


def open_image(path: Path, *, header_only: bool = False) -> Image.Image:
    """The image upright and in RGB, with anything transparent on white."""
    too_large = UsageError(f"{path} has over {MAX_PIXELS:,} pixels: shrink it or remove it")
    Image.init()
    try:
        with Image.open(path, formats=[f for f in FORMATS if f in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            return image if header_only else _as_rgb(ImageOps.exif_transpose(image))
    except (Image.DecompressionBombError, UsageError):
        raise too_large from None
    except Exception as error:  # Damaged bytes can raise anything from a decoder.
        raise UnreadableImageError(f"{path} is unreadable ({first_line(error)})") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey and not scale it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed.


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    junk = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
    entries = [e for e in os.scandir(folder) if not e.name.startswith(".") and e.name not in junk]
    return sorted(entries, key=lambda entry: (_normal(entry.name).casefold(), entry.name))


def _images_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # A link back up.
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images_under(Path(entry.path), (*above, real))
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry.path


def _class_folders(root: Path, flag: str) -> dict[str, list[str]]:
    try:
        found = {
            _normal(e.name): list(_images_under(Path(e))) for e in _visible(root) if e.is_dir()
        }
    except OSError as error:
        raise UsageError(f"{flag} {error.filename} cannot be read: {first_line(error)}") from None
    if not any(found.values()):
        raise UsageError(
            f"{flag} {root} has no class folders with images: the layout must be one folder per "
            f"class, as in {root / '<class>' / '<image>.jpg'}"
        )
    for name in (name for name, paths in found.items() if not paths):
        console.warn(f"{flag}: the folder {name!r} has no images, and is left out")
    if loose := sum(e.is_file() and e.name.lower().endswith(SUFFIXES) for e in _visible(root)):
        console.warn(f"{flag}: {loose} images are in no class folder, and are left out")
    return {name: found[name] for name in sorted(found) if found[name]}


def _problems(paths: Sequence[str]) -> dict[str, str]:
    """Why each unreadable image is so. The ranks share the work of opening them."""
    refusals = []

    def check(path: str) -> str | None:
        try:
            open_image(Path(path), header_only=len(paths) > DECODE_UP_TO)
        except UnreadableImageError as error:
            return str(error)
        except UsageError as error:
            refusals.append(str(error))
        return None

    problems: dict[str, str] = {}
    mine = paths[distributed.rank() :: distributed.world_size()]
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(8) as pool:
        for start in range(0, len(mine), 1024):
            some = mine[start : start + 1024]
            problems |= {path: why for path, why in zip(some, pool.map(check, some)) if why}
    for refused, found in distributed.gather_json([refusals, problems]):
        if refused:
            raise UsageError(refused[0])
        problems |= found
    return problems


def list_images(root: Path, flag: str, classes: Sequence[str] | None = None) -> Listing:
    """The readable images under `root`. Given `classes`, labels follow those."""
    folders = _class_folders(root, flag)
    classes = list(folders if classes is None else classes)
    if unknown := [name for name in folders if name not in classes]:
        raise UsageError(
            f"{flag} {root} has classes that the training folder lacks: "
            f"{', '.join(unknown[:NAMES_SHOWN])}. Rename or remove them"
        )
    problems = _problems([path for paths in folders.values() for path in paths])
    for why in list(problems.values())[:NAMES_SHOWN]:
        console.warn(why)
    if problems:
        console.warn(f"{flag}: {len(problems)} unreadable images are left out")
    names: list[bytes] = []
    labels: list[int] = []
    for name, paths in folders.items():
        names += [os.fsencode(os.path.relpath(p, root)) for p in paths if p not in problems]
        labels += [classes.index(name)] * (len(names) - len(labels))
    if not names:
        raise UsageError(f"{flag} {root} has no readable image")
    offsets = np.cumsum([0, *map(len, names)])
    return Listing(root, classes, b"".join(names), offsets, np.array(labels))
