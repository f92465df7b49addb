"""The readable images of class folders, each with its label and its hashes."""

import os
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kfac_train.data.digests import default_cache_dir, whole_file_keys
from kfac_train.data.identity import file_key, key_of
from kfac_train.data.image_files import (
    GreyRanges,
    UnreadableImageError,
    deep_pixels,
    is_deep,
    open_image,
    pixel_kind,
    usual_range,
)
from kfac_train.data.image_folders import COMPRESSED, class_folders
from kfac_train.data.splits import LeftOut
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError

# Up to this many, every image is decoded before training. Past it, only headers are read.
DECODE_UP_TO = 10_000
# The hold-out goes by a hash of this many bytes of a compressed file. Stored runs rely on it.
KEY_BYTES = 1 << 14
# Larger images are checked one at a time: each thread would keep the memory of one.
LARGE_PIXELS = 4_000_000


class Listing(NamedTuple):
    """Paths are one block of bytes: workers would each copy a list of millions of strings."""

    root: Path
    classes: list[str]
    names: bytes
    offsets: np.ndarray
    labels: np.ndarray
    keys: np.ndarray  # These decide each image's side of a hold-out.
    file_keys: np.ndarray  # These hash the whole file.
    pixel_keys: np.ndarray  # These hash the pixels if the image was decoded, and else the file.
    grey_ranges: GreyRanges

    def path(self, index: int) -> Path:
        return self.root / os.fsdecode(self.names[self.offsets[index] : self.offsets[index + 1]])


class _Facts(NamedTuple):
    key: int
    pixel_key: int | None
    grey: tuple[str, float, float] | None  # A deep image's kind of pixel, lowest and highest.


def _facts(path: Path, decode: bool, in_thread: bool) -> _Facts | None:
    """`None` if the image is too large to decode in a thread."""
    header = open_image(path, header_only=True)
    pixel_key, grey = None, None
    if (decode or is_deep(header)) and in_thread and header.width * header.height > LARGE_PIXELS:
        return None
    if is_deep(header):
        values = deep_pixels(path)
        pixel_key = key_of(values.shape, values)
        grey = pixel_kind(values), float(values.min()), float(values.max())
    elif decode:
        image = open_image(path, side=128)
        pixel_key = key_of(image.size, image.tobytes())
    budget = KEY_BYTES if path.name.lower().endswith(COMPRESSED) else None
    return _Facts(file_key(path, budget), pixel_key, grey)


def _inspect(paths: Sequence[str]) -> list[tuple[int, _Facts] | str]:
    """Each image's file key and facts, or why it is unreadable. Ranks share the work."""
    refusals = []

    def check(name: str, in_thread: bool = True) -> _Facts | str | None:
        try:
            return _facts(Path(name), len(paths) <= DECODE_UP_TO, in_thread)
        except UnreadableImageError as error:
            return str(error)
        except UsageError as error:
            refusals.append(str(error))
            return str(error)

    own: list[_Facts | str | None] = []
    mine = paths[distributed.rank() :: distributed.world_size()]
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(8) as pool:
        for start in range(0, len(mine), 256):
            some = [] if refusals else mine[start : start + 256]
            for name, result in zip(some, list(pool.map(check, some))):
                own.append(check(name, in_thread=False) if result is None else result)
    readable = [Path(name) for name, found in zip(mine, own) if isinstance(found, _Facts)]
    keys = iter(whole_file_keys(readable, default_cache_dir()))
    rows = [[next(keys), *found] if isinstance(found, _Facts) else found for found in own]
    shares = distributed.gather_json([refusals[:1], rows])
    if refusals := [refusal for refused, _ in shares for refusal in refused]:
        raise UsageError(refusals[0])
    results: list[tuple[int, _Facts] | str] = [""] * len(paths)
    for rank, (_, theirs) in enumerate(shares):
        results[rank :: len(shares)] = [
            row if isinstance(row, str) else (row[0], _Facts(*row[1:])) for row in theirs
        ]
    return results


def _grey_ranges(facts: Sequence[_Facts]) -> GreyRanges:
    ranges, greys = {}, [found.grey for found in facts if found.grey]
    for kind in sorted({grey[0] for grey in greys}):
        lows, highs = zip(*(grey[1:] for grey in greys if grey[0] == kind))
        ranges[kind] = usual_range(kind, min(lows), max(highs))
    return ranges


def list_images(
    root: Path,
    title: str,
    left_out: LeftOut,
    classes: Sequence[str] | None = None,
    apart: Collection[Path] = (),
) -> Listing:
    """The readable images under `root`, but not under `apart`. Given `classes`, labels follow."""
    folders = class_folders(root, title, left_out, apart)
    numbers = {name: n for n, name in enumerate(folders if classes is None else classes)}
    if unknown := [name for name in folders if name not in numbers]:
        raise UsageError(
            f"{title} {root} has folders that are no class of the training folder: "
            f"{console.some(unknown)}. Sort its images into {console.some(list(numbers))}"
        )
    paths = [path for inside in folders.values() for path in inside]
    labels = np.repeat([numbers[name] for name in folders], [len(p) for p in folders.values()])
    results = _inspect(paths)
    problems = [result for result in results if isinstance(result, str)]
    left_out.add("they cannot be decoded", *problems)
    kept = {index: found for index, found in enumerate(results) if not isinstance(found, str)}
    if not kept:
        raise UsageError(f"{title} {root} has no readable image: {problems[0]}")
    labels = labels[list(kept)]
    present = set(labels.tolist())
    if lost := [name for name in folders if numbers[name] not in present]:
        console.warn(f"{title} {root}: these classes have no readable image: {console.some(lost)}")
    names = [os.fsencode(os.path.relpath(paths[index], root)) for index in kept]
    hashes = [(facts.key, whole, facts.pixel_key or whole) for whole, facts in kept.values()]
    keys, file_keys, pixel_keys = np.array(hashes, np.uint64).T.copy()
    return Listing(
        root,
        list(numbers),
        b"".join(names),
        np.cumsum([0, *map(len, names)]),
        labels,
        keys,
        file_keys,
        pixel_keys,
        _grey_ranges([facts for _, facts in kept.values()]),
    )
