"""What a GPU does in batches equals what a CPU does one by one."""

import copy
import math

import pytest
import torch
from oracles import attach, grads, repeating_model, solved, wavy
from torch import nn
from torch.testing import assert_close

from kfac_train.optimizers import muon
from kfac_train.preconditioner.curvature import batching, polar, solver


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(batching, "pays_to_batch", lambda tensor: True)


@pytest.mark.parametrize("method", ["inverse", "eigen"])
@pytest.mark.parametrize("step_control", ["fixed", "graft", "kl"])
@pytest.mark.parametrize("max_factor_dim", [1, 4, 64])
def test_the_update_is_the_same(as_on_a_gpu, method, step_control, max_factor_dim):
    def update(model):
        settings = {"step_control": step_control, "max_factor_dim": max_factor_dim}
        preconditioner = attach(model, method=method, **settings)
        wavy(model(tokens)).backward()
        assert preconditioner.step()
        return grads(model)

    model, tokens = repeating_model(), torch.randint(7, (5, 6))
    expected = update(copy.deepcopy(model))
    as_on_a_gpu()
    assert_close(update(model), expected)


@pytest.mark.parametrize("method", ["inverse", "eigen"])
def test_batched_solves_equal_single_ones(as_on_a_gpu, monkeypatch, method):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 2)).double()
    x = torch.randn(7, 4).double()
    expected = solved(model, lambda: wavy(model(x)), method=method)
    attempt, sizes = solver._attempt, []

    def counted(factors, *rest):
        sizes.append(len(factors))
        return attempt(factors, *rest)

    monkeypatch.setattr(solver, "_attempt", counted)
    as_on_a_gpu()
    assert_close(solved(model, lambda: wavy(model(x)), method=method), expected)
    assert sorted(sizes) == [1, 3, 4]


def test_muons_update_is_the_same(as_on_a_gpu, monkeypatch):
    def update():
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(s)) for s in [(4, 2, 3, 3), (9, 2), (4, 18)] * 2]
        groups = [{"params": weights, "muon": True, "weight_decay": 0.1}]
        optimizer = muon.Muon(groups, lr=0.1, momentum=0.9, nesterov=True, betas=(0.9, 0.99))
        for scale, weight in enumerate(weights, 1):
            weight.grad = scale * torch.randn_like(weight)
        optimizer.step()
        return weights

    monkeypatch.setattr(polar, "fastest_dtype", lambda device: torch.float32)
    expected = update()
    as_on_a_gpu()
    assert_close(update(), expected)


def test_batches_hold_what_is_alike_up_to_a_size(as_on_a_gpu, monkeypatch):
    tensors = [torch.empty(4), torch.empty(2), torch.empty(4).double(), *torch.empty(2, 4)]
    monkeypatch.setattr(batching, "MAX_BATCH_ELEMENTS", 8)
    as_on_a_gpu()
    assert batching.batches_of_alike(range(5), lambda i: [tensors[i]]) == [[0, 3], [4], [1], [2]]


@pytest.mark.parametrize("batched", [False, True])
def test_each_non_finite_tensor_is_found(as_on_a_gpu, batched):
    if batched:
        as_on_a_gpu()
    cases = [
        (torch.full((9,), 6e4, dtype=torch.float16), True),
        (torch.tensor([1e30, -1e30]), True),
        (torch.tensor([1.0, math.nan], dtype=torch.bfloat16), False),
        (torch.tensor([math.inf, -math.inf]), False),
        (torch.empty(0), True),
        (torch.ones(3).to(torch.float8_e4m3fn), True),
        (torch.tensor([0, math.inf]).to_sparse(), False),
        (torch.tensor([1e300], dtype=torch.float64), True),
    ]
    tensors, expected = zip(*cases)
    assert batching.are_finite(tensors).tolist() == list(expected)
