"""Finding the images in class folders, as such folders really are."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kfac_train.data.identity import file_key
from kfac_train.data.image_files import UnreadableImageError, is_deep, open_image
from kfac_train.data.splits import TEST_NAMES, TRAINING_NAMES, VALIDATION_NAMES
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError, first_line

COMPRESSED = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".avif", ".heic")
SUFFIXES = (*COMPRESSED, ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
JUNK = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")
# Up to this many, every image is decoded before training. Past it, only headers are read.
DECODE_UP_TO = 10_000
# An edit changes a compressed file's size or its later bytes, so samples of it are enough.
KEY_BYTES = 1 << 14
# Larger images are checked one at a time: each thread would keep the memory of one.
LARGE_PIXELS = 4_000_000
NAMES_SHOWN = 20


class Listing(NamedTuple):
    """Paths are one block of bytes: workers would each copy a list of millions of strings."""

    root: Path
    classes: list[str]
    names: bytes
    offsets: np.ndarray
    labels: np.ndarray
    keys: np.ndarray
    deep: int  # How many have more than 8 bits.

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.names[self.offsets[index] : self.offsets[index + 1]])


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed.


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    entries = [e for e in os.scandir(folder) if e.name[0] != "." and e.name.lower() not in JUNK]
    return sorted(entries, key=lambda entry: (_normal(entry.name).casefold(), entry.name))


def split_folders(root: Path) -> tuple[Path, Path | None] | None:
    """The training and validation folders, if `root` is their parent and holds no classes."""
    try:
        folders = {e.name.lower(): Path(e) for e in _visible(root) if e.is_dir()}
        train, val = (
            next((folders[name] for name in names if name in folders), None)
            for names in (TRAINING_NAMES, VALIDATION_NAMES)
        )
        nested = train is not None and any(entry.is_dir() for entry in _visible(train))
    except OSError:
        return None  # Listing it will name the cause.
    only_splits = folders.keys() <= {*TRAINING_NAMES, *VALIDATION_NAMES, *TEST_NAMES}
    # A train is also a thing that people photograph, so that name alone proves nothing.
    if train and nested and (only_splits or val or folders.keys() & TEST_NAMES):
        if unused := [path.name for path in folders.values() if path not in (train, val)]:
            console.warn(f"--train-dir {root}: these folders are not used: {console.some(unused)}")
        return train, val
    if train and only_splits and len(folders) > 1:
        raise UsageError(
            f"--train-dir {root} holds the splits {', '.join(folders)}, but {train} has no class "
            f"folders: the layout must be as in {train / '<class>' / '<image>.jpg'}"
        )
    return None


def _class_folders(root: Path, flag: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    left_out: dict[str, list[str]] = defaultdict(list)

    def leave_out(entry: os.DirEntry[str]) -> None:
        if entry.is_symlink() and not os.path.exists(entry):
            why = "links that lead nowhere"
        elif entry.name.lower().endswith(SUFFIXES):
            why = "images in no class folder"
        else:
            why = "files that are not named as images"
        left_out[why].append(os.path.relpath(entry, root))

    def images_under(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
        if (real := folder.resolve()) in above:  # A link back up.
            return
        for entry in _visible(folder):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from images_under(Path(entry), (*above, real))
            elif entry.name.lower().endswith(SUFFIXES):
                yield entry.path
            else:
                leave_out(entry)

    try:
        for entry in _visible(root):
            if os.path.isdir(entry):
                found[_normal(entry.name)] += images_under(Path(entry), ())
            else:
                leave_out(entry)
    except OSError as error:
        raise UsageError(f"{flag} {error.filename} cannot be read: {first_line(error)}") from None
    if empty := [name for name, paths in found.items() if not paths]:
        left_out["folders that have no images"] = empty
    for why, names in left_out.items():
        console.warn(f"{flag}: left out, as {why} ({len(names):,}): {console.some(names)}")
    if not any(found.values()):
        raise UsageError(
            f"{flag} {root} has no class folders with images: the layout must be one folder per "
            f"class, as in {root / '<class>' / '<image>.jpg'}"
        )
    return {name: found[name] for name in sorted(found) if found[name]}


def _inspect(paths: Sequence[str]) -> tuple[list[int | str], int]:
    """Each image's key, or why it is unreadable; and how many are deep. Ranks share the work."""
    refusals, deep = [], []

    def check(name: str, in_thread: bool = True) -> int | str | None:
        path = Path(name)
        try:
            header = open_image(path, header_only=True)
            if len(paths) <= DECODE_UP_TO:
                if in_thread and header.width * header.height > LARGE_PIXELS:
                    return None
                open_image(path, side=64)
        except UnreadableImageError as error:
            return str(error)
        except UsageError as error:
            refusals.append(str(error))
            return str(error)
        if is_deep(header):
            deep.append(name)
        return file_key(path, KEY_BYTES if name.lower().endswith(COMPRESSED) else None)

    own: list[int | str | None] = []
    mine = paths[distributed.rank() :: distributed.world_size()]
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(8) as pool:
        for start in range(0, len(mine), 256):
            some = [] if refusals else mine[start : start + 256]
            for name, result in zip(some, list(pool.map(check, some))):
                own.append(check(name, in_thread=False) if result is None else result)
    shares = distributed.gather_json([refusals[:1], own, len(deep)])
    if refusals := [refusal for refused, _, _ in shares for refusal in refused]:
        raise UsageError(refusals[0])
    results: list[int | str] = [0] * len(paths)
    for rank, (_, theirs, _) in enumerate(shares):
        results[rank :: len(shares)] = theirs
    return results, sum(count for _, _, count in shares)


def list_images(root: Path, flag: str, classes: Sequence[str] | None = None) -> Listing:
    """The readable images under `root`. Given `classes`, labels follow those."""
    folders = _class_folders(root, flag)
    numbers = {name: n for n, name in enumerate(folders if classes is None else classes)}
    if unknown := [name for name in folders if name not in numbers]:
        raise UsageError(
            f"{flag} {root} has classes that the training folder lacks: {console.some(unknown)}. "
            "Rename or remove them"
        )
    paths = [path for inside in folders.values() for path in inside]
    labels = np.repeat([numbers[name] for name in folders], [len(p) for p in folders.values()])
    results, deep = _inspect(paths)
    if problems := [result for result in results if isinstance(result, str)]:
        for why in problems[:NAMES_SHOWN]:
            console.warn(why)
        console.warn(f"{flag}: {len(problems):,} unreadable images are left out")
    kept = [index for index, result in enumerate(results) if isinstance(result, int)]
    if not kept:
        raise UsageError(f"{flag} {root} has no readable image")
    present = set(labels[kept].tolist())
    if lost := [name for name in folders if numbers[name] not in present]:
        console.warn(f"{flag}: these classes have no readable image: {console.some(lost)}")
    names = [os.fsencode(os.path.relpath(paths[index], root)) for index in kept]
    offsets = np.cumsum([0, *map(len, names)])
    keys = np.array([results[index] for index in kept], np.uint64)
    return Listing(root, list(numbers), b"".join(names), offsets, labels[kept], keys, deep)
