"""KFACOptimizer notices data that is sorted by class, and does not chase the present class."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.curvature.capture.rare_examples import unevenness_of
from kfac_train.optimizer.scales import Scales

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


def one_call_for_each_class(model):
    labels = [torch.full((16,), label) for label in range(4)]
    return sum(F.cross_entropy(model(0.1 * (torch.randn(16, 4) + own[0])), own) for own in labels)


def frames_of_shuffled_clips(model):
    labels = torch.randint(4, (16, 1)).expand(-1, 64)
    return F.cross_entropy(model(0.1 * (torch.randn(16, 64, 4) + labels[..., None])).mT, labels)


def regression_with_drifting_offsets(model):
    inputs = torch.randn(32, 4)
    return F.mse_loss(model(inputs), inputs[:, :1] + 9 * torch.randn(()))


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [(one_call_for_each_class, 4), (frames_of_shuffled_clips, 4)]
    + [(regression_with_drifting_offsets, 1)],
)
def test_balanced_steps_with_uniform_parts_never_count_as_sorted(loss, outputs):
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, outputs))
    optimizer = KFACOptimizer(model, total_steps=60, update_freq=2)
    for _ in range(60):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        assert Scales(*optimizer.state[model[0].weight]["scales"]).is_sorted == 0
