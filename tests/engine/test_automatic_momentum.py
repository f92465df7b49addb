"""The momentum of matrices averages over more steps while they oscillate."""

import pytest
import torch
from torch import nn

from kfac_train import KFACOptimizer


def momenta_in_use(sign, of_weight=None, **settings):
    """The weight's β and the bias's in late steps, if each gradient is `sign` times the last."""
    layer, inputs = nn.Linear(6, 4).double(), torch.randn(16, 6).double()
    groups = [{"params": [layer.weight], **(of_weight or {})}, {"params": [layer.bias]}]
    optimizer = KFACOptimizer(layer, params=groups, **settings)
    errors, betas, before = torch.randn(16, 4), [], {}
    for step in range(130):
        optimizer.zero_grad()
        (layer(inputs) * errors * (1.05 * sign) ** step).sum().backward()
        optimizer.step()
        now = {p: optimizer.state[p]["exp_avg"].clone() for p in layer.parameters()}
        if step > 80:
            betas.append([(now[p] - p.grad).norm() / (before[p] - p.grad).norm() for p in now])
        before = now
    lowest, highest = torch.tensor(betas).aminmax(dim=0)
    assert torch.allclose(lowest, highest)
    return lowest.tolist(), str(optimizer.report())


@pytest.mark.parametrize("settings", [{}, {"betas": tuple(torch.tensor([0.8, 0.99]))}])
def test_it_rises_for_matrices_alone_while_gradients_alternate(settings):
    betas, report = momenta_in_use(-1, **settings)
    assert betas == pytest.approx([0.95, 0.8]) and "oscillate" in report


def test_it_stays_while_gradients_agree():
    betas, report = momenta_in_use(1)
    assert betas == pytest.approx([0.8, 0.8]) and "oscillate" not in report


@pytest.mark.parametrize(("of_weight", "beta"), [({"betas": (0.3, 0.9)}, 0.3), ({"lr": 0.01}, 0.8)])
def test_a_group_with_another_momentum_or_a_named_rate_keeps_its_own(of_weight, beta):
    betas, report = momenta_in_use(-1, of_weight)
    assert betas == pytest.approx([beta, 0.8]) and "oscillate" not in report
