"""Matrices' momentum remembers more steps while they oscillate."""

import pytest
import torch
from torch import nn

from kfac_train import KFACOptimizer


def momenta_in_use(sign, **settings):
    """The weight's β and the bias's, after gradients that are multiplied by `sign` in each step."""
    layer, inputs = nn.Linear(6, 4).double(), torch.randn(16, 6).double()
    optimizer, errors = KFACOptimizer(layer, update_freq=2, **settings), torch.randn(16, 4)
    for step in range(40):
        if step == 39:
            before = {p: optimizer.state[p]["exp_avg"].clone() for p in layer.parameters()}
        optimizer.zero_grad()
        (layer(inputs) * errors * sign**step * 1.1**step).sum().backward()
        optimizer.step()
    betas = [
        ((optimizer.state[p]["exp_avg"] - p.grad).norm() / (old - p.grad).norm()).item()
        for p, old in before.items()
    ]
    return betas, str(optimizer.report())


def test_it_rises_for_matrices_alone_while_gradients_alternate():
    betas, report = momenta_in_use(-1)
    assert betas == pytest.approx([0.95, 0.8]) and "oscillate" in report


def test_it_stays_while_gradients_agree():
    betas, report = momenta_in_use(1)
    assert betas == pytest.approx([0.8, 0.8]) and "oscillate" not in report


@pytest.mark.parametrize(("settings", "beta"), [({"betas": (0.3, 0.9)}, 0.3), ({"lr": 1e-3}, 0.8)])
def test_a_given_momentum_or_a_named_rate_keeps_it_fixed(settings, beta):
    betas, report = momenta_in_use(-1, **settings)
    assert betas == pytest.approx([beta, beta]) and "oscillate" not in report
