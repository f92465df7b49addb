"""Which files `--data` and `--val-data` name, and which split each belongs to."""

import glob
import os
import re
from pathlib import Path
from typing import NamedTuple

from kfac_train.data.splits import TEST_NAMES, TRAINING_NAMES, VALIDATION_NAMES
from kfac_train.data.text.tables import TABLE_SUFFIXES
from kfac_train.data.text.text_files import COMPRESSED_SUFFIXES, DataFile, format_suffix
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError

DATA_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".text", ".md", ".tokens", ".raw", ".bin", "")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?", re.I)
_NAMES = {"train": TRAINING_NAMES, "val": VALIDATION_NAMES, "test": TEST_NAMES}


class Splits(NamedTuple):
    train: list[DataFile]
    valid: list[DataFile]  # May be empty.


def _splits_in(name: str) -> set[str]:
    words = set(re.findall("[a-z]+", name.lower()))
    return {split for split, names in _NAMES.items() if words & set(names)}


def _under(folder: Path) -> list[Path]:
    """Its own files if they are a training split or one lone file, and else its folders' too."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        above = {place.resolve() for place in (here, *here.parents)}
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__")) and (here / name).resolve() not in above
        ]
        found += [here / name for name in names if not name.startswith((".", "~$"))]
        if here == folder:
            lone = len(found) == 1 and _looks_like_data(found[0])
            named = any("train" in _splits_in(path.name) for path in found)
            if named or (lone and not any(map(_splits_in, folders))):
                break
    return found


def _by_split(given: Path, flag: str) -> dict[str, list[Path]]:
    """Files under "train", "val", "test", "" if their names give no split, or "other"."""
    if given.exists() and not given.is_dir():
        return {"": [given]}
    paths = _under(given) if given.is_dir() else []
    if not given.exists():
        for match in map(Path, glob.glob(str(given), recursive=True)):
            paths += _under(match) if match.is_dir() else [match]
    if not (paths := sorted(set(paths))):
        pattern = "matches no file" if glob.has_magic(str(given)) else "does not exist"
        raise UsageError(f"{flag} {given} {'holds no file' if given.exists() else pattern}")
    root = given if given.is_dir() else Path(os.path.commonpath([path.parent for path in paths]))
    groups: dict[str, list[Path]] = {}
    for path in paths:
        # The file's own name decides, or else that of the nearest folder which has a say.
        named = next(filter(None, map(_splits_in, reversed(path.relative_to(root).parts))), set())
        if {"train", "val"} <= named:
            raise UsageError(f"{flag}: {path} is named for training and for validation: rename it")
        groups.setdefault(next((split for split in _NAMES if split in named), ""), []).append(path)
    for split in ("train", "val"):  # Such as trainset.txt, if no name has the word on its own.
        prefixed = [path for path in groups.get("", ()) if path.name.lower().startswith(split)]
        if prefixed and split not in groups:
            groups[split] = prefixed
            groups[""] = [path for path in groups[""] if path not in prefixed]
    for split, members in list(groups.items()):
        data = [path for path in members if _looks_like_data(path)]
        if data or (split == "" and len(paths) > 1 and given.is_dir()):
            groups[split] = data
            groups.setdefault("other", []).extend(sorted({*members} - {*data}))
    return {split: members for split, members in groups.items() if members}


def _looks_like_data(path: Path) -> bool:
    suffix = format_suffix(path)
    known = suffix in DATA_SUFFIXES or path.suffix.lower() in COMPRESSED_SUFFIXES
    return (known or suffix[1:].isdigit()) and not _ABOUT_THE_DATA.fullmatch(path.name)


def find_splits(path: Path, val_path: Path | None = None, encoding: str | None = None) -> Splits:
    """Each of the two is a file, a folder or a pattern."""
    groups = _by_split(path, "--data")
    named = {split: members for split, members in groups.items() if split != "other"}
    train = groups.get("train") or groups.get("")
    valid, flag = groups.get("val", []), "--data"
    if not train and len(named) == 1 and not (valid and path.is_dir()):
        train, valid = next(iter(named.values())), []
    if not train:
        raise UsageError(f"--data {path} has no train file: add train and valid files, or name one")
    found = [file for members in groups.values() for file in members]
    if val_path is not None:
        groups, flag = _by_split(val_path, "--val-data"), "--val-data"
        found += [file for members in groups.values() for file in members]
        valid = groups.get("val") or groups.get("") or groups.get("test") or groups.get("train", [])
        if not valid:
            raise UsageError(f"--val-data {val_path} holds no file of text, rows or tokens")
        held = {file.resolve() for file in valid}
        if rest := [file for file in train if file.resolve() not in held]:
            train = rest
        else:
            console.warn("--val-data is the training data, which flatters the score")
    used = {file.resolve() for file in (*train, *valid)}
    if unused := sorted({file for file in found if file.resolve() not in used}):
        console.warn(f"these files are not used: {console.some(unused)}")
    return Splits(
        [DataFile(f, encoding) for f in train], [DataFile(f, encoding, flag) for f in valid]
    )
