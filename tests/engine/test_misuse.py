"""A loop that misuses `KFAC` is told so, once, and a right one hears nothing."""

import warnings

import pytest
import torch
from oracles import images, small_cnn, wavy
from torch import nn

from kfac_train import KFAC


def said(order, fused=False):
    model = small_cnn().float()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, nesterov=True, fused=fused)
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in order)
    preconditioner = KFAC(model, optimizer, grad_scaler=scaler)
    actions = {
        "backward": lambda: scaler.scale(wavy(model(images().float()))).backward(),
        "unscale": lambda: scaler.unscale_(optimizer),
        "clip": lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
        "kfac": preconditioner.step,
        "step": optimizer.step,
        "scaler": lambda: (scaler.step(optimizer), scaler.update()),
        "closure": lambda: optimizer.step(lambda: (actions["backward"](), preconditioner.step())),
        "zero": optimizer.zero_grad,
        "zeros": lambda: optimizer.zero_grad(set_to_none=False),
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for action in order.split() * 3:
            actions[action]()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("order", "words"),
    [
        ("backward kfac backward kfac step zero", "already rewritten"),
        ("backward zero kfac step", "zero_grad() came first"),
        ("backward step zeros kfac", "without KFAC.step"),
        ("backward step zero", "without KFAC.step"),
        ("backward kfac clip step zero", "changed after"),
        ("backward kfac scaler zero", "changed after"),
        ("backward kfac unscale scaler zero", "changed after"),
    ],
)
def test_a_wrong_order_gets_one_warning(order, words, fused):
    [warning] = said(order, fused)
    assert words in warning and "The order is" in warning


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "order",
    [
        "backward backward clip kfac step zero",
        "zeros backward kfac step",
        "backward unscale clip kfac scaler zero",
        "zero closure",
    ],
)
def test_a_right_order_gets_none(order, fused):
    assert said(order, fused) == []


def test_the_largest_parts_left_out_are_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 8))
    preconditioner = KFAC(model, torch.optim.SGD(model.parameters()))
    wavy(model(torch.randn(3, 2, 4))[0]).backward()
    with pytest.warns(UserWarning, match=r"only 4%.*1 \(384: recurrent layer.*KFACOptimizer"):
        preconditioner.step()


def test_a_loss_on_derivatives_is_named():
    model, x = small_cnn(), images().requires_grad_()
    preconditioner = KFAC(model, torch.optim.SGD(model.parameters()))
    [slope] = torch.autograd.grad(loss := wavy(model(x)), x, create_graph=True)
    (loss + slope.square().sum()).backward()
    with pytest.warns(UserWarning, match="derivatives of the model's output"):
        preconditioner.step()
