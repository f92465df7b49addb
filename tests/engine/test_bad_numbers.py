"""Low precision, non-finite batches, degenerate factors and a failing solver."""

import math

import pytest
import torch
from oracles import EXACT, assert_same, attach, grads, images, small_cnn, solved, wavy
from torch import nn
from torch.testing import assert_close

from kfac_train import KFAC

METHODS = {"inverse": "cholesky_ex", "eigen": "eigh"}


def step(model, preconditioner, x):
    model.zero_grad()
    wavy(model(x)).backward()
    return preconditioner.step()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("steps_before", [0, 2, 3])
def test_a_non_finite_batch_changes_nothing(value, steps_before):
    model = small_cnn()
    preconditioner = attach(model)
    for seed in range(steps_before):
        step(model, preconditioner, images(seed=seed))
    before, bad = preconditioner.state_dict(), images()
    bad[3, 0, 2, 2] = value
    assert step(model, preconditioner, bad) is False
    assert grads(model) == {}
    assert_same(preconditioner.state_dict(), before)
    assert step(model, preconditioner, images()) is True


def test_grad_scaler_with_one_overflow():
    model, x = small_cnn().float(), images().float()
    expected = solved(model, lambda: wavy(model(x)))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    preconditioner = KFAC(model, optimizer, grad_scaler=scaler, **EXACT)
    for overflow in (True, False):
        optimizer.zero_grad()
        scaler.scale(wavy(model(x)) * (1e38 if overflow else 1)).backward()
        scaler.unscale_(optimizer)
        assert preconditioner.step() is not overflow
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), preconditioner.steps) == (512, 1)
    assert_close(grads(model), expected)


@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16(autocast):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    x = torch.randn(3000, 6) + 1

    def factors_of(model, x, autocast):
        preconditioner = attach(model, max_rows=None)
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            assert step(model, preconditioner, x)
        return [f for s in preconditioner.state_dict()["layers"].values() for f in s["factors"]]

    expected = factors_of(model, x, False)
    low = (
        factors_of(model, x, True)
        if autocast
        else factors_of(model.bfloat16(), x.bfloat16(), False)
    )
    for factor, exact in zip(low, expected):
        assert factor.dtype == torch.float32
        assert torch.linalg.eigvalsh(factor).min() > 0
        assert (factor - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "settings", [{}, {"damping": 1e-12}, {"kl_clip": 1e-3}, {"step_control": "graft"}]
)
@pytest.mark.parametrize("case", ["rank one", "constant", "dead", "zero gradient"])
def test_degenerate_factors_at_rate_zero(method, settings, case):
    layer = nn.Linear(5, 4)
    x = {"rank one": torch.randn(1, 5), "constant": torch.full((8, 5), 1e3)}.get(case)
    x = torch.randn(8, 5) * torch.tensor([1, 0, 1, 0, 1]) if x is None else x
    preconditioner = attach(layer, lr=0.0, method=method, **settings)
    (wavy(layer(x)) * (case != "zero gradient")).backward()
    assert preconditioner.step()
    assert layer.weight.grad.isfinite().all()
    assert layer.weight.grad.any() == (case != "zero gradient")
    assert preconditioner.report().solver_failures == 0


def sabotage(monkeypatch, method, how, dtypes):
    real = getattr(torch.linalg, METHODS[method])

    def broken(matrix):
        first, second = real(matrix)
        if matrix.dtype in dtypes and how == "raise":
            raise torch.linalg.LinAlgError("injected")
        return first * math.nan if matrix.dtype in dtypes else first, second

    monkeypatch.setattr(torch.linalg, METHODS[method], broken)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("how", ["raise", "nan"])
def test_solver_failure_policy(monkeypatch, method, how):
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(6, 4)
    preconditioner = attach(model, method=method, update_freq=1)
    step(model, preconditioner, x)
    good = grads(model)

    sabotage(monkeypatch, method, how, [torch.float32])
    step(model, preconditioner, x)
    assert_close(grads(model), good)
    report = preconditioner.report()
    assert (report.solver_retries, report.solver_failures) == (1, 0)

    sabotage(monkeypatch, method, how, [torch.float64])
    step(model, preconditioner, torch.randn(6, 4))
    step(model, preconditioner, x)
    assert_close(grads(model), good)
    assert preconditioner.report().solver_failures == 2
    with pytest.raises(RuntimeError, match="layer '0'"):
        for _ in range(3):
            step(model, preconditioner, x)
