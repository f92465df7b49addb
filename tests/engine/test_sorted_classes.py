"""KFACOptimizer notices data that is sorted by class, and does not chase the present class."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.curvature.capture.rare_examples import unevenness_of

FINDING = "sorted by class"


def sole_class(labels, outputs):
    logits = torch.randn(len(labels), outputs, requires_grad=True)
    loss = F.cross_entropy(F.pad(logits, (int(outputs == 1), 0)), torch.tensor(labels))
    [grad] = torch.autograd.grad(loss, logits)
    return unevenness_of(grad if outputs > 1 else grad.T, torch.tensor(1.0)).sole_class.item()


@pytest.mark.parametrize("outputs", [1, 2, 5])
def test_a_batch_has_a_sole_class_only_if_enough_examples_all_share_it(outputs):
    assert [sole_class([label] * 8, outputs) for label in (0, 1)] == [1, 2]
    assert sole_class([1] * 8 + [-100] * 8, outputs) == 2
    assert sole_class([1] * 15 + [0], outputs) == sole_class([1] * 7, outputs) == 0


def trained(labels, classes, batch=16):
    """The loss on balanced classes over that of a uniform guess, and the report."""
    centres = torch.randn(classes, 12)
    model = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, classes))
    optimizer = KFACOptimizer(model, total_steps=len(labels) // batch)

    def loss(own):
        return F.cross_entropy(model(centres[own] + 2 * torch.randn(len(own), 12)), own)

    for own in labels.split(batch):
        optimizer.zero_grad()
        loss(own).backward()
        optimizer.step()
    return loss(torch.arange(2000) % classes).item() / math.log(classes), str(optimizer.report())


def test_one_pass_over_sorted_classes_ends_better_than_a_guess():
    share, report = trained(torch.arange(8).repeat_interleave(400), classes=8)
    assert share < 1 and FINDING in report and "too small" not in report


@pytest.mark.parametrize("odds", [[1.0, 1.0], [1.0] * 8, [100.0, 1.0], [300.0, 1.0, 1.0]])
def test_shuffled_data_does_not_seem_sorted_however_rare_its_classes(odds):
    labels = torch.tensor(odds).multinomial(1600, replacement=True)
    assert FINDING not in trained(labels, len(odds))[1]


def test_the_finding_fades_once_the_data_is_shuffled():
    labels = torch.cat([torch.arange(4).repeat_interleave(160), torch.randint(4, (2560,))])
    share, report = trained(labels, classes=4)
    assert share < 0.7 and FINDING not in report
