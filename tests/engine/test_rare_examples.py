"""KFACOptimizer notices a gradient that hangs on few examples, and counts those in full."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.curvature.capture.rare_examples import unevenness_of

FINDING = "A few examples hold most of the gradient"
LOSSES = {
    "sigmoid": (1, lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y)),
    "softmax": (2, lambda z, y: F.cross_entropy(z, y.long())),
}


def unevenness(grad, are_logits=1.0):
    return [float(own) for own in unevenness_of(grad, torch.tensor(are_logits))[:2]]


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_the_concentration_is_one_over_the_share_of_examples_that_hold_the_gradient(scale):
    sizes = torch.full((64,), 1e-6).index_fill(0, torch.arange(4), -1) * scale
    assert unevenness(sizes[None])[0] == pytest.approx(16, rel=1e-3)
    assert unevenness(torch.stack([sizes, -sizes], 1))[0] == pytest.approx(16, rel=1e-3)
    assert unevenness(scale * torch.randn(1, 20_000))[0] == pytest.approx(math.pi / 2, rel=0.03)


def test_examples_that_the_loss_ignores_make_no_other_rare():
    grad = torch.randn(6, 5)
    assert unevenness(F.pad(grad, (0, 0, 0, 58))) == pytest.approx(unevenness(grad))
    assert unevenness(torch.zeros(6, 5)) == [1, 1]


def test_a_new_classifier_s_offset_foretells_its_concentration():
    labels = F.one_hot((torch.arange(20_000) < 400).long())
    new, with_prior = 0.5 - labels, labels.float().mean(0) - labels
    assert unevenness(new)[1] == pytest.approx(unevenness(with_prior)[0], rel=0.02)
    assert unevenness(new, are_logits=0.0)[1] == 1


def test_neither_a_small_batch_of_one_label_nor_a_single_example_seems_rare():
    assert math.prod(unevenness(torch.full((1, 8), 0.5))) <= 2
    assert unevenness((torch.randn(100).softmax(0) - torch.eye(100)[3])[None]) == [1, 1]


def trained(kind, offset, batch, steps):
    """The loss beyond the true model's, as a share of a constant prediction's, and the report."""
    outputs, loss = LOSSES[kind]
    hidden = [nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(32, outputs))
    optimizer = KFACOptimizer(model, total_steps=steps)

    def chances(x):
        return (2 * x[:, 0] - offset).sigmoid()

    for x in torch.randn(steps, batch, 6):
        optimizer.zero_grad()
        loss(model(x), chances(x).bernoulli()).backward()
        optimizer.step()
    logits, true = model(x := torch.randn(20_000, 6)).detach(), chances(x)
    ours = (logits[:, -1] - logits[:, :-1].sum(1)).sigmoid()
    constant = true.mean().expand_as(true)
    ours, best, constant = (F.binary_cross_entropy(own, true) for own in (ours, true, constant))
    return (ours - best) / (constant - best), str(optimizer.report())


@pytest.mark.parametrize("kind", LOSSES)
def test_a_class_with_under_one_example_in_a_batch_is_learned(kind):
    excess, report = trained(kind, offset=6.5, batch=64, steps=400)
    assert excess < 0.15 and FINDING in report


@pytest.mark.parametrize("kind", LOSSES)
def test_a_rare_class_is_learned_from_batches_too_small_to_show_it(kind):
    excess, report = trained(kind, offset=4, batch=4, steps=1500)
    assert excess < 0.3 and FINDING.lower() in report.lower()


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize(("offset", "batch"), [(0, 32), (4, 2048)])
def test_a_class_with_many_examples_in_a_batch_is_not_rare(kind, offset, batch):
    excess, report = trained(kind, offset, batch, steps=100)
    assert excess < 0.15 and FINDING not in report
