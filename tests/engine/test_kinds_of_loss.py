"""KFACOptimizer tells logits, comparisons and predicted variances from the output's gradient."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer.scales import Scales

LOSSES = {
    "softmax": (5, lambda z: F.cross_entropy(z, torch.randint(5, (256,)))),
    "two classes": (2, lambda z: F.cross_entropy(z + 40, torch.randint(2, (256,)))),
    "binary": (1, lambda z: F.binary_cross_entropy_with_logits(z, torch.rand_like(z).round())),
    "many labels": (3, lambda z: F.binary_cross_entropy_with_logits(z, torch.rand_like(z).round())),
    "squared": (3, lambda z: F.mse_loss(z, z.detach() + torch.randn_like(z))),
    "skewed": (
        1,
        lambda z: F.mse_loss(z, z.detach() + (2 * z.detach()).exp() * torch.randn_like(z)),
    ),
    "absolute": (1, lambda z: F.l1_loss(z, torch.randn_like(z))),
}


@pytest.mark.parametrize("how", ["alone", "with a critic", "compiled with a critic"])
@pytest.mark.parametrize("name", LOSSES)
def test_logits_are_told_from_a_regressions_output(name, how):
    outputs, loss_of = LOSSES[name]
    model = nn.ModuleList([nn.Linear(6, outputs), nn.Linear(outputs, 4)][: 1 + (how != "alone")])
    optimizer = KFACOptimizer(model)

    def forward(inputs):
        output = model[0](inputs)
        return output + 0, 0 if how == "alone" else 1e-4 * model[1](output).square().mean()

    if "compiled" in how:
        forward = torch.compile(forward, backend="aot_eager", fullgraph=True)
    for _ in range(9):
        optimizer.zero_grad()
        output, light = forward(torch.randn(256, 6))
        (loss_of(output) + light).backward()
        optimizer.step()
    are_logits = Scales(*optimizer.state[model[0].weight]["scales"]).are_logits()
    assert are_logits == 0 if name in ("squared", "skewed", "absolute") else are_logits > 0.7


def pinball(errors):
    return torch.maximum(0.9 * errors, -0.1 * errors).mean()


def contrastive(first, second):
    logits = F.normalize(first) @ F.normalize(second).T / 0.1
    return F.cross_entropy(logits, torch.arange(len(logits)))


# Each has its outputs, and a loss of a model and two batches of inputs.
COMPARISONS = {
    "pairs in two calls": (1, lambda m, a, b: F.softplus(m(a) - m(b)).mean()),
    "pairs in one call": (1, lambda m, a, b: F.softplus(m(a).view(-1, 2).diff()).mean()),
    "the lead of the right item": (1, lambda m, a, b: -F.logsigmoid(m(a)).mean()),
    "hinge": (4, lambda m, a, b: F.multi_margin_loss(m(a), b[:, :4].argmax(1))),
    "contrastive": (8, lambda m, a, b: contrastive(m(a), m(b))),
    "distances": (8, lambda m, a, b: F.triplet_margin_loss(m(a), m(a.roll(1, 0)), m(b))),
}
REGRESSIONS = {
    "absolute": (1, lambda m, a, b: F.l1_loss(m(a), b[:, :1])),
    "quantile": (1, lambda m, a, b: pinball(b[:, :1] - 1.28 - m(a))),
    "distillation": (4, lambda m, a, b: F.cross_entropy(m(a), b[:, :4].softmax(1))),
}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", COMPARISONS | REGRESSIONS)
def test_a_loss_that_only_compares_outputs_counts_as_a_likelihood(name, dtype):
    outputs, loss_of = (COMPARISONS | REGRESSIONS)[name]
    model = nn.Linear(6, outputs)
    optimizer = KFACOptimizer(model, update_freq=1, step_scale=0.1)
    for _ in range(25):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = loss_of(lambda x: model(x).float(), *torch.randn(2, 10, 6))
        loss.backward()
        optimizer.step()
    degree = Scales(*optimizer.state[model.weight]["scales"]).is_likelihood()
    assert degree > 0.9 if name in COMPARISONS else degree < 0.1


def test_a_ranking_counts_as_a_likelihood_beside_a_light_loss_through_a_critic():
    model = nn.ModuleList([nn.Linear(6, 1), nn.Linear(1, 4)])
    optimizer = KFACOptimizer(model, update_freq=1, step_scale=0.1)
    for inputs in torch.randn(12, 20, 6):
        optimizer.zero_grad()
        scores = model[0](inputs)
        ranking = F.softplus(scores.view(-1, 2).diff()).mean()
        (ranking + 1e-4 * model[1](scores).square().mean()).backward()
        optimizer.step()
    assert Scales(*optimizer.state[model[0].weight]["scales"]).is_likelihood() > 0.9


def gaussian(means, deviations, inputs):
    return -torch.distributions.Normal(means, deviations).log_prob(inputs[:, :2]).mean()


def coupling(shifts, log_scales):
    return (torch.randn_like(shifts) * log_scales.exp() + shifts).square() / 2 - log_scales


# Each is a loss of two heads of two outputs each, and of the inputs.
VARIANCES = {
    "two heads": lambda a, b, x: gaussian(a(x), b(x).exp(), x + torch.randn_like(x)),
    "the variance first": lambda a, b, x: gaussian(b(x), F.softplus(a(x)), torch.randn_like(x)),
    "a precision": lambda a, b, x: gaussian(a(x), (-b(x)).exp(), torch.randn_like(x)),
    "a masked coupling of a flow": lambda a, b, x: coupling(a(x), b(x))[:, 0].mean(),
    "the halves of a head": lambda a, b, x: F.gaussian_nll_loss(
        (z := a(x))[:, 0], torch.randn(len(x)), z[:, 1].exp()
    ),
}
NO_VARIANCES = {
    "two means": lambda a, b, x: F.mse_loss(a(x), torch.randn(len(x), 2)),
    "a shared, skewed error": lambda a, b, x: F.mse_loss(
        a(x), torch.randn(len(x), 1).exp().expand(-1, 2)
    ),
    "two tasks": lambda a, b, x: F.mse_loss(a(x), x[:, :2]) + F.l1_loss(b(x), x[:, 2:4] ** 2),
}


@pytest.mark.parametrize("name", VARIANCES | NO_VARIANCES)
def test_a_predicted_variance_is_told_from_a_second_mean(name):
    heads = nn.ModuleList([nn.Linear(6, 2), nn.Linear(6, 2)])
    optimizer = KFACOptimizer(heads, update_freq=1)
    for inputs in torch.randn(30, 64, 6):
        optimizer.zero_grad()
        (VARIANCES | NO_VARIANCES)[name](*heads, inputs).backward()
        optimizer.step()
    degree = Scales(*optimizer.state[heads[0].weight]["scales"]).predicts_variance()
    assert degree > 0.8 if name in VARIANCES else degree == 0


def mixture(outputs, targets, model):
    shares, means, log_scales = outputs.chunk(3, 1)
    densities = torch.distributions.Normal(means, log_scales.exp()).log_prob(targets)
    return -(shares.log_softmax(1) + densities).logsumexp(1).mean()


def one_scale(outputs, targets, model):
    return -torch.distributions.Normal(outputs, model.log_scale.exp()).log_prob(targets).mean()


@pytest.mark.parametrize(("outputs", "loss_of"), [(9, mixture), (1, one_scale)])
def test_a_learned_scale_does_not_collapse_on_a_small_table(outputs, loss_of):
    layers = [nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)]
    model, inputs = nn.Sequential(*layers), torch.randn(2256, 8)
    model.log_scale = nn.Parameter(torch.zeros(()))
    targets = inputs[:, :1].sin() + 0.3 * torch.randn(2256, 1)
    optimizer = KFACOptimizer(model, total_steps=400)
    for batch in torch.cat([torch.randperm(256) for _ in range(100)]).split(64):
        optimizer.zero_grad()
        loss_of(model(inputs[batch]), targets[batch], model).backward()
        optimizer.step()
    # The true density scores 0.21, and the untrained model about 1.2.
    assert loss_of(model(inputs[256:]), targets[256:], model) < 0.8


def test_a_loss_whose_weight_rises_is_not_taken_for_a_learned_scale_of_a_single_output():
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    optimizer = KFACOptimizer(model, update_freq=1)
    for step, inputs in enumerate(torch.randn(20, 64, 6), 1):
        optimizer.zero_grad()
        (step * F.l1_loss(model(inputs), inputs[:, :1])).backward()
        optimizer.step()
    assert Scales(*optimizer.state[model[0].weight]["scales"]).predicts_variance() == 0
