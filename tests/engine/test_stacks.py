"""What is done to a stack equals what is done to its layers one by one."""

import copy
import math

import pytest
import torch
from oracles import attach, grads, repeating_model, wavy
from torch import nn
from torch.testing import assert_close

from kfac_train.curvature import stacks
from kfac_train.curvature.batching import are_finite
from kfac_train.preconditioner import solver


@pytest.mark.parametrize("method", ["inverse", "eigen"])
@pytest.mark.parametrize("step_control", ["fixed", "graft", "kl"])
@pytest.mark.parametrize("max_factor_dim", [1, 4, 64])
def test_the_update_is_the_same(monkeypatch, method, step_control, max_factor_dim):
    def update(model):
        settings = {"step_control": step_control, "max_factor_dim": max_factor_dim}
        preconditioner = attach(model, method=method, **settings)
        wavy(model(tokens)).backward()
        assert preconditioner.step()
        return grads(model), len(preconditioner._state.stacks)

    model, tokens = repeating_model(), torch.randint(7, (5, 6))
    together, few = update(copy.deepcopy(model))
    monkeypatch.setattr(stacks, "MAX_ELEMENTS_ON_CPU", 1)
    apart, many = update(model)
    assert (few, many) == (3, 6)
    assert_close(together, apart)


def test_a_cards_inverse_is_right_and_symmetric_to_the_bit(as_on_a_card):
    rows = torch.randn(3, 2, 50, 37).double()
    factors = rows.mT @ rows
    [inverse] = solver.decompose(factors, torch.tensor([0.5, 2, -1e3]).double(), "inverse")
    assert_close(inverse[1], torch.linalg.inv(factors[1] + 2 * torch.eye(37)))
    assert torch.equal(inverse[:2], inverse[:2].mT)
    assert solver.are_solved([inverse], 3).tolist() == [True, True, False]


def test_a_large_stack_is_worked_through_in_pieces():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(10)))
    sizes = [len(stack.layers) for stack in attach(model)._state.stacks]
    assert sizes == [4, 4, 2]


def test_each_non_finite_tensor_is_found():
    cases = [
        (torch.full((9,), 6e4, dtype=torch.float16), True),
        (torch.tensor([1e18, -1e18]), True),
        (torch.tensor([1.0, math.nan], dtype=torch.bfloat16), False),
        (torch.tensor([math.inf, -math.inf]), False),
        (torch.empty(0), True),
        (torch.ones(3).to(torch.float8_e4m3fn), True),
        (torch.tensor([0, math.inf]).to_sparse(), False),
        (torch.tensor([1e150], dtype=torch.float64), True),
    ]
    tensors, expected = zip(*cases)
    assert are_finite(tensors).tolist() == list(expected)
