"""Columns that were not standardised are learned too, also from a small table."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer.factors import DenseFactor, Omission
from kfac_train.optimizer.overfitting import breadth
from kfac_train.optimizer.scales import SCALE_COUNT, Scales


def test_without_whitening_a_root_still_evens_out_units_but_ignores_correlations():
    factor = torch.tensor([[[1.9, 0.4], [0.4, 0.1]]])
    roots = [
        DenseFactor(2).root({"factor": factor}, factor, 2, Omission(torch.ones(1), keeps), False)
        for keeps in (True, False)
    ]
    assert torch.allclose(roots[0][0], torch.tensor([2.093, 0.113]).pow(-0.25).diag())
    assert torch.equal(roots[1][0], torch.eye(2))


@pytest.mark.parametrize(("ranks", "expected"), [([0, 0], 1), ([1, 9], 1), ([1, 1.5], 0.3)])
def test_one_narrow_layer_does_not_make_a_model_narrow(ranks, expected):
    scales = Scales(*torch.zeros(SCALE_COUNT))._replace(input_rank=torch.tensor(ranks).float())
    assert breadth(scales) == pytest.approx(expected)


@pytest.mark.parametrize("unit", [1, 0.03])
def test_a_linear_model_learns_as_much_from_faint_inputs_as_from_standard_ones(unit):
    causes = torch.randn(2300, 30)
    labels, model = (causes[:, 0] > 0).long(), nn.Linear(30, 2)
    optimizer = KFACOptimizer(model, total_steps=300)
    for batch in torch.randint(300, (300, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(unit * causes[batch]), labels[batch]).backward()
        optimizer.step()
    assert F.cross_entropy(model(unit * causes[300:]), labels[300:]) < 0.22


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores, causes: F.cross_entropy(50 * scores, (causes[:, 0] > 0).long()),
        lambda scores, causes: F.mse_loss(scores, 0.01 * causes[:, :2]),
    ],
)
def test_it_takes_no_longer_steps_where_its_output_is_meant_to_be_faint(loss, monkeypatch):
    def trained():
        torch.manual_seed(0)
        optimizer = KFACOptimizer(model := nn.Linear(30, 2, bias=False))
        for causes in torch.randn(60, 32, 30):
            optimizer.zero_grad()
            loss(model(0.03 * causes), causes).backward()
            optimizer.step()
        return optimizer.rate_in_use()

    rate = trained()
    monkeypatch.setattr("kfac_train.optimizer.step_size.LINEAR_MOVEMENT", 0.0)
    assert rate == pytest.approx(trained(), rel=0.3)


def held_out_loss(rows, labels, steps):
    hidden = [nn.Linear(rows.shape[1], 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(32, 2))
    optimizer = KFACOptimizer(model, total_steps=steps)
    for batch in torch.randint(150, (steps, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(rows[batch]), labels[batch]).backward()
        optimizer.step()
    return F.cross_entropy(model(rows[150:]), labels[150:])


def test_an_offset_of_all_columns_does_not_let_noisy_labels_be_learned_by_heart():
    causes = torch.randn(2150, 30)
    labels = (1.2 * causes[:, 0]).sigmoid().bernoulli().long()
    assert held_out_loss(causes + 20, labels, steps=800) < 0.7


def test_a_column_of_large_numbers_does_not_hide_those_that_tell_the_class():
    causes = torch.randn(1150, 8)
    labels = (causes[:, 1] + causes[:, 2] > 0).long()
    rows = causes * torch.tensor([100.0, *[2] * 7]) + torch.tensor([300.0, *[0] * 7])
    assert held_out_loss(rows, labels, steps=600) < 0.25
