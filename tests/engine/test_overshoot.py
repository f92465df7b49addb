"""On scarce labels, matrices go too far in each step, and the next step takes that back."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer import overfitting, step_size


class Run:
    """A classifier, and 60 examples with noisy labels."""

    def __init__(self, examples=60, is_regression=False, **settings):
        torch.manual_seed(0)
        self.inputs = torch.randn(examples + 1000, 24)
        self.labels = (self.inputs[:, :3] + 0.3 * torch.randn(examples + 1000, 3)).argmax(1)
        self.model = nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 3))
        self.optimizer = KFACOptimizer(self.model, **{"total_steps": 200} | settings)
        self.examples, self.is_regression = examples, is_regression

    def backward(self):
        self.optimizer.zero_grad()
        batch = torch.randint(self.examples, (32,))
        outputs, labels = self.model(self.inputs[batch]), self.labels[batch]
        if self.is_regression:
            F.mse_loss(outputs, self.inputs[batch, :3].sin()).backward()
        else:
            F.cross_entropy(outputs, labels).backward()

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
        return self

    @property
    def weight(self):
        return self.model[0].weight

    def excess(self):
        return self.optimizer.state[self.weight]["overshoot"].clone()


def overshoot_by(multiple, monkeypatch):
    monkeypatch.setattr(overfitting, "overshoot", lambda *_: torch.tensor(multiple))


@pytest.mark.parametrize("is_on_a_card", [False, True])
def test_weights_are_the_usual_ones_less_a_multiple_of_the_last_step(
    is_on_a_card, monkeypatch, request
):
    if is_on_a_card:
        request.getfixturevalue("as_on_a_card")
    monkeypatch.setattr("kfac_train.optimizer.step._decay", lambda *_: None)

    def path(multiple):
        """The gradients come from a model that stands still, so they are the same in both runs."""
        overshoot_by(multiple, monkeypatch)
        run, moves = Run(step_scale=0.1), []
        first = copy.deepcopy(run.model.state_dict())
        for _ in range(12):
            run.train(1)
            moves.append(run.weight.detach() - first["0.weight"])
            run.model.load_state_dict(first)
        return torch.stack(moves)

    usual = path(0.0)
    torch.testing.assert_close(path(0.5).cumsum(0), usual.cumsum(0) + 0.5 * usual)


def test_a_schedule_that_ends_at_zero_leaves_next_to_none_of_it_in_the_weights():
    run = Run().train(60)
    at_the_peak = run.excess().norm()
    assert "overshoots by" in str(run.optimizer.report())
    assert 0 < run.train(140).excess().norm() < 0.03 * at_the_peak


@pytest.mark.parametrize(
    "case",
    [
        {"total_steps": None},
        {"weight_decay": 0},
        {"lr": 1e-3},
        {"is_regression": True},
        {"examples": 500_000},
    ],
)
def test_it_needs_a_classifier_on_repeated_data_with_total_steps_and_the_automatic_decay(case):
    run = Run(**case).train(30)
    assert not run.excess().any()
    assert "overshoots" not in str(run.optimizer.report())


def test_a_large_model_keeps_no_copy_of_its_step(monkeypatch):
    with_copy = Run().train(30).optimizer.report().memory_bytes
    monkeypatch.setattr(step_size, "MAX_OVERSHOT_WEIGHTS", 100)
    optimizer = Run().train(30).optimizer
    assert all("overshoot" not in state for state in optimizer.state.values())
    assert with_copy - optimizer.report().memory_bytes == 4 * (24 * 32 + 32 * 3)


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
@pytest.mark.parametrize("cause", ["a bad batch", "no gradient", "a rate of zero"])
def test_a_matrix_that_takes_no_step_does_not_come_back_either(cause):
    run = Run().train(30)
    weight, excess = run.weight.detach().clone(), run.excess()
    run.backward()
    if cause == "a bad batch":
        run.weight.grad[0, 0] = torch.nan
    elif cause == "no gradient":
        run.weight.grad = None
    else:
        run.optimizer.param_groups[0]["lr"] = 0.0
    run.optimizer.step()
    assert excess.any() and torch.equal(run.excess(), excess) and torch.equal(run.weight, weight)


def test_a_resumed_run_takes_back_what_the_saved_one_overshot():
    whole, resumed = Run().train(33), Run()
    resumed.model.load_state_dict(whole.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(whole.optimizer.state_dict()))
    for run in whole, resumed:
        torch.manual_seed(1)
        run.train(10)
    assert whole.excess().any() and torch.equal(whole.weight, resumed.weight)


@pytest.mark.parametrize("cause", ["a given decay", "the end of the run"])
def test_the_first_step_without_it_takes_back_what_is_left(cause):
    run = Run(total_steps=50).train(30 if cause == "a given decay" else 50)
    if cause == "a given decay":
        run.optimizer.param_groups[0]["weight_decay"] = 0
    assert run.excess().any()
    with warnings.catch_warnings(action="ignore"):  # About the steps past the end.
        assert not run.train(1).excess().any()
