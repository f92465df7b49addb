"""Which of a folder's files are trained on, validated on, or named as left out."""

from pathlib import Path

import pytest

from kfac_train.data.splits import LeftOut
from kfac_train.data.text.shards import find_splits
from kfac_train.runtime.errors import UsageError


def found(files, data=".", val_data="", **settings):
    """The files' numbers on each side. Every other file must be named, or lie in what is."""
    paths = [Path(name) for name in files.split()]
    for path in paths:
        path.parent.mkdir(exist_ok=True, parents=True)
        path.touch()
    given = [list(map(Path, flag.split())) for flag in (data, val_data)]
    splits = find_splits(*given, left_out=(left_out := LeftOut()), **settings)
    sides = [sorted(paths.index(file.path) for file in side) for side in splits]
    named = {Path(name) for names in left_out.values() for name in names}
    for number, path in enumerate(paths) if data == "." and not settings else ():
        assert (number in sides[0] + sides[1]) != bool(named & {path, *path.parents})
    return sides


@pytest.mark.parametrize(
    ("files", "train", "valid"),
    [
        ("notes.txt books/a.txt books/b.txt", [0, 1, 2], []),
        ("sample.jsonl batches/0.jsonl batches/1.jsonl", [0, 1, 2], []),
        ("train.py train.log train/a.txt valid/b.txt", [2], [3]),
        ("train.py train.sh input.txt", [2], []),
        ("train_log.txt train/a.txt valid/b.txt", [1], [2]),
        ("train.txt valid/a.txt valid/b.txt", [0], [1, 2]),
        ("emma.txt valentine.txt trainspotting.txt testament.txt", [0, 1, 2, 3], []),
        ("emma.txt the-great-train-robbery.txt a_valid_point.txt", [0, 1, 2], []),
        ("train/night_test.txt train/a.txt valid/night_train.txt", [0, 1], [2]),
        ("wiki.train.tokens Wiki.Valid.tokens wiki.test.tokens", [0], [1]),
        ("wiki.train wiki.valid notes.txt", [0], [1]),
        ("corpus.txt corpus_val.txt", [0], [1]),
        ("corpus.txt my_test.txt", [0], []),
        ("train.bin val.bin input.txt prepare.py meta.pkl", [0], [1]),
        ("trainset.txt valset.txt", [0], [1]),
        ("TrainData.jsonl eval.jsonl", [0], [1]),
        ("train0.txt train1.txt val0.txt train.py old/train.txt", [0, 1], [2]),
        ("en/train.txt de/train.txt en/dev.txt", [0, 1], [2]),
        ("a.jsonl.gz b.jsonl README.md logo.png .git/HEAD", [0, 1], []),
        ("d/c4-train.0.json.gz d/c4-validation.0.json.gz README.md", [0], [1]),
        ("data/train-00000-of-00001-a09b74b3ef9c3b56.parquet data/test-0.parquet", [0], []),
        ("book.txt runs/a/metrics.jsonl runs/a/summary.json", [0], []),
        ("book.tex README.md", [0], []),
        ("train/a.py valid/b.py notes.txt", [0], [1]),
    ],
)
def test_a_folder(files, train, valid):
    assert found(files) == [train, valid]


@pytest.mark.parametrize(
    ("files", "data", "val_data", "train", "valid"),
    [
        ("a/train-0.txt a/val-0.txt b.txt", "a/*.txt", "", [0], [1]),
        ("s0.txt s1.txt s2.txt", "s*.txt", "s0.*", [1, 2], [0]),
        ("a/train.txt a/val.txt b/test.txt", "a", "b", [0], [2]),
        ("book[1].tex", "book[1].tex", "", [0], []),
        ("valid.txt", "valid.txt", "", [0], []),
        ("a.txt train.txt b/c.txt", "a.txt train.txt b a.txt", "", [0, 1, 2], []),
        ("train/a.txt valid/b.txt test.txt", "train valid test.txt", "", [0], [1]),
        ("a.txt b.txt c.txt", "a.txt", "b.txt c.txt", [0], [1, 2]),
        ("a.txt prince_val.txt", ". prince_val.txt", "", [0, 1], []),
        ("a.txt my_val.txt", ".", "my_val.txt", [0], [1]),
        ("a.txt test.txt", ".", "test.txt", [0], [1]),
    ],
)
def test_patterns_and_repeated_flags(files, data, val_data, train, valid):
    assert found(files, data, val_data) == [train, valid]


@pytest.mark.parametrize(
    ("files", "val_data", "words"),
    [
        ("a.txt my_val.txt", "", "may or may not.*--val-data my_val.txt"),
        ("a.py b.tex", "", "pattern"),
        ("README.md", "", "no file that is named as text"),
        ("valid.txt test.txt", "", "no train file"),
        ("train_val.txt a.txt", "", "several splits"),
        ("a.txt", "a.txt", "training data itself"),
    ],
)
def test_what_is_ambiguous_is_refused(files, val_data, words):
    with pytest.raises(UsageError, match=words):
        found(files, ".", val_data)


@pytest.mark.parametrize(
    ("files", "sides"),
    [("notes.txt books/a.txt", [[0], []]), ("emma.txt valentine.txt", [[0], [1]])],
)
def test_a_stored_run_keeps_its_files(files, sides):
    assert found(files, split_version=1) == sides
