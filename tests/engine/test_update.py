"""Damping, step control, averaging, sampling and schedules, against their formulae."""

import math

import pytest
import torch
from oracles import EXACT, attach, dense_solve, factors, grads, solved, wavy, with_ones
from torch import nn
from torch.testing import assert_close

from kfac_train import KFAC


@pytest.fixture
def layer():
    return nn.Linear(6, 4).double()


def batch(seed=0, count=9):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)).double()


def by_hand(layer, x):
    """A, G and the raw gradient."""
    output = layer(x)
    [output_grad] = torch.autograd.grad(wavy(output), output)
    return *factors(with_ones(x), output_grad, len(x)), output_grad.T @ with_ones(x)


def matrix(layer):
    return torch.cat([layer.weight.grad, layer.bias.grad[:, None]], 1)


def stepped(layer, **settings):
    solved(layer, lambda: wavy(layer(batch())), **settings)
    return matrix(layer)


def shifted_solve(a, g, gradient, a_shift, g_shift):
    return dense_solve(
        a + a_shift * torch.eye(7).double(), g + g_shift * torch.eye(4).double(), gradient, 0
    )


def test_inverse_splits_absolute_damping_by_trace(layer):
    a, g, raw = by_hand(layer, batch())
    pi = (a.diag().mean() / g.diag().mean()).sqrt()
    expected = shifted_solve(a, g, raw, 0.2 * pi, 0.2 / pi)
    assert_close(stepped(layer, method="inverse", damping=0.04), expected)


@pytest.mark.parametrize("method", ["inverse", "eigen"])
def test_relative_damping(layer, method):
    a, g, raw = by_hand(layer, batch())
    expected = shifted_solve(a, g, raw, 0.4 * a.diag().mean(), 0.4 * g.diag().mean())
    assert_close(stepped(layer, method=method, damping=None, relative_damping=0.4), expected)


def test_step_controls(layer):
    a, g, raw = by_hand(layer, batch())
    v = dense_solve(a, g, raw)
    unit = v / v.norm()
    assert_close(stepped(layer, step_control="fixed", step_size=0.3), unit * 0.3 * math.sqrt(4))
    assert_close(stepped(layer, step_control="graft", step_size=2), unit * 2 * raw.norm())
    assert_close(stepped(layer, step_control=None, kl_clip=1e9), v)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("distinct", "length"), [(2, 2.0), (25, 5.0)])
def test_an_embeddings_fixed_step_follows_the_tokens_looked_up(distinct, length, sparse):
    table = nn.Embedding(1000, 4, padding_idx=0, sparse=sparse).double()
    tokens = torch.arange(distinct + 1).repeat(3)
    solved(table, lambda: wavy(table(tokens)), step_control="fixed", step_size=0.3)
    assert table.weight.grad.to_dense().norm().item() == pytest.approx(0.3 * length)


def test_kl_clip_uses_each_groups_live_rate(layer):
    a, g, raw = by_hand(layer, batch())
    v = dense_solve(a, g, raw)
    optimizer = torch.optim.SGD([{"params": [layer.weight]}, {"params": [layer.bias]}], lr=1)
    preconditioner = KFAC(layer, optimizer, **EXACT | {"step_control": None, "kl_clip": 1e-4})
    optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.5, 0.2
    wavy(layer(batch())).backward()
    preconditioner.step()
    change = 0.5**2 * (v * raw)[:, :-1].sum() + 0.2**2 * (v * raw)[:, -1].sum()
    assert_close(matrix(layer), v * (1e-4 / change).sqrt())


@pytest.mark.parametrize(("limit", "blocks"), [(3, [4, 3]), (6, [7])])
def test_a_wide_side_is_block_diagonal(layer, limit, blocks):
    a, g, raw = by_hand(layer, batch())
    a = a * torch.block_diag(*(torch.ones(size, size) for size in blocks))
    g = g * torch.block_diag(*[torch.ones(2, 2)] * 2) if limit < 4 else g
    assert_close(stepped(layer, max_factor_dim=limit), dense_solve(a, g, raw))


@pytest.mark.parametrize("method", ["inverse", "eigen"])
def test_a_very_wide_side_is_diagonal(method):
    layer = nn.Linear(6, 60).double()
    a, g, raw = by_hand(layer, batch())
    a, g = (
        a + 0.3 * a.diag().mean() * torch.eye(7).double(),
        (g.diag() + 0.3 * g.diag().mean()).diag(),
    )
    result = stepped(layer, max_factor_dim=7, method=method, damping=None, relative_damping=0.3)
    assert_close(result, dense_solve(a, g, raw, 0))


def test_average_and_frequencies_follow_their_schedules(layer):
    def damping(step):
        return 0.1 if step < 5 else 0.05

    preconditioner = attach(
        layer, **EXACT | {"damping": damping}, factor_update_freq=3, update_freq=6, factor_decay=0.7
    )
    average = used = None
    for step in range(14):
        *fresh, raw = by_hand(layer, batch(step))
        if step % 3 == 0 or step in (1, 2):
            average = [0.7 * old + 0.3 * new for old, new in zip(average or fresh, fresh)]
        if step % 6 == 0 or step in (1, 2, 4):
            used = average
        layer.zero_grad()
        wavy(layer(batch(step))).backward()
        preconditioner.step()
        assert_close(matrix(layer), dense_solve(*used, raw, damping(step)))


def test_num_terms_states_a_token_mean(layer):
    x = batch(count=12)
    expected = solved(layer, lambda: layer(x).sin().sum() / 12)
    layer.zero_grad()
    preconditioner = attach(layer, **EXACT)
    (layer(x.view(3, 4, 6)).sin().sum() / 12).backward()
    preconditioner.step(num_terms=12)
    assert_close(grads(layer), expected)


def test_sampled_factors_are_close_and_leave_the_global_generator_alone(layer):
    x = batch(count=40_000)
    preconditioner = attach(layer, max_rows=4_000)
    before = torch.get_rng_state()
    wavy(layer(x)).backward()
    preconditioner.step()
    assert torch.equal(before, torch.get_rng_state())
    for sampled, exact in zip(
        preconditioner.state_dict()["layers"][""]["factors"], by_hand(layer, x)
    ):
        assert 0 < (sampled[0, 0] - exact).norm() / exact.norm() < 0.1


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({"update_freq": 10}, range(21), [0, 1, 2, 4, 8, 10, 20]),
        ({}, range(22, 30), [22, 23, 24, 26, 28]),
        ({}, range(205, 261), [207, 216, 230, 240, 250, 260]),
    ],
)
def test_steps_between_factor_updates_gather_nothing(layer, settings, steps, expected):
    preconditioner = attach(layer, **settings)
    tapped = []
    for step in range(steps.stop):
        layer.zero_grad()
        output = layer(batch())
        tapped += [step] * ("Tap" in output.grad_fn.name())
        wavy(output).backward()
        preconditioner.step()
    assert [step for step in tapped if step in steps] == expected


def test_diagnostics_measure_the_step_without_changing_it(layer):
    a, g, raw = by_hand(layer, batch())
    settings = {"damping": None, "relative_damping": 0.1}
    expected = stepped(layer, **settings)
    layer.zero_grad()
    preconditioner = attach(layer, **EXACT | settings)
    preconditioner.request_diagnostics()
    wavy(layer(batch())).backward()
    preconditioner.step()
    found = preconditioner.diagnostics()
    assert torch.equal(matrix(layer), expected)
    angle = torch.cosine_similarity(raw.flatten(), expected.flatten(), 0).acos().rad2deg()
    assert found["angle_degrees/model"] == pytest.approx(angle.item())
    condition = torch.linalg.cond(a + 0.1 * a.diag().mean() * torch.eye(7))
    assert found["input_condition/model"] == pytest.approx(condition.item())
    phases = ("statistics", "factors", "decomposition", "preconditioning")
    assert all(found[f"seconds/{phase}"] > 0 for phase in phases)


@pytest.mark.parametrize(
    "settings",
    [
        {"damping": -1},
        {"damping": float("nan")},
        {"damping": 1, "relative_damping": 1},
        {"update_freq": 0},
        {"update_freq": lambda step: 1.5},
        {"factor_decay": 1},
        {"method": "svd"},
        {"kl_clip": 1, "step_control": "fixed"},
        {"strategy": "mem-opt", "grad_worker_fraction": 0.5},
        {"skip_layers": ["("]},
        {"max_rows": 0},
    ],
)
def test_a_bad_setting_is_named(layer, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        attach(layer, **settings)
