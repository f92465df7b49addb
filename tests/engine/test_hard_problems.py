"""Small problems on which a rule for the step's length can ruin or stall a run."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer


def mlp(*sizes):
    layers = [part for pair in zip(sizes, sizes[1:]) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def train(model, loss_at, steps, optimizer=None):
    """Returns the automatic rate after each step."""
    optimizer, rates = optimizer or KFACOptimizer(model, total_steps=steps), []
    for step in range(steps):
        optimizer.zero_grad()
        loss_at(step).backward()
        optimizer.step()
        rates += [optimizer.rate_in_use()] if step % 20 == 0 else rates[-1:]
    return rates


class Teacher:
    """Fresh batches, which a random net labels."""

    def __init__(self):
        self.first, self.second = torch.randn(16, 16) / 4, torch.randn(16, 4)
        self.held_out = self.batch(2000)

    def batch(self, size=64):
        inputs = torch.randn(size, 16)
        return inputs, ((inputs @ self.first).tanh() @ self.second).argmax(1)

    def loss(self, predict, batch=None):
        inputs, labels = batch or self.batch()
        return F.cross_entropy(predict(inputs), labels)

    def score(self, predict):
        return self.loss(predict, self.held_out).item()


def blobs(count):
    labels = torch.arange(count) % 4
    return 8 * torch.eye(4, 16)[labels] + torch.randn(count, 16), labels


@pytest.mark.parametrize("is_fresh", [True, False])
def test_a_loss_that_reaches_zero_leaves_the_model_right_and_the_steps_no_longer(is_fresh):
    model, fixed = mlp(16, 32, 4), blobs(128)
    optimizer = KFACOptimizer(model)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)

    def loss_at(_):
        inputs, labels = blobs(128) if is_fresh else fixed
        return F.cross_entropy(model(inputs), labels)

    rates = train(model, loss_at, 400, optimizer)
    inputs, labels = blobs(400)
    assert model(inputs).std() > 3 and (model(inputs).argmax(1) == labels).float().mean() > 0.99
    assert max(rates[40:]) <= rates[20]


def test_easy_pairs_of_a_preference_loss_leave_the_weights_finite():
    model = mlp(16, 32, 1)

    def margins():
        return model(torch.randn(32, 16) + 2) - model(torch.randn(32, 16) - 2)

    train(model, lambda _: -F.logsigmoid(margins()).mean(), 400)
    assert (margins() > 0).all() and max(p.abs().max() for p in model.parameters()) < 10


@pytest.mark.parametrize("first", [0, 19, 100])
def test_training_goes_on_after_three_huge_losses(first):
    def score(factor):
        torch.manual_seed(0)
        teacher, model = Teacher(), mlp(16, 32, 4)
        train(model, lambda t: teacher.loss(model) * (factor if 0 <= t - first < 3 else 1), 200)
        return teacher.score(model)

    assert score(1e15) < 1.3 * score(1.0)


@pytest.mark.parametrize("starts_at_zero", [True, False])
def test_only_a_sensitive_layer_takes_short_steps(starts_at_zero):
    teacher, model = Teacher(), nn.ModuleList([mlp(16, 32, 4), nn.Linear(1, 4)])
    model[1].weight.data *= not starts_at_zero

    def predict(inputs):
        return model[0](inputs) + model[1](1000 * torch.rand(len(inputs), 1))

    train(model, lambda _: teacher.loss(predict), 300)
    assert teacher.score(predict) < 0.45  # Chance is 1.39.


class Adapted(nn.Module):
    def __init__(self, base, alpha):
        super().__init__()
        self.base, self.scale = base.requires_grad_(False), alpha / 32
        self.down, self.up = nn.Linear(128, 32, bias=False), nn.Linear(32, 128, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.scale * self.up(self.down(x))


def test_the_alpha_of_an_adapter_hardly_matters():
    def score(alpha):
        torch.manual_seed(0)
        teacher, model = Teacher(), mlp(16, 128, 128, 4).requires_grad_(False)
        model[2] = Adapted(model[2], alpha)
        model[4].weight *= 8  # A trained head is larger than a new one.
        train(model, lambda _: teacher.loss(model), 100)
        return teacher.score(model)

    gains = [math.log(4) - score(alpha) for alpha in (32, 1, 256)]
    assert gains[0] > 0.9 and gains[1] > 0.75 * gains[0] and gains[2] > 0.95 * gains[0]


@pytest.mark.parametrize("total_steps", [300, None])
def test_vectors_that_are_trained_alone_arrive(total_steps):
    mean, log_deviation = nn.Parameter(torch.zeros(5)), nn.Parameter(torch.zeros(5))

    def loss_at(_):
        samples = mean + log_deviation.exp() * torch.randn(16, 5)
        return ((samples - 3) / 0.5).square().mean(0).sum() / 2 - log_deviation.sum()

    train(None, loss_at, 300, KFACOptimizer([mean, log_deviation], total_steps=total_steps))
    assert (mean - 3).abs().max() < 0.2 and (log_deviation.exp() - 0.5).abs().max() < 0.1


@pytest.mark.parametrize("error", [1e-6, 1e6])
def test_a_misjudged_output_costs_a_bounded_factor(error):
    class Misleading(torch.autograd.Function):
        """The layers before it get a gradient of another size than the output's."""

        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad * error)

    teacher, model = Teacher(), mlp(16, 32, 32, 4)
    train(model, lambda _: teacher.loss(lambda x: model[4](Misleading.apply(model[:4](x)))), 300)
    assert teacher.score(model) < 0.5


def test_a_light_second_loss_changes_little():
    def score(weight):
        torch.manual_seed(0)
        teacher = Teacher()
        model = nn.ModuleList([mlp(16, 32, 4), mlp(4, 16, 8).requires_grad_(False)])

        def loss_at(_):
            inputs, labels = teacher.batch()
            logits = model[0](inputs)
            second = weight * model[1](logits).square().mean() if weight else 0
            return F.cross_entropy(logits, labels) + second

        train(model, loss_at, 150)
        return teacher.score(model[0])

    assert score(0.006) < 1.15 * score(0)


def test_a_new_optimizer_on_a_half_trained_model_ends_near_the_unbroken_run():
    def ratio():
        teacher, model = Teacher(), mlp(16, 64, 64, 4)
        optimizer = KFACOptimizer(model, total_steps=600)
        before = train(model, lambda _: teacher.loss(model), 300, optimizer)
        other = mlp(16, 64, 64, 4)
        other.load_state_dict(copy.deepcopy(model.state_dict()))
        train(model, lambda _: teacher.loss(model), 300, optimizer)
        after = train(other, lambda _: teacher.loss(other), 300)
        assert max(after) < 1.5 * max(before)
        return teacher.score(other) / teacher.score(model)

    assert sum(ratio() for _ in range(4)) / 4 < 1.1  # Rounding moves one run's by a few per cent.


def sinusoids(rows, columns):
    angles = torch.arange(rows)[:, None] * 1e-4 ** (torch.arange(0, columns, 2) / columns)
    return torch.cat([angles.sin(), angles.cos()], 1)


def trained(rows, columns):
    """Training leaves a few large singular values."""
    return torch.randn(rows, columns) + 0.3 * torch.randn(rows, 2) @ torch.randn(2, columns)


@pytest.mark.parametrize(
    ("make", "size", "is_trained"),
    [
        (trained, 0.02, True),
        (trained, 0.002, True),
        (lambda m, n: trained(m, n) * (torch.arange(m) % 2)[:, None], 0.05, True),
        (torch.randn, 0.02, False),
        (lambda m, n: torch.randn(m, k := min(m, n) // 4) @ torch.randn(k, n), 0.05, False),
        (sinusoids, 0.7, False),
        (torch.rand, 0.05, False),
        (torch.ones, 0.05, False),
        (torch.eye, 1 / math.sqrt(128), False),
    ],
)
@pytest.mark.parametrize("rows", [32, 128, 512])
def test_trained_weights_are_told_from_new_ones(make, size, is_trained, rows):
    layer, weight = nn.Linear(128, rows), make(rows, 128)
    layer.weight.data = weight * size / weight.square().mean().sqrt()
    optimizer = KFACOptimizer(layer, total_steps=100)
    train(layer, lambda _: layer(torch.randn(8, 128)).square().mean(), 1, optimizer)
    assert ("The model is pretrained" in str(optimizer.report())) == is_trained
