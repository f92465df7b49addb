"""Finding the class folders and the splits of a folder of images."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from kfac_train.data.splits import LeftOut, read_name
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError, first_line

COMPRESSED = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".webp", ".avif", ".heic")
SUFFIXES = (*COMPRESSED, ".bmp", ".tif", ".tiff", ".ppm", ".pgm")
JUNK = ("__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini")


def _normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed.


def _visible(folder: Path, left_out: LeftOut | None = None) -> list[os.DirEntry[str]]:
    entries = []
    for entry in sorted(os.scandir(folder), key=lambda e: (_normal(e.name).casefold(), e.name)):
        if entry.name[0] != "." and entry.name.lower() not in JUNK:
            entries.append(entry)
        elif left_out is not None:
            left_out.add("they are hidden or system files", entry.path)
    return entries


def subfolders(folder: Path) -> list[Path]:
    try:
        return [Path(entry) for entry in _visible(folder) if os.path.isdir(entry)]
    except OSError:
        return []  # Listing its images will name the cause.


def _names_inside(folder: Path) -> set[str]:
    return {_normal(path.name) for path in subfolders(folder)}


def split_folders(
    root: Path, val_dir: Path | None, left_out: LeftOut
) -> tuple[Path, Path | None, list[Path]]:
    """The training folder, any validation folder, and the former's folders that are no class."""
    folders = subfolders(root)
    named = {
        split: [folder for folder in folders if read_name(folder.name).splits == {split}]
        for split in ("train", "val", "test")
    }
    # People photograph trains too, so a split also has to hold class folders.
    trains = [folder for folder in named["train"] if subfolders(folder)]
    held = named["val"] + named["test"]
    if trains and (held or len(folders) == 1):
        train = _only(trains, "--train-dir")
        val = val_dir or (_only(named["val"], "--val-dir") if named["val"] else None)
        used = {train.resolve(), val and val.resolve()}
        for entry in map(Path, _visible(root, left_out)):
            if entry.resolve() not in used:
                why = "test data" if entry in named["test"] else "outside the splits' folders"
                left_out.add(f"they are {why}", entry)
        return train, val, _inside(train, val)
    if named["train"] and held and len(folders) == len(named["train"] + held):
        flat = named["train"][0]
        raise UsageError(
            f"--train-dir {root} holds the splits {', '.join(f.name for f in folders)}, but {flat} "
            f"has no class folders: the layout must be as in {flat / '<class>' / '<image>.jpg'}"
        )
    for train in trains:
        classes = _names_inside(train)
        others = [folder for folder in folders if folder != train]
        # Siblings that hold the same folders, or that hold none, are unlike classes beside a class.
        if len(classes) > 1 and all(_names_inside(other) <= classes for other in others):
            raise UsageError(
                f"--train-dir {root}: {train.name} could be the training split, or one class "
                f"beside {console.some([other.name for other in others])}. Give --train-dir "
                f"{train} (and --val-dir), or rename it if it is a class"
            )
    names = {_normal(folder.name) for folder in folders}
    inner = [folder for folder in held if _names_inside(folder) & names]
    if not val_dir and (vals := [folder for folder in inner if folder in named["val"]]):
        val_dir = _only(vals, "--val-dir")
    apart = _inside(root, val_dir)
    unused = [folder for folder in inner if folder.resolve() not in apart]
    left_out.add("they hold another split of the classes", *unused)
    return root, val_dir, apart + [folder.resolve() for folder in unused]


def _inside(train: Path, val: Path | None) -> list[Path]:
    return [val.resolve()] if val and train.resolve() in val.resolve().parents else []


def _only(folders: list[Path], flag: str) -> Path:
    if len(folders) > 1:
        raise UsageError(f"{console.some(folders)} are named for one split: choose with {flag}")
    return folders[0]


def class_folders(
    root: Path, title: str, left_out: LeftOut, apart: Collection[Path] = ()
) -> dict[str, list[str]]:
    """The image files of each class. `title` names `root` in errors; `apart` is passed over."""
    found: dict[str, list[str]] = defaultdict(list)

    def leave_out(entry: os.DirEntry[str]) -> None:
        if entry.is_symlink() and not os.path.exists(entry):
            why = "they are links that lead nowhere"
        elif entry.name.lower().endswith(SUFFIXES):
            why = "they are images in no class folder"
        else:
            why = "they are not named as images"
        left_out.add(why, entry.path)

    def images_under(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
        if (real := folder.resolve()) in above:
            left_out.add("they link back to a folder above them", folder)
            return
        for entry in _visible(folder, left_out) if real not in apart else ():
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from images_under(Path(entry), (*above, real))
            elif entry.name.lower().endswith(SUFFIXES):
                yield entry.path
            else:
                leave_out(entry)

    try:
        entries = _visible(root, left_out)
        for entry in entries:
            if not os.path.isdir(entry):
                leave_out(entry)
            elif Path(entry).resolve() not in apart:
                found[_normal(entry.name)] += images_under(Path(entry), ())
    except OSError as error:
        raise UsageError(f"{title} {error.filename} cannot be read: {first_line(error)}") from None
    if not any(found.values()):
        loose = sum(entry.name.lower().endswith(SUFFIXES) for entry in entries)
        cause = "has no class folders with images"
        if loose:
            cause = f"holds {loose:,} images but no class folders, so they have no labels"
        raise UsageError(
            f"{title} {root} {cause}. The layout must be one folder for each class, as in "
            f"{root / '<class>' / '<image>.jpg'}"
        )
    left_out.add("they hold no images", *(root / name for name in found if not found[name]))
    return {name: found[name] for name in sorted(found) if found[name]}
