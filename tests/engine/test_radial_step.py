"""Each new matrix's overall size follows the loss's slope along it."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer import radial
from kfac_train.optimizer.scales import Scales


def mlp(*middle, outputs=1):
    return nn.Sequential(nn.Linear(4, 32, bias=False), *middle, nn.Tanh(), nn.Linear(32, outputs))


def regression(model):
    x = torch.randn(64, 4, dtype=model[0].weight.dtype)
    return F.mse_loss(model(x / 30), torch.sin(2 * x[:, :1]))


def trained(model, loss, steps=100, **settings):
    optimizer = KFACOptimizer(model, total_steps=steps, **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return [optimizer.state[w][radial.GROWTH].item() for w in model.parameters() if w.ndim > 1]


def test_a_step_scales_each_matrix_by_its_slope_over_the_recent_ones(monkeypatch):
    """The slope is found by scaling the matrix, and the rest of the step by a twin without it."""

    def step_40(rate):
        torch.manual_seed(0)
        monkeypatch.setattr(radial, "rates_of", lambda scales, *_: 0 * scales.growth)
        model, norm = mlp().double(), 0.0
        optimizer, weight = KFACOptimizer(model, total_steps=200, update_freq=20), model[0].weight
        for step in range(42):
            if step == 40:  # This refresh gives the next step its rate.
                monkeypatch.setattr(radial, "rates_of", lambda own, *_: 0 * own.growth + rate)
            x, size = torch.randn(16, 4).double(), torch.ones((), requires_grad=True, dtype=float)
            optimizer.zero_grad()
            F.mse_loss(model(x * size), x[:, :1].sin()).backward()
            norm, before = math.hypot(0.975 * norm, size.grad), weight.detach().clone()
            optimizer.step()
        return weight.detach(), before, math.atan(size.grad / norm), optimizer.state[weight]

    (plain, *_), (scaled, before, ratio, state) = step_40(0.0), step_40(0.1)
    assert abs(ratio) > 0.01
    torch.testing.assert_close(scaled - plain, -0.1 * ratio * before)
    assert state[radial.GROWTH].item() == pytest.approx(-0.1 * ratio)


def test_a_layer_with_faint_inputs_grows_until_it_can_use_them(monkeypatch):
    def final_loss():
        torch.manual_seed(0)
        growth, _ = trained(model := mlp(), regression, 300)
        return growth, sum(regression(model).item() for _ in range(20))

    growth, loss = final_loss()
    monkeypatch.setattr(radial, "RADIAL_RATE", 0.0)
    assert growth > 1 and loss < 0.7 * final_loss()[1]


def test_a_size_that_a_norm_cancels_is_left_alone():
    first, head = trained(mlp(nn.RMSNorm(32)), regression)
    assert abs(first) < 0.01 and abs(head) > 0.1


@pytest.mark.parametrize("settings", [{"weight_decay": 0.0}, {"weight_decay": 0.1}, {"lr": 1e-3}])
def test_a_given_decay_or_rate_turns_it_off(settings):
    assert trained(mlp(), regression, 30, **settings) == [0, 0]


@pytest.mark.parametrize("kind", ["fresh", "repeated", "reward"])
def test_logits_widen_only_where_that_is_known_to_pay_on_new_data(kind):
    pool = torch.randn(64, 4)

    def loss(model):
        x = pool if kind == "repeated" else torch.randn(64, 4)
        logits, labels = model(x / 10), x.argmax(1)
        if kind != "reward":
            return F.cross_entropy(logits, labels)
        policy = torch.distributions.Categorical(logits=logits)
        rewards = ((actions := policy.sample()) == labels).float()
        return -(policy.log_prob(actions) * (rewards - rewards.mean())).mean()

    growth = max(trained(mlp(outputs=4), loss, 200))
    assert growth > 0.6 if kind == "fresh" else growth < 0.3


@pytest.mark.parametrize("batch", [16, 200])
def test_on_repeated_data_a_model_grows_while_batches_of_different_examples_agree(batch):
    inputs = torch.randn(200, 4) / 20
    targets = 150 + 1000 * inputs[:, :1] + 40 * torch.randn(200, 1)

    def loss(model):
        rows = torch.randperm(200)[:batch]
        return F.mse_loss(model(inputs[rows]), targets[rows])

    growth = max(trained(mlp(), loss, 300))
    assert growth > 0.6 if batch == 16 else growth < 0.3


@pytest.mark.parametrize("update_freq", [None, 10**6])
def test_growth_is_not_exponential_under_a_loss_without_a_minimum(update_freq):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer, growths = KFACOptimizer(model, total_steps=1500, update_freq=update_freq), []
    for step in range(601):
        optimizer.zero_grad()
        model(torch.randn(16, 4)).mean().backward()
        optimizer.step()
        if step in (300, 600):
            growths.append(optimizer.state[model[2].weight][radial.GROWTH].item())
    assert 0 < growths[1] - growths[0] < math.log(2.5)


def test_steps_follow_the_growth_by_at_most_four_times():
    growth = torch.tensor([-9.0, -math.log(2), 0, math.log(3), 9])
    scales = Scales(*torch.zeros(len(Scales._fields), 5))._replace(growth=growth)
    assert radial.lifts_of(scales).tolist() == pytest.approx([1 / 4, 1 / 2, 1, 3, 4])


def test_the_report_names_a_matrix_that_has_grown():
    optimizer = KFACOptimizer(model := mlp(), total_steps=300)
    for _ in range(161):
        optimizer.zero_grad()
        regression(model).backward()
        optimizer.step()
    assert "more than doubled the size of 0.weight" in str(optimizer.report())


def test_an_unused_row_that_is_not_finite_harms_no_other():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10))
    model[0].weight.data[9] = torch.nan

    def loss(model):
        return F.cross_entropy(model(tokens := torch.randint(9, (32,))), tokens)

    assert all(map(math.isfinite, trained(model, loss, 30)))
    assert model[0].weight[:9].isfinite().all()


def test_a_card_finds_the_same_slope_of_a_large_matrix(request):
    def slope():
        torch.manual_seed(0)
        optimizer = KFACOptimizer(layer := nn.Linear(256, 160, bias=False).double())
        layer(torch.randn(8, 256).double()).square().mean().backward()
        expected = (layer.weight.grad * layer.weight).sum().item()
        optimizer.step()
        return optimizer.state[layer.weight]["radial_slopes"].item(), expected

    on_cpu, expected = slope()
    request.getfixturevalue("as_on_a_card")
    assert on_cpu == pytest.approx(expected) and slope()[0] == pytest.approx(expected)
