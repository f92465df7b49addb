"""The files that runs of checkpoint formats 1 and 2 read, which they must keep when resumed.

Only `split_version` 1 comes here. Do not improve these rules: that would move a run's split.
"""

import glob
import os
import re
from pathlib import Path

from kfac_train.data.image_folders import subfolders
from kfac_train.data.text.text_files import COMPRESSED_SUFFIXES, format_suffix

_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
_SUFFIXES = r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|text|md|tokens|raw|bin|\d+)|"
_ABOUT_THE_DATA = r"(?i)(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?"


def image_folders(root: Path) -> tuple[Path, Path | None]:
    folders = {folder.name.lower(): folder for folder in subfolders(root)}
    train, val, test = (
        next((folders[name] for name in names if name in folders), None)
        for names in _NAMES.values()
    )
    if train and subfolders(train) and (val or test or folders.keys() <= {*_NAMES["train"]}):
        return train, val
    return root, None


def text_files(data: Path, val_data: Path | None) -> tuple[list[Path], list[Path]]:
    groups = _by_split(data)
    train, valid = groups.get("train") or groups.get("", []), groups.get("val", [])
    if not train and len(groups) == 1:
        train, valid = next(iter(groups.values())), []
    if val_data is not None:
        groups = _by_split(val_data)
        valid = next((groups[s] for s in ("val", "", "test", "train") if s in groups), [])
        held = {file.resolve() for file in valid}
        train = [file for file in train if file.resolve() not in held] or train
    return train, valid


def _splits_in(name: str) -> set[str]:
    words = set(re.findall("[a-z]+", name.lower()))
    return {split for split, names in _NAMES.items() if words & set(names)}


def _looks_like_data(path: Path) -> bool:
    known = re.fullmatch(_SUFFIXES, format_suffix(path))
    packed = path.suffix.lower() in COMPRESSED_SUFFIXES
    return bool(known or packed) and not re.fullmatch(_ABOUT_THE_DATA, path.name)


def _under(folder: Path) -> list[Path]:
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


def _by_split(given: Path) -> dict[str, list[Path]]:
    if given.exists() and not given.is_dir():
        return {"": [given]}
    matches = [given] if given.exists() else map(Path, glob.glob(str(given), recursive=True))
    paths = sorted({p for match in matches for p in (_under(match) if match.is_dir() else [match])})
    groups: dict[str, list[Path]] = {}
    root = given if given.is_dir() or not paths else os.path.commonpath([p.parent for p in paths])
    for path in paths:
        named = next(filter(None, map(_splits_in, reversed(path.relative_to(root).parts))), set())
        groups.setdefault(next((split for split in _NAMES if split in named), ""), []).append(path)
    for split in ("train", "val"):
        prefixed = [path for path in groups.get("", ()) if path.name.lower().startswith(split)]
        if prefixed and split not in groups:
            groups[split] = prefixed
            groups[""] = [path for path in groups[""] if path not in prefixed]
    for split, members in groups.items():
        data = [path for path in members if _looks_like_data(path)]
        if data or (split == "" and len(paths) > 1 and given.is_dir()):
            groups[split] = data
    return {split: members for split, members in groups.items() if members}
