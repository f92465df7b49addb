"""KFACOptimizer's step against a dense float64 computation."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import wavy
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from kfac_train import KFACOptimizer
from kfac_train.optimizer.roots import inverse_fourth_root, rounds_for

LR, DECAY = 0.1, 0.3


def power(matrix, exponent):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def polar(matrix):
    """Muon's five rounds, as what they do to singular values."""
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


class Dense:
    """The rule for one matrix, as the manual states it."""

    def __init__(self, neuron_axis=1, blocks=(None, None), decay=0.8):
        self.decay = decay
        self.momentum = self.moments = self.steps = 0
        self.factors, self.neuron_axis, self.blocks = None, neuron_axis, blocks

    def refresh(self, inputs, output_grads):
        fresh = []
        for rows, blocks in zip((inputs, output_grads), self.blocks):
            mask = torch.block_diag(*(torch.ones(n, n) for n in blocks or [rows.shape[1]]))
            fresh.append(rows.T @ rows * mask / rows.square().sum(0).mean())
        pairs = zip(self.factors or fresh, fresh)
        self.factors = [self.decay * old + (1 - self.decay) * new for old, new in pairs]

    def step(self, weight, gradient):
        self.steps += 1
        self.momentum = 0.9 * self.momentum + 0.1 * gradient
        right, left = (
            power(factor + damping * torch.eye(len(factor)).double(), -1 / 4)
            for factor, damping in zip(self.factors, (0.3, 1.0))
        )
        update = left @ (0.9 * self.momentum + 0.1 * gradient) @ right
        update = left @ (polar(update) if self.neuron_axis else update) @ right
        update /= update.square().mean().sqrt()
        squares = update.square().mean(self.neuron_axis, keepdim=True)
        self.moments = 0.99 * self.moments + 0.01 * squares
        update /= (self.moments / (1 - 0.99**self.steps)).sqrt() + 1e-3
        return weight * (1 - LR * DECAY) - 0.2 * LR * update


def follow(model, inputs_of, rows_of, as_matrix, dense, period=3, **settings):
    optimizer = KFACOptimizer(model, LR, weight_decay=DECAY, update_freq=period, **settings)
    weight = next(model.parameters())
    for step in range(8):
        optimizer.zero_grad()
        output = model(x := inputs_of())
        output.retain_grad()
        wavy(output).backward()
        gradient = as_matrix(weight.grad)
        if step in ((0, 1, 2, 3, 6) if period == 3 else (0, 1, 2, 4)):
            dense.refresh(*rows_of(x, output.grad, gradient))
        expected = dense.step(as_matrix(weight.detach()), gradient)
        optimizer.step()
        assert_close(as_matrix(weight.detach()), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("limit", "blocks"), [(1024, (None, None)), (4, ([4, 3], [3, 2]))])
def test_linear(limit, blocks):
    follow(
        nn.Linear(7, 5).double(),
        lambda: torch.randn(4, 3, 7).double() + 1,
        lambda x, g, _: (x.flatten(0, 1), g.flatten(0, 1)),
        lambda w: w,
        Dense(blocks=blocks),
        max_factor_dim=limit,
    )


@pytest.mark.parametrize(("period", "decay"), [(3, 0.8), (20, 0.64)])
def test_convolution(period, decay):
    follow(
        nn.Conv2d(2, 3, 3, 2, 1).double(),
        lambda: torch.randn(4, 2, 5, 5).double(),
        lambda x, g, _: (F.unfold(x, 3, 1, 1, 2).mT.flatten(0, 1), g.flatten(2).mT.flatten(0, 1)),
        lambda w: w.flatten(1),
        Dense(decay=decay),
        period,
    )


def test_embedding():
    follow(
        nn.Embedding(9, 4).double(),
        lambda: torch.randint(8, (5, 3)),
        lambda x, g, _: (F.one_hot(x.flatten(), 9).double(), g.flatten(0, 1)),
        lambda w: w.T,
        Dense(neuron_axis=0),
    )


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(4, 6).double())

    def forward(self, x):
        return x * self.table


def test_a_matrix_without_rows_takes_factors_from_its_gradient():
    follow(
        Table(),
        lambda: torch.randn(3, 4, 6).double(),
        lambda x, _, g: (g, g.T),
        lambda w: w,
        Dense(),
    )


@given(st.integers(2, 60), st.integers(1, 60), st.floats(0, 30), st.sampled_from([0.3, 1.0]))
def test_roots(size, rows, mean, damping):
    x = torch.randn(rows, size).double() + mean
    factor = x.T @ x / x.square().sum(0).mean()
    exact = power(factor + damping * torch.eye(size).double(), -1 / 4)
    for dtype, tolerance in ((torch.float64, 1e-7), (torch.float32, 1e-3)):
        rounds = rounds_for(size, damping, dtype)
        root = inverse_fourth_root(factor.to(dtype), damping, rounds, dtype)
        assert_close(root.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("size", [5, 27, 144, 300])
@pytest.mark.parametrize(("rows", "noise"), [(1, 0), (3, 0), (400, 0.1), (400, 100)])
def test_roots_in_bfloat16_are_near_in_every_direction(size, rows, noise):
    # Rows with few distinct values are the worst case: their rounding errors line up.
    x = (torch.randint(1, 4, (rows, size)) + noise * torch.randn(rows, size)).double()
    factor = x.T @ x / x.square().sum(0).mean()
    rounds, identity = rounds_for(size, 0.3, torch.float32), torch.eye(size).double()
    root = inverse_fourth_root(factor.float(), 0.3, rounds, torch.bfloat16).double()
    half = power(factor + 0.3 * identity, 1 / 8)
    assert torch.linalg.matrix_norm(half @ root @ half - identity, 2) < 0.1


def test_vectors_and_skipped_layers_take_adamws_step():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Conv1d(3, 3, 2)).double()
    model.phase = nn.Parameter(torch.randn(3, 2, dtype=torch.complex128))
    other = copy.deepcopy(model)
    for one in (model, other):  # A parameter with gaps in its memory.
        one[1].bias = nn.Parameter(torch.ones(4, 2).double()[:, 0])
    optimizers = [
        KFACOptimizer(model, LR, weight_decay=DECAY, skip_layers=["Linear", "2"]),
        torch.optim.AdamW(other.parameters(), LR, (0.9, 0.99), weight_decay=DECAY),
    ]
    for x in torch.randn(5, 2, 3, 4).double():
        for one, optimizer in zip((model, other), optimizers):
            optimizer.zero_grad()
            (wavy(one(x)) + one.phase.abs().sum()).backward()
            optimizer.step()
    assert_close(model.state_dict(), other.state_dict())


@pytest.mark.parametrize("loss_scale", [1e-12, 1, 1e12])
def test_a_step_has_adamws_size_at_any_scale_of_the_loss(loss_scale):
    model = nn.Sequential(nn.Linear(40, 90), nn.ReLU(), nn.Linear(90, 10))
    optimizer = KFACOptimizer(model, 1e-3, weight_decay=0)
    for _ in range(12):
        before = [layer.weight.detach().clone() for layer in model[::2]]
        optimizer.zero_grad()
        (
            F.cross_entropy(model(torch.randn(64, 40)), torch.randint(10, (64,))) * loss_scale
        ).backward()
        optimizer.step()
        for layer, old in zip(model[::2], before):
            assert (layer.weight - old).square().mean().sqrt().item() == pytest.approx(
                2e-4, rel=0.1
            )


class Projections(nn.Module):
    def __init__(self, name, sizes, fused):
        super().__init__()
        torch.manual_seed(0)
        weight = torch.randn(sum(sizes), 8).double()
        self.parts = nn.ModuleDict()
        for i, part in enumerate([weight] if fused else weight.split(sizes)):
            self.parts[name if fused else f"part{i}"] = layer = nn.Linear(8, len(part), bias=False)
            layer.weight = nn.Parameter(part.clone())

    def forward(self, x):
        output = torch.cat([part(x) for part in self.parts.values()], -1)
        return output * torch.logspace(-3, 0, output.shape[-1]).double()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("qkv", [8] * 3), ("qkv_proj", [8, 2, 2]), ("c_attn", [8] * 3), ("gate_up_proj", [12] * 2)],
)
def test_a_fused_projection_steps_as_its_pieces_would(name, sizes):
    results = []
    for fused in (True, False):
        optimizer = KFACOptimizer(model := Projections(name, sizes, fused), LR)
        for x in torch.randn(4, 5, 3, 8).double():
            optimizer.zero_grad()
            wavy(model(x)).backward()
            optimizer.step()
        results.append(torch.cat([p.detach() for p in model.parameters()]))
    assert_close(*results)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("steps_before", [0, 2, 3])
def test_a_non_finite_batch_touches_no_weight_and_no_tensor_of_the_state(value, steps_before):
    def step(x):
        optimizer.zero_grad()
        wavy(model(x)).backward()
        optimizer.step()
        states = optimizer.state.values()
        return [t.clone() for s in states for t in s.values() if isinstance(t, torch.Tensor)]

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    optimizer = KFACOptimizer(model, LR)
    states = [step(x) for x in torch.randn(steps_before, 6, 4)]
    weights, bad = copy.deepcopy(model.state_dict()), torch.randn(6, 4)
    bad[1] = value
    after = step(bad)
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert_close(after, states[-1] if states else after, rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in step(torch.randn(6, 4)))
    assert not torch.equal(model[0].weight, weights["0.weight"])
    assert "Skipped 1 non-finite" in str(optimizer.report())


def test_rows_whose_gradient_is_masked_stay_frozen():
    layer = nn.Linear(6, 5)
    layer.weight.register_hook(lambda grad: grad * (torch.arange(5) > 2)[:, None])
    optimizer, before = KFACOptimizer(layer, LR, weight_decay=0), layer.weight.detach().clone()
    for x in torch.randn(3, 7, 6):
        optimizer.zero_grad()
        wavy(layer(x)).backward()
        optimizer.step()
    assert (layer.weight != before).any(1).tolist() == [False] * 3 + [True] * 2
