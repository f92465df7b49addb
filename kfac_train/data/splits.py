"""Which split a file's or a folder's name stands for, and the files that a run leaves out."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from kfac_train.runtime import console

SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval", "evaluation", "holdout", "heldout"),
    "test": ("test", "testing"),
}
# These words add nothing to a name, as in trainset.txt or train-00000-of-00004.parquet.
_FILLER = "set|data|split|part|shard|chunk|of"
_SPLIT_PATTERNS = {
    split: re.compile(f"({'|'.join(words)})({_FILLER})*") for split, words in SPLIT_WORDS.items()
}
NAMES_SHOWN = 20


class SplitName(NamedTuple):
    """The name `wiki.valid` has the splits {"val"} and the other words ("wiki",)."""

    splits: frozenset[str]
    other_words: tuple[str, ...]


def read_name(name: str) -> SplitName:
    splits, others = set(), []
    # Hugging Face ends a shard's name with a hash, whose letters are not words.
    name = re.sub(r"[0-9a-f]{16,}", " ", name)
    for word in re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        found = {split for split, pattern in _SPLIT_PATTERNS.items() if pattern.fullmatch(word)}
        splits |= found
        if not found and not re.fullmatch(_FILLER, word):
            others.append(word)
    return SplitName(frozenset(splits), tuple(others))


def is_named_as_test(path: Path) -> bool:
    return read_name(path.stem).splits == {"test"}


class LeftOut(defaultdict[str, list[str]]):
    """For each reason, the files that a run does not use."""

    def __init__(self) -> None:
        super().__init__(list)

    def add(self, reason: str, *paths: object) -> None:
        for path in paths:
            self[reason].append(str(path))

    def report(self) -> None:
        for reason, names in self.items():
            listed = console.some(names, NAMES_SHOWN)
            where = " (data.json in the run's folder lists all)" * (len(names) > NAMES_SHOWN)
            console.warn(f"not used, as {reason} ({len(names):,}): {listed}{where}")
