"""KFACOptimizer keeps a model from learning repeated data by heart."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer.overfitting import (
    Data,
    adapter_decay,
    decay_multiple,
    overconfidence,
    slowing,
)
from kfac_train.optimizer.scales import CHANCE_MARGIN, SCALE_COUNT, Scales


@pytest.mark.parametrize("noise", [0.0, 1.5])
def test_many_epochs_over_a_small_table_end_near_adamws_defaults_or_ahead(noise):
    inputs = torch.randn(2200, 12)
    labels = (inputs[:, :4] + noise * torch.randn(2200, 4)).argmax(1)

    def held_out_loss(make_optimizer):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        optimizer = make_optimizer(model.append(nn.Linear(64, 4)))
        for _ in range(60):
            for batch in torch.randperm(200).chunk(5):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
                optimizer.step()
        return F.cross_entropy(model(inputs[200:]), labels[200:]).item()

    ours = held_out_loss(lambda model: KFACOptimizer(model, total_steps=300))
    theirs = held_out_loss(lambda model: torch.optim.AdamW(model.parameters()))
    assert ours < theirs + 0.1  # Chance is 1.39.


def trained_on_ids(labels, ids, steps=200):
    """The last thousand rows are held out."""
    layers = [nn.Embedding(600, 8), nn.Flatten(), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2)]
    model = nn.Sequential(*layers)
    optimizer = KFACOptimizer(model, total_steps=steps)
    for batch in torch.randint(len(ids) - 1000, (steps, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(ids[batch]), labels[batch]).backward()
        optimizer.step()
    return F.cross_entropy(model(ids[-1000:]), labels[-1000:]).item(), str(optimizer.report())


def test_labels_that_can_only_be_learned_by_heart_leave_the_model_unsure():
    loss, report = trained_on_ids(torch.randint(2, (1300,)), torch.randint(600, (1300, 2)))
    assert loss < 0.9  # A coin gets 0.69, and a model that is sure of these labels gets over 2.
    assert "more certain than the data warrants" in report


def error_of_regression(inputs, targets, examples, make_optimizer, steps=250):
    """On the rows after the first `examples`, as a share of the targets' variance."""
    torch.manual_seed(0)
    hidden = [nn.Linear(inputs.shape[1], 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU()]
    model = nn.Sequential(*hidden, nn.Linear(64, 1))
    optimizer = make_optimizer(model, total_steps=steps)
    for batch in torch.randint(examples, (steps, 64)):
        optimizer.zero_grad()
        F.mse_loss(model(inputs[batch]), targets[batch]).backward()
        optimizer.step()
    return F.mse_loss(model(inputs[examples:]), targets[examples:]) / targets.var()


def test_a_regression_on_a_few_noisy_rows_does_not_end_behind_a_constant():
    inputs = torch.randn(2120, 32) / 4
    table = inputs, (4 * inputs[:, :1]).sin() + torch.randn(2120, 1), 100
    assert error_of_regression(*table, KFACOptimizer) < 1
    assert error_of_regression(*table, partial(KFACOptimizer, weight_decay=0)) > 1.1


def test_the_report_counts_the_step_that_gives_way_to_a_decay_at_its_limit():
    def trained(examples):
        torch.manual_seed(0)
        inputs, targets = torch.randn(examples, 32), torch.randn(examples, 1)
        model = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 1))
        optimizer = KFACOptimizer(model, total_steps=10_000)
        for batch in torch.randint(examples, (10, 64)):
            optimizer.zero_grad()
            F.mse_loss(model(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        return str(optimizer.report())

    few, many = trained(100), trained(200_000)
    rate_with_few, rate_with_many = (
        float(re.search(r"rate in use is (\S+),", report)[1]) for report in (few, many)
    )
    said = float(re.search(r"shortens most steps to (\S+)", few)[1])
    assert said < 0.5 and said == pytest.approx(rate_with_few / rate_with_many, rel=0.25)


def test_as_few_exact_points_of_a_curve_are_fitted_closely():
    inputs = torch.rand(1120, 1) * 4 - 2
    assert error_of_regression(inputs, inputs.sin(), 120, KFACOptimizer) < 0.01


@pytest.mark.parametrize("causes", [1, 3, 8])
def test_the_rank_of_the_inputs_is_that_of_their_causes(causes):
    mixing = torch.linalg.qr(torch.randn(24, causes)).Q.T
    model = nn.Linear(24, 4)
    optimizer = KFACOptimizer(model)
    model(torch.randn(1000, causes) @ mixing).square().mean().backward()
    optimizer.step()
    assert Scales(*optimizer.state[model.weight]["scales"]).input_rank == pytest.approx(causes, 0.1)


@pytest.mark.parametrize("pairs", [100, 100_000])
def test_ids_that_a_loop_gives_to_two_tables_count_as_one_example(pairs):
    tables = nn.ModuleList(nn.Embedding(400, 4) for _ in range(2))
    optimizer, ids = KFACOptimizer(tables, total_steps=100), torch.randint(400, (2, pairs))
    for batch in torch.randint(pairs, (10, 64)):
        optimizer.zero_grad()
        (tables[0](ids[0, batch]) * tables[1](ids[1, batch])).sum(1).square().mean().backward()
        optimizer.step()
    assert ("The data repeats" in str(optimizer.report())) == (pairs == 100)


def test_a_new_head_on_a_frozen_body_still_learns_from_few_examples_that_come_often():
    body = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 32), nn.LayerNorm(32))
    model = nn.Sequential(body.requires_grad_(False), nn.Linear(32, 4))
    inputs = torch.randn(1064, 8)
    labels = inputs[:, :4].argmax(1)
    optimizer = KFACOptimizer(model, total_steps=100)
    for batch in torch.randint(64, (100, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    assert "The data repeats" in str(optimizer.report())
    assert F.cross_entropy(model(inputs[64:]), labels[64:]) < 0.8  # Chance is 1.39.


def test_as_few_labels_that_follow_a_rule_are_learned_with_confidence():
    ids = torch.randint(6, (1300, 2))
    assert trained_on_ids(ids[:, 0] % 2, ids)[0] < 0.05


def test_many_epochs_over_noisy_labels_of_several_kinds_end_below_the_untrained_loss():
    inputs = torch.randn(1200, 48)
    labels = (inputs[:, :3] + 0.5 * torch.randn(1200, 3) > 0).float()
    hidden = [nn.Linear(48, 96), nn.BatchNorm1d(96), nn.GELU(), nn.Linear(96, 96), nn.GELU()]
    model = nn.Sequential(*hidden, nn.Linear(96, 3))
    optimizer = KFACOptimizer(model, total_steps=150)
    for batch in torch.randint(200, (150, 64)):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    assert F.binary_cross_entropy_with_logits(model.eval()(inputs[200:]), labels[200:]) < 0.55


@pytest.mark.parametrize("case", ["likelihood", "preference", "tied", "fresh"])
def test_a_trained_head_decays_only_under_a_likelihood_of_repeated_data(case, monkeypatch):
    monkeypatch.setattr(
        "kfac_train.optimizer.examples.TINY_SETS", (1, 2)
    )  # Four rows are soon fitted.
    model = nn.Sequential(nn.Embedding(24, 16), nn.Flatten(0, 1), nn.Linear(16, 16), nn.Tanh())
    model.append(nn.Linear(16, 24))
    for layer in model[2], model[4]:  # A large singular value is the mark of training.
        layer.weight.data += torch.randn(len(layer.weight), 1) * torch.randn(16) / 4
    if case == "tied":
        model[0].weight = model[4].weight
    tokens = torch.randint(24, (10_000 if case == "fresh" else 4, 4))

    def heads_norm(**settings):
        torch.manual_seed(0)
        own = copy.deepcopy(model)
        optimizer = KFACOptimizer(own, total_steps=60, **settings)
        for batch in tokens[torch.randint(len(tokens), (60, 4))]:
            optimizer.zero_grad()
            losses = F.cross_entropy(own(batch), batch.flatten(), reduction="none")
            signs = torch.tensor([1, -1 if case == "preference" else 1]).repeat(8)
            (losses * signs).mean().backward()
            optimizer.step()
        return own[4].weight.norm().item()

    ratio = heads_norm() / heads_norm(weight_decay=0)
    assert 0.45 < ratio < 0.9 if case == "likelihood" else ratio > 0.95


def test_chance_is_the_agreement_of_pure_noise_in_batches_that_share_examples():
    gradients, momentum, cosines = torch.randn(200, 5000), torch.zeros(5000), []
    for batch in torch.randint(200, (150, 30)):
        gradient = gradients[batch].mean(0)
        cosines.append(F.cosine_similarity(gradient, momentum, 0))
        momentum.lerp_(gradient, 0.2)
    share = torch.tensor(30 / 200 / CHANCE_MARGIN)
    chance = Scales(*torch.zeros(SCALE_COUNT))._replace(data_share=share).chance()
    assert chance.item() == pytest.approx(torch.stack(cosines[30:]).mean().item(), rel=0.05)


def test_a_regression_on_few_inputs_can_follow_targets_that_grow():
    """This is value iteration on a chain of states, with a reward at its end."""
    layers = [nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)]
    model, states, values = nn.Sequential(*layers), torch.eye(12), torch.zeros(12, 2)
    moves = (torch.arange(12)[:, None] + torch.tensor([-1, 1])).clamp(0, 11)
    optimizer = KFACOptimizer(model, total_steps=600)
    for step, batch in enumerate(torch.randint(12, (600, 32))):
        if step % 10 == 0:
            values = 10.0 * (moves == 11) + 0.8 * values.amax(1)[moves]
        optimizer.zero_grad()
        F.mse_loss(model(states[batch]), values[batch]).backward()
        optimizer.step()
    assert F.mse_loss(model(states), values) < 0.01 * values.var()


def measured(**values):
    scales = Scales(*torch.zeros(SCALE_COUNT))._replace(first_error=torch.tensor(1.0))
    return scales._replace(**{name: torch.tensor(value) for name, value in values.items()})


def test_decay_follows_overconfidence_only_under_a_likelihood():
    data, one = Data(*torch.tensor([1.0, 10.0, 4.0])), torch.tensor(1.0)
    for share, factor in (1.0, 4), (0.0, 1):
        scales = measured(error=0.5, persistence=[0.0], logit_share=1.0, likelihood_share=share)
        scales = scales._replace(data_share=one / 10)
        calibrated, sure = (decay_multiple(scales, data, one, own * one) for own in (1, 2))
        assert (sure / calibrated).item() == pytest.approx(factor)


def test_a_tenth_of_the_first_error_is_a_fit_for_a_classifier_but_not_for_a_regression():
    regression, classifier = (
        measured(error=0.1, persistence=[0.9], logit_share=own) for own in (0.0, 1.0)
    )
    assert regression.shortfall() > 0 and classifier.shortfall() == 0


def test_a_reward_model_on_few_noisy_pairs_ends_below_the_untrained_loss():
    pairs = torch.randn(1400, 2, 16)
    signs = (pairs[:, :, 0].diff() + torch.randn(1400, 1)).sign()
    hidden = [nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(64, 1))

    def loss_of(rows):
        return F.softplus(signs[rows] * (model(pairs[rows, 0]) - model(pairs[rows, 1]))).mean()

    optimizer = KFACOptimizer(model, total_steps=200)
    for batch in torch.cat([torch.randperm(400) for _ in range(20)]).split(40):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    assert loss_of(slice(400, None)) < 0.6  # A coin gets 0.69.


def test_a_variance_that_is_predicted_from_few_rows_does_not_collapse():
    inputs = torch.randn(1300, 8)
    targets = inputs[:, 0].sin() + 0.4 * torch.randn(1300)
    hidden = [nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
    model = nn.Sequential(*hidden, nn.Linear(32, 2))

    def loss_of(rows):
        means, log_variances = model(inputs[rows]).unbind(1)
        return F.gaussian_nll_loss(means, targets[rows], log_variances.exp())

    optimizer, untrained = KFACOptimizer(model, total_steps=300), loss_of(slice(300, None))
    for batch in torch.cat([torch.randperm(300) for _ in range(60)]).split(60):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    assert loss_of(slice(300, None)) < untrained
    assert "predict its own variance" in str(optimizer.report())


class Factorisation(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(200, 8), nn.Embedding(200, 8)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, pairs):
        return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)


def test_a_factorisation_of_scarce_random_ratings_stays_unsure():
    pairs, liked = torch.randint(200, (2000, 2)), torch.rand(2000).round()
    optimizer = KFACOptimizer(model := Factorisation(), total_steps=300)
    for batch in torch.cat([torch.randperm(1000) for _ in range(30)]).split(100):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(pairs[batch]), liked[batch]).backward()
        optimizer.step()
    # A coin gets 0.69.
    assert F.binary_cross_entropy_with_logits(model(pairs[1000:]), liked[1000:]) < 0.75


@pytest.mark.parametrize("examples", [100, 100_000])
def test_an_adapter_decays_toward_the_frozen_model_only_on_repeated_data(examples):
    inputs, labels = torch.randn(examples, 24), torch.randint(24, (examples,))
    order = torch.cat([torch.randperm(examples)[:2000] for _ in range(20)])[:2000]

    def size_of_adapter(**settings):
        torch.manual_seed(0)
        base, head = (nn.Linear(24, 24).requires_grad_(False) for _ in range(2))
        down, up = nn.Linear(24, 16, bias=False), nn.Linear(16, 24, bias=False)
        nn.init.zeros_(up.weight)
        optimizer = KFACOptimizer(
            nn.ModuleList([base, down, up, head]), total_steps=100, **settings
        )
        for batch in order.split(20):
            optimizer.zero_grad()
            logits = head(base(inputs[batch]) + up(down(inputs[batch])))
            F.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
        is_reported = "The adapters decay" in str(optimizer.report())
        assert is_reported == (examples == 100 and not settings)
        return up.weight.norm().item()

    ratio = size_of_adapter() / size_of_adapter(weight_decay=0)
    assert ratio < 0.5 if examples == 100 else ratio == pytest.approx(1)


def test_inputs_of_few_dimensions_make_a_model_less_overconfident():
    known = {"capacity": 50.0, "data_share": 0.1, "targets": 64.0, "margin": 0.3}
    known |= {"logit_share": 1.0, "likelihood_share": 1.0}
    ratios = [
        overconfidence(measured(input_rank=rank, **known), torch.tensor(False)).item()
        for rank in (1.0, 2.0, 4.0, 5.0)
    ]
    assert [own / ratios[-1] for own in ratios] == pytest.approx([0.4, 0.4, 0.8, 1])


def test_logits_that_run_away_count_as_ever_more_overconfident():
    def ratio(scale):
        known = {"capacity": 500 * scale, "margin": 2.0 * scale, "data_share": 0.1, "targets": 64.0}
        known |= {"logit_share": 1.0, "likelihood_share": 1.0}
        return overconfidence(measured(**known), torch.tensor(False)).item()

    assert ratio(4.0) / ratio(1.0) == pytest.approx(4)


@pytest.mark.parametrize(
    ("margin", "error", "factor"), [(0, 1, 1), (0.125, 1, 0.1), (0, 0.75, 0.1), (0.4, 0.9, 0.01)]
)
def test_a_trained_model_is_slowed_as_its_margin_grows_or_its_error_falls(margin, error, factor):
    data = Data(*torch.tensor([1.0, 10.0, 4.5]))
    scales = measured(error=error, margin=margin, logit_share=1.0, likelihood_share=1.0)
    assert slowing(scales, data, torch.tensor(1.0)).item() == pytest.approx(factor)


@pytest.mark.parametrize(("likelihood", "margin", "decay"), [(1, 0, 0), (1, 1, 0.05), (0, 0, 0.05)])
def test_an_adapter_is_spared_its_decay_while_a_likelihood_shows_no_margin(
    likelihood, margin, decay
):
    scales = measured(data_share=0.1, logit_share=1.0, likelihood_share=likelihood, margin=margin)
    scales = scales._replace(error=scales.first_error)
    assert adapter_decay(scales).item() == pytest.approx(decay)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_a_regression_fits_one_small_batch_exactly(activation):
    """It is the first check that many people make of a new model."""
    inputs, targets = torch.randn(8, 16), torch.randn(8, 2)
    hidden = [nn.Linear(16, 64), activation(), nn.Linear(64, 64), activation()]
    model = nn.Sequential(*hidden, nn.Linear(64, 2))
    optimizer = KFACOptimizer(model, total_steps=400)
    for _ in range(400):
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    assert F.mse_loss(model(inputs), targets) < 1e-5
