import random
from collections import UserDict
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from kfac_train.data.examples import DatasetExamples, Request, hold_out, without_copies
from kfac_train.data.identity import file_key, key_of
from kfac_train.data.tensor_images import LabelledImages, Normalisation, TensorImages
from kfac_train.training.fingerprints import changes


def as_images(numbers):
    pixels = torch.tensor(numbers).view(-1, 1).view(torch.uint8)[:, :6].reshape(-1, 2, 1, 3)
    images = LabelledImages(pixels, torch.tensor(numbers))
    return TensorImages(images, Normalisation((0,) * 3, (1,) * 3), torch.device("cpu"))


def as_items(numbers):
    return DatasetExamples([({"x": torch.tensor([n / 2]), "name": str(n)}, n) for n in numbers])


def members(part):
    return set(part.load(Request(list(range(len(part)))))[1].tolist())


@pytest.mark.parametrize("build", [as_images, as_items])
@given(st.lists(st.integers(0, 120), max_size=30), st.integers(0, 99), st.floats(0.25, 0.6))
def test_an_examples_side_depends_on_that_example_alone(build, added, seed, share):
    before = list(range(60))
    after = random.Random(seed).sample(before, 45) + added
    (train, held), (new_train, new_held) = (
        map(members, hold_out(build(numbers), share, "content")) for numbers in (before, after)
    )
    assert not (train & new_held or held & new_train or new_train & new_held)
    assert new_train | new_held == set(after)


def test_about_the_share_is_held_out_and_again_from_the_rest():
    rest, held = hold_out(as_images(range(4000)), 0.2, "content")
    assert len(held) == pytest.approx(800, rel=0.1)
    assert len(hold_out(rest, 0.1, "content")[1]) == pytest.approx(320, rel=0.2)


@pytest.mark.parametrize("share", [1e-9, 1 - 1e-9])
def test_no_side_is_left_empty(share, capsys):
    assert sorted(map(len, hold_out(as_items([1, 2, 3] * 2), share, "content"))) == [2, 4]
    assert "set empty, so one example" in capsys.readouterr().err


class Noisy(list):
    def __getitem__(self, index):
        return self.noise(), index


def test_augmentation_does_not_move_examples_between_runs(capsys):
    for noise, by_position in ((lambda: torch.rand(()), False), (random.random, True)):
        (data := Noisy(range(50))).noise = noise
        first, second = (hold_out(DatasetExamples(data), 0.2, "content")[1] for _ in range(2))
        assert members(first) == members(second) and first.fingerprint() == second.fingerprint()
        assert ("by position" in capsys.readouterr().err) == by_position


@pytest.mark.parametrize(
    "build", [as_images, as_items, lambda n: DatasetExamples(TensorDataset(torch.tensor(n)))]
)
def test_a_fingerprint_follows_the_content(build):
    versions = [[1, 2, 3], [1, 2, 4], [1, 3, 2], [1, 2, 3, 3], [1, 2, 3]]
    assert len({build(numbers).fingerprint() for numbers in versions}) == 4


def test_one_changed_example_among_many_is_named():
    before, after = as_items(range(999)), as_items([0, -1, *range(2, 999)])
    assert changes({"data": before.fingerprint()}, {"data": after.fingerprint()})
    stored = before.fingerprint()[:-16]  # A stored run has only the sampled part.
    assert not changes({"data": stored}, {"data": before.fingerprint()})


@pytest.mark.parametrize("build", [as_images, as_items])
def test_copies_of_training_examples_are_not_scored(build, capsys):
    train = build([1, 2, 3, 4])
    assert members(without_copies(build([3, 4, 5, 6, 7]), train)) == {5, 6, 7}
    assert "2 of 5" in capsys.readouterr().err
    assert without_copies(build([2, 1]), train) is None


@given(
    st.integers(0, 6), st.integers(1, 7), st.sampled_from([torch.bool, torch.bfloat16, torch.long])
)
def test_a_key_does_not_depend_on_a_tensors_layout(count, step, dtype):
    strided = torch.arange(count).to(dtype)[::step]
    packed = torch.tensor(strided.tolist(), dtype=dtype)
    assert key_of(UserDict(x=strided)) == key_of(UserDict(x=packed)) != key_of(UserDict(x=[9]))


def test_a_large_files_key_follows_its_size_and_both_ends():
    keys = set()
    for content in (bytes(9999), bytes(10_000), b"x" + bytes(9999), bytes(9999) + b"x"):
        Path("file").write_bytes(content)
        keys.add(file_key(Path("file"), 160))
    assert len(keys) == 4


def test_batches_are_pinned_once_a_card_is_in_use(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: -tensor)
    for in_use, expected in ((False, 2), (True, -2)):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda in_use=in_use: in_use)
        assert next(as_items([1, 2]).batches([Request([1])]))[1] == expected
