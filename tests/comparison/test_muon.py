"""The rival Muon, against singular values, NorMuon's formulas and torch's own optimizers."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kfac_train import muon_for
from kfac_train.arms import newton_schulz
from kfac_train.arms.muon_optimizer import Cut, Muon
from kfac_train.comparison.race_arms import BUILT_IN
from kfac_train.training.options import TrainingOptions


def polar(matrix):
    u, values, v = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return u * values @ v


@pytest.mark.parametrize("shape", [(24, 24), (30, 24), (24, 96), (96, 24), (1, 8), (8, 1)])
@pytest.mark.parametrize("power", [0, 1])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.05)])
def test_newton_schulz_applies_its_polynomial_to_singular_values(
    monkeypatch, shape, power, dtype, tolerance
):
    monkeypatch.setattr(newton_schulz, "MIN_BFLOAT16_WORK", 0)
    u, _, v = torch.linalg.svd(torch.randn(3, *shape, dtype=torch.float64), full_matrices=False)
    matrices = u * torch.arange(1.0, min(shape) + 1).double() ** -power @ v
    found = newton_schulz.orthogonalise(matrices, dtype)
    expected = torch.stack([polar(matrix) for matrix in matrices])
    assert (found - expected).norm() < tolerance * expected.norm()


def test_newton_schulz_leaves_bfloat16_to_stacks_that_are_faster_in_it():
    shapes = (1, 64, 64), (1, 64, 576), (8, 96, 96), (1, 768, 128)
    found = [newton_schulz.orthogonalise(torch.randn(s), torch.bfloat16).dtype for s in shapes]
    assert found == [torch.float32, torch.float32, torch.bfloat16, torch.bfloat16]


def as_in_a_recipe(model):
    options = TrainingOptions(optimizer="muon", lr=0.1, weight_decay=0.2, momentum=0.8)
    return options.arm.build(model, options)


def as_in_a_race(model):
    arm = BUILT_IN["muon"]
    return arm.build(model, **arm.space.start | {"lr": 0.1, "weight_decay": 0.2, "momentum": 0.8})


def check_against_normuon(optimizer, model, matrices_of, match_adamw):
    """`matrices_of` picks the separate matrices from weights or gradients, given by name."""
    named = dict(model.named_parameters())
    expected = [matrix.detach().double() for matrix in matrices_of(named)]
    momenta, moments = [0] * len(expected), [0] * len(expected)
    for _ in range(4):
        for weight in named.values():
            weight.grad = torch.randn_like(weight) * torch.rand_like(weight) ** 4
        for n, grad in enumerate(matrices_of({name: w.grad for name, w in named.items()})):
            momenta[n] = 0.8 * momenta[n] + grad
            update = polar(grad + 0.8 * momenta[n])
            moments[n] = 0.95 * moments[n] + 0.05 * update.square().mean(1, keepdim=True)
            rows, columns = update.shape
            length = update.norm() * math.sqrt(max(1, rows / columns))
            length = 0.2 * math.sqrt(rows * columns) if match_adamw else length
            update = update / moments[n].sqrt()
            expected[n] = (1 - 0.1 * 0.2) * expected[n] - 0.1 * length * update / update.norm()
        optimizer.step()
    assert_close(matrices_of(named), expected, rtol=0, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("make", "match_adamw"),
    [
        (as_in_a_recipe, False),
        (lambda model: muon_for(model, 0.1, momentum=0.8, weight_decay=0.2), False),
        (as_in_a_race, True),
    ],
)
def test_each_projection_expert_and_filter_takes_normuons_step(make, match_adamw):
    from transformers.pytorch_utils import Conv1D

    parts = {"tokens": nn.Embedding(5, 4), "filters": nn.Conv1d(2, 6, 3), "qkv": nn.Linear(8, 16)}
    parts |= {"c_attn": Conv1D(24, 8), "a": nn.Linear(4, 9), "b": nn.Linear(4, 9)}
    model = nn.ModuleDict(parts | {"head": nn.Linear(8, 2)})
    model.experts = nn.Parameter(torch.randn(3, 12, 8))

    def matrices_of(named):
        fused = [*named["qkv.weight"].split([8, 4, 4]), *named["c_attn.weight"].T.chunk(3)]
        plain = [named[f"{name}.weight"].flatten(1) for name in ("filters", "a", "b")]
        return [*fused, *named["experts"], *plain]

    check_against_normuon(make(model), model, matrices_of, match_adamw)


def test_an_lstms_gates_are_stepped_apart():
    def matrices_of(named):
        return [*named["weight_ih_l0"].chunk(4), *named["weight_hh_l0"].chunk(4)]

    model = nn.LSTM(3, 5)
    optimizer = muon_for(model, 0.1, momentum=0.8, weight_decay=0.2, match_adamw=True)
    check_against_normuon(optimizer, model, matrices_of, match_adamw=True)


def test_a_rate_means_what_it_does_in_torchs_muon_and_adamw():
    ours = [nn.Parameter(torch.zeros(shape)) for shape in ((8, 18), (12, 4), (5,))]
    theirs = copy.deepcopy(ours)
    groups = [{"params": ours[:2], "muon": True}, {"params": ours[2:]}]
    optimizers = [
        Muon(groups, lr=0.1, momentum=0.9, nesterov=True, betas=(0.9, 0.99)),
        torch.optim.Muon(theirs[:2], 0.1, weight_decay=0, momentum=0.9),
        torch.optim.AdamW(theirs[2:], 0.1, (0.9, 0.99), weight_decay=0),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs):
            one.data.zero_(), other.data.zero_()
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
        # torch iterates in bfloat16.
        assert_close([w.norm() for w in ours], [w.norm() for w in theirs], rtol=0.03, atol=0)
        assert_close(ours[2], theirs[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_skipped_step_changes_nothing_and_a_state_without_neurons_goes_on(dtype):
    weight = nn.Parameter(torch.randn(6, 4, dtype=dtype))
    settings = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "betas": (0.9, 0.99)}
    groups = [{"params": [weight], "muon": True, "weight_decay": 0.1}]
    optimizer = Muon(groups, cuts={weight: Cut((3, 3))}, **settings)
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    saved = optimizer.state_dict()
    del saved["state"][0]["neuron_moments"]
    optimizer.load_state_dict(saved)
    first = weight.detach().clone()
    optimizer.step()
    assert 0.15 < (weight - first).norm() < 0.35
    before = copy.deepcopy((weight.data, optimizer.state[weight]))
    weight.grad[0, 0], optimizer.found_inf = math.nan, torch.ones(())
    optimizer.step()
    assert_close((weight.data, optimizer.state[weight]), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("hidden_only", "layers"), [(None, [0, 1]), (True, [1]), (False, [0, 1, 2])]
)
def test_the_first_and_last_layers_are_optional(hidden_only, layers):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    stepped = muon_for(model, hidden_only=hidden_only).param_groups[0]["params"]
    assert list(map(id, stepped)) == [id(model[number].weight) for number in layers]
