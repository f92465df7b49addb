"""Which split each file of `--data` and `--val-data` belongs to."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kfac_train.data import stored_splits
from kfac_train.data.splits import LeftOut, SplitName
from kfac_train.data.text.data_files import Found, data_files
from kfac_train.data.text.text_files import DataFile
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError

UNNAMED = ""
BESIDE_TRAIN_FILES = "other files are named as the training set (another --data adds one)"


class Splits(NamedTuple):
    train: list[DataFile]
    valid: list[DataFile]  # May be empty.


def _sure_names(files: Sequence[Found]) -> set[SplitName]:
    """The names that surely give a split, where the-great-train-robbery.txt does not.

    Those say nothing else (valid.txt), or have a counterpart that differs only in the split
    (wiki.train and wiki.valid, or wiki and wiki.valid), or are among files that all name one.
    """
    names = {name for file in files for name in file.names}
    variants = defaultdict(set)
    for name in names:
        variants[name.other_words].add(name.splits)
    named = {name for name in names if name.splits}
    plain = {name for name in named if not name.other_words}
    sure = plain | {name for name in named if len(variants[name.other_words]) > 1}
    if len(files) > 1 and all(named.intersection(file.names) for file in files):
        # Beside train.txt, my_val.txt is the validation set, but train_log.txt is not data.
        taken = {name.splits for name in plain}
        sure |= {name for name in named if name.splits not in taken}
    return sure


def _split_of(file: Found, sure: set[SplitName], flag: str) -> tuple[str, int]:
    """Its split, and how deep the first folder or file that names that split lies."""
    names = [name for name in file.names if name in sure]
    # Inside train/, only a name as plain as valid.txt can say otherwise.
    names = [name for name in names if not name.other_words] or names
    if not names:
        return UNNAMED, 0
    if len(names[-1].splits) > 1:
        if file.is_explicit:
            return UNNAMED, 0
        raise UsageError(
            f"{flag}: {file.path} is named for several splits. Name the files with --data and "
            "--val-data"
        )
    (split,) = names[-1].splits
    return split, next(
        n for n, name in enumerate(file.names) if name in sure and split in name.splits
    )


def _by_split(files: Sequence[Found], flag: str, left_out: LeftOut) -> dict[str, list[Found]]:
    sure = _sure_names(files)
    places = [_split_of(file, sure, flag) for file in files]
    depths: dict[tuple[Path, str], int] = {}
    for file, (split, depth) in zip(files, places):
        depths[file.source, split] = min(depth, depths.get((file.source, split), depth))
    groups = defaultdict(list)
    for file, (split, depth) in zip(files, places):
        if file.is_explicit or depth == depths[file.source, split] or split == "test":
            groups[split].append(file)
        else:
            left_out.add("files nearer the top are named for the same split", file.path)
    return groups


def _may_be(split: str, file: Found) -> bool:
    """Whether a name such as my_val or turing_test could be a split's as well as a title."""
    doubtful = (name.splits == {split} and len(name.other_words) == 1 for name in file.names)
    return not file.is_explicit and any(doubtful)


def _paths(files: Sequence[Found]) -> list[Path]:
    return [file.path for file in files]


def _from_data(
    data: Sequence[Path], has_val_data: bool, left_out: LeftOut
) -> tuple[list[Path], list[Path]]:
    files = data_files(data, "--data", left_out)
    groups = _by_split(files, "--data", left_out)
    if len(groups) == 1 and UNNAMED not in groups and not any(map(Path.is_dir, data)):
        return _paths(*groups.values()), []  # The user chose these, whatever they are called.
    unnamed, valid = groups[UNNAMED], groups["val"]
    if not (valid or has_val_data) and len(files) > 1:
        for file in unnamed:
            if _may_be("val", file):
                raise UsageError(
                    f"--data: {file.path} may or may not be the validation set. If it is, give "
                    f"--val-data {file.path}; if not, add --data {file.path}"
                )
    doubtful = {f.path for f in unnamed if _may_be("test", f) and len(unnamed) > 1}
    left_out.add("they may be test data (another --data trains on one)", *sorted(doubtful))
    left_out.add("they are named as test data", *_paths(groups["test"]))
    chosen = {*_paths(groups["train"])}
    # A file beside train.txt is often what the splits were cut from, so it is not added to them.
    has_train_files = {file.source for file in groups["train"]}
    for file in unnamed:
        if file.path in doubtful:
            continue
        if file.is_explicit or file.source not in has_train_files:
            chosen.add(file.path)
        else:
            left_out.add(BESIDE_TRAIN_FILES, file.path)
    if not chosen:
        raise UsageError(
            f"--data {console.some(data)} has no train file, only validation or test files: add "
            "one, or give --data the very file to train on"
        )
    return [file.path for file in files if file.path in chosen], _paths(valid)


def _from_val_data(val_data: Sequence[Path], left_out: LeftOut) -> list[Path]:
    valid = []
    for place in val_data:
        groups = _by_split(data_files([place], "--val-data", left_out), "--val-data", left_out)
        split = next(split for split in ("val", UNNAMED, "test", "train") if groups[split])
        valid += _paths(groups.pop(split))
        others = (file.path for files in groups.values() for file in files)
        left_out.add("--val-data has files that are named as the validation set", *others)
    return list({path.resolve(): path for path in valid}.values())


def find_splits(
    data: Sequence[Path],
    val_data: Sequence[Path] = (),
    encoding: str | None = None,
    left_out: LeftOut | None = None,
    split_version: int = 2,
) -> Splits:
    """Each path is a file, a folder or a pattern. `left_out` gains the files that are not used."""
    passed_over = LeftOut()
    train: list[Path] = []
    if split_version == 1 and len(data) == 1 and len(val_data) <= 1:
        train, valid = stored_splits.text_files(data[0], val_data[0] if val_data else None)
    if not train:
        train, valid = _from_data(data, bool(val_data), passed_over)
        if val_data:
            passed_over.add("--val-data takes their place", *valid)
            valid = _from_val_data(val_data, passed_over)
        held = {path.resolve() for path in valid}
        if not (train := [path for path in train if path.resolve() not in held]):
            raise UsageError(
                "--val-data names the training data itself, so its score would mean nothing. "
                "Give other files, or drop --val-data to hold a share out"
            )
    if left_out is not None:
        # --data and --val-data may cover the same files, and one may use what the other does not.
        accounted = {os.path.abspath(path) for path in (*train, *valid)}
        for reason, names in passed_over.items():
            for name in names:
                if os.path.abspath(name) not in accounted:
                    accounted.add(os.path.abspath(name))
                    left_out.add(reason, name)
    flag = "--val-data" if val_data else "--data"
    return Splits(
        [DataFile(path, encoding) for path in train],
        [DataFile(path, encoding, flag) for path in valid],
    )
