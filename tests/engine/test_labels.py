"""The labels that are read from a gradient are those that torch's losses were given."""

import pytest
import torch
from torch.nn import functional as F

from kfac_train.optimizer.labels import agreements, labels_of


def read(criterion, outputs, dtype=torch.float32):
    logits = (0.3 * torch.randn(40, outputs, dtype=dtype)).requires_grad_()
    [grad] = torch.autograd.grad(criterion(logits), logits)
    return labels_of(grad, 40, torch.arange(40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [2, 10, 500])
def test_a_cross_entropy_shows_its_classes_and_no_ignored_one(classes, dtype):
    targets = torch.randint(classes, (40,))
    targets[::7] = -1
    found = read(lambda z: F.cross_entropy(z, targets, ignore_index=-1), classes, dtype)
    assert torch.equal(found, targets + 1)


def test_a_lone_logit_shows_its_class_unless_it_is_only_compared():
    targets = (torch.arange(40) % 3 == 0).float()
    found = read(lambda z: F.binary_cross_entropy_with_logits(z[:, 0], targets), 1)
    assert torch.equal(found, targets.long() + 1)
    assert not read(lambda z: F.softplus(z[::2] - z[1::2]).mean(), 1).any()


def test_several_labels_agree_where_all_are_equal_and_never_conflict():
    targets = torch.tensor([[0, 1, 1, 0, 0], [1, 1, 0, 0, 0], [0] * 5])[torch.randint(3, (40,))]
    found = read(lambda z: F.binary_cross_entropy_with_logits(z, targets.float()), 5).float()
    assert torch.equal(agreements(found, found), (targets[:, None] == targets).all(2).float())


@pytest.mark.parametrize("shape", [(), (8,), (8, 3, 5), (24, 5)])
def test_an_output_without_a_row_for_each_example_has_no_labels(shape):
    assert labels_of(torch.randn(shape), 8, torch.arange(4)).tolist() == [0] * 4


def test_only_classes_conflict_and_unknown_labels_agree_with_nothing():
    labels = torch.tensor([0.0, 1, 2, -1])
    expected = [[0, 0, 0, 0], [0, 1, -1, 0], [0, -1, 1, 0], [0, 0, 0, 1]]
    assert agreements(labels, labels).tolist() == expected
