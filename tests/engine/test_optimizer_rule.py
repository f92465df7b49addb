"""KFACOptimizer's step against a dense float64 computation."""

import copy
import math

import pytest
import scipy.fft
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import wavy
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from transformers.pytorch_utils import Conv1D

from kfac_train import KFACOptimizer
from kfac_train.optimizer import ladder
from kfac_train.optimizer.factors import DenseFactor, LowRankFactor
from kfac_train.optimizer.roots import inverse_fourth_root, roots_of, rounds_for
from kfac_train.optimizer.rules import FULL, LOW, Rule, clip
from kfac_train.optimizer.rules import polar as newton_schulz

DAMPING = 0.1
LR, DECAY, BETA = 4.0, 0.003, 0.8  # The rate is above the automatic one, so it is not lengthened.


def power(matrix, exponent):
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def polar(matrix, rounds=3):
    """Muon's rounds, as what they do to singular values."""
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm(4)
    for _ in range(rounds):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def eye(size):
    return torch.eye(size).double()


def cosines(size, rank):
    return torch.from_numpy(
        scipy.fft.dct(eye(size).numpy(), 4, norm="ortho", axis=0)[:rank].T.copy()
    )


class DenseCovariance:
    matrix = None

    def add(self, samples):
        fresh = samples.T @ samples / samples.square().sum(0).mean()
        self.matrix = fresh if self.matrix is None else (self.matrix + fresh) / 2

    def damping(self):
        return DAMPING * self.matrix.diag() + 0.003

    def root(self):
        return power(self.matrix + self.damping() * eye(len(self.matrix)), -1 / 4)


class Unwhitened(DenseCovariance):
    def root(self):
        return eye(len(self.matrix))


class NystromCovariance(DenseCovariance):
    """After each batch, the Nyström approximation of the damped factor, with a flat rest."""

    def __init__(self, size, rank):
        self.basis = cosines(size, rank)

    def damping(self):
        return DAMPING

    def add(self, samples):
        super().add(samples)
        size, rank = self.basis.shape
        image = (self.matrix + DAMPING * eye(size)) @ self.basis
        top = image @ torch.linalg.inv(self.basis.T @ image) @ image.T
        self.basis = torch.linalg.qr(image).Q
        inside = self.basis @ self.basis.T
        top = top - DAMPING * inside
        self.matrix = top + (size - top.trace()) / (size - rank) * (eye(size) - inside)


class Clip:
    def __init__(self, size, rank):
        self.basis = cosines(size, rank)

    def __call__(self, matrix):
        if len(matrix) > matrix.shape[1]:
            return self(matrix.T).T
        (size, rank), total = self.basis.shape, matrix.square().sum()
        shifted = matrix @ matrix.T + 0.05 * total / size * eye(size)
        self.basis = torch.linalg.qr(shifted @ self.basis).Q
        top = self.basis.T @ matrix
        rest = ((total - top.square().sum()).clamp_min(0.01 * total) / (size - rank)).sqrt()
        clipped = top * (rest / top.norm(dim=1, keepdim=True)).clamp_max(1)
        return matrix + self.basis @ (clipped - top)


class Dense:
    """The rule for one matrix shaped (outputs, inputs), as the manual states it."""

    def __init__(self, neuron_axis=1, inputs=None, outputs=None, flatten=polar):
        self.momentum = self.moments = self.steps = 0
        self.inputs, self.outputs = inputs or DenseCovariance(), outputs or DenseCovariance()
        self.neuron_axis, self.flatten = neuron_axis, flatten

    def refresh(self, inputs, output_grads):
        self.inputs.add(inputs)
        self.outputs.add(output_grads)

    def direction(self, gradient):
        self.steps += 1
        self.momentum = BETA * self.momentum + (1 - BETA) * gradient
        ahead = BETA * self.momentum + (1 - BETA) * gradient
        left, right = self.outputs.root(), self.inputs.root()
        if self.neuron_axis:
            first_right = right @ right if isinstance(self.flatten, Clip) else right
            update = left @ self.flatten(left @ left @ ahead @ first_right) @ right
        else:
            update = left @ left @ ahead
        update /= update.square().mean().sqrt()
        squares = update.square().mean(self.neuron_axis, keepdim=True)
        self.moments = 0.99 * self.moments + 0.01 * squares
        return update / (self.moments / (1 - 0.99**self.steps) * (1 - 1e-6) + 1e-6).sqrt()


def follow(layer, inputs_of, samples_of, as_matrix, dense, is_head=False, **settings):
    head = nn.Identity() if is_head else nn.PReLU().double().requires_grad_(False)
    model = nn.Sequential(layer, head)
    optimizer = KFACOptimizer(model, LR, weight_decay=DECAY, update_freq=3, **settings)
    weight = next(layer.parameters())
    for step in range(8):
        optimizer.zero_grad()
        output = layer(x := inputs_of())
        output.retain_grad()
        wavy(head(output)).backward()
        gradient = as_matrix(weight.grad)
        if step in (0, 1, 2, 3, 6):
            dense.refresh(*samples_of(x, output.grad, gradient))
        expected = as_matrix(weight.detach()) * (1 - LR * DECAY)
        expected -= 0.2 * LR * dense.direction(gradient)
        optimizer.step()
        assert_close(as_matrix(weight.detach()), expected, rtol=0, atol=1e-6)


def follow_linear(inputs, outputs, dense, transposed=False, **settings):
    follow(
        (Conv1D(outputs, inputs) if transposed else nn.Linear(inputs, outputs)).double(),
        lambda: torch.randn(4, 5, inputs).double() + 1,
        lambda x, g, _: (x.flatten(0, 1), g.flatten(0, 1)),
        lambda w: w.T if transposed else w,
        dense,
        **settings,
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(7, 5), (13, 4), (4, 13), (50, 100)])
def test_linear(shape, transposed):
    follow_linear(*shape, Dense(), transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_head_is_whitened_on_the_side_of_its_inputs_alone(transposed):
    follow_linear(7, 5, Dense(outputs=Unwhitened()), transposed, is_head=True)


def test_a_side_past_the_limit_has_a_low_rank():
    follow_linear(20, 5, Dense(inputs=NystromCovariance(20, 8)), max_factor_dim=10)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(50, 40), (36, 45)])
def test_a_low_rung(inputs, outputs, transposed, monkeypatch):
    monkeypatch.setattr(ladder, "FLOPS_ALWAYS_ALLOWED", 0)
    monkeypatch.setattr(ladder, "RANKS", (3,))
    factors = NystromCovariance(inputs, 3), NystromCovariance(outputs, 3)
    follow_linear(inputs, outputs, Dense(1, *factors, Clip(min(inputs, outputs), 3)), transposed)


def test_convolution():
    follow(
        nn.Conv2d(2, 3, 3, 2, 1).double(),
        lambda: torch.randn(4, 2, 5, 5).double(),
        lambda x, g, _: (F.unfold(x, 3, 1, 1, 2).mT.flatten(0, 1), g.flatten(2).mT.flatten(0, 1)),
        lambda w: w.flatten(1),
        Dense(),
    )


def test_embedding():
    follow(
        nn.Embedding(9, 4).double(),
        lambda: torch.randint(8, (5, 3)),
        lambda x, g, _: (F.one_hot(x.flatten(), 9).double(), g.flatten(0, 1)),
        lambda w: w.T,
        Dense(neuron_axis=0),
    )


@pytest.mark.parametrize("rounds", [3, 5])
@pytest.mark.parametrize("shape", [(64, 64), (32, 200), (200, 32)])
@pytest.mark.parametrize("rank", [1, 8, 32])
def test_the_polar_step_is_bounded_and_near_in_bfloat16(rounds, shape, rank):
    matrix = torch.randn(shape[0], rank).double() @ torch.randn(rank, shape[1]).double()
    matrix /= matrix.norm()
    one = matrix.new_ones(1, 1, 1)
    found, expected = newton_schulz(matrix[None].clone(), rounds, one)[0], polar(matrix, rounds)
    assert_close(found * (scale := expected.norm() / found.norm()), expected)
    rounded = newton_schulz(matrix[None].bfloat16(), rounds, one.bfloat16())[0].double() * scale
    assert torch.linalg.matrix_norm(rounded, 2) < 1.4
    if rounds == 3:
        assert torch.linalg.matrix_norm(rounded - polar(matrix), 2) < 0.3


@pytest.mark.parametrize("shape", [(16, 16), (8, 40)])
def test_with_all_levelling_left_out_both_rules_keep_the_matrix(shape):
    matrix, one = torch.randn(1, *shape).double(), torch.ones(1, 1, 1).double()
    slack, power = (Rule(kind, shape, 1).softening(one, one) for kind in (FULL, LOW))
    assert F.cosine_similarity(newton_schulz(matrix.clone(), 3, slack), matrix, 2).min() > 0.999
    assert_close(clip(matrix.clone(), cosines(shape[0], 4)[None], power)[0], matrix)


@pytest.mark.parametrize("rank", [0, 3])
def test_the_trace_of_a_factors_root(rank):
    samples = torch.randn(40, 10).double() * torch.arange(10)
    exact = NystromCovariance(10, rank) if rank else DenseCovariance()
    exact.add(samples)
    factor, state = DenseFactor(10), {"factor": exact.matrix[None]}
    if rank:
        core = exact.basis.T @ exact.matrix @ exact.basis
        factor, state = LowRankFactor(10, rank), {"factor": core[None]}
    [of_core] = roots_of([factor.damped(state["factor"])], [10], torch.float64)
    expected = (exact.matrix @ exact.root() @ exact.root()).trace()
    assert_close(factor.root_trace(state, of_core)[0], expected)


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


@given(st.integers(2, 60), st.integers(1, 60), st.floats(0, 30), st.sampled_from([0.05, 1.0]))
def test_roots(size, rows, mean, damping):
    x = torch.randn(rows, size).double() + mean
    factor = x.T @ x / x.square().sum(0).mean()
    exact = power(factor + damping * torch.eye(size).double(), -1 / 4)
    for dtype, tolerance in ((torch.float64, 1e-7), (torch.float32, 1e-3)):
        rounds = rounds_for(size, damping, dtype)
        root = inverse_fourth_root(factor.to(dtype), damping, rounds, dtype)
        assert_close(root.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [5, 300])
@pytest.mark.parametrize(("rows", "mean"), [(1, 0), (3, 5), (400, 0), (400, 30)])
def test_the_iteration_finds_the_root_of_features_with_very_uneven_units(size, rows, mean, dtype):
    x = (torch.randn(rows, size).double() + mean) * (3 * torch.randn(size)).exp()
    exact = DenseCovariance()
    exact.add(x)
    matrix, damping = DenseFactor(size).damped(exact.matrix.float()[None])
    root = inverse_fourth_root(matrix, damping, rounds_for(size, damping, torch.float32), dtype)
    half = power(exact.root(), -1 / 2)
    assert torch.linalg.matrix_norm(half @ root[0].double() @ half - eye(size), 2) < 0.1


@pytest.mark.parametrize("size", [5, 27, 144, 300])
@pytest.mark.parametrize(("rows", "noise"), [(1, 0), (3, 0), (400, 0.1), (400, 100)])
def test_roots_in_bfloat16_are_near_in_every_direction(size, rows, noise):
    # Rows with few distinct values are the worst case: their rounding errors line up.
    x = (torch.randint(1, 4, (rows, size)) + noise * torch.randn(rows, size)).double()
    factor = x.T @ x / x.square().sum(0).mean()
    rounds, identity = rounds_for(size, 0.05, torch.float32), torch.eye(size).double()
    root = inverse_fourth_root(factor.float(), 0.05, rounds, torch.bfloat16).double()
    half = power(factor + 0.05 * identity, 1 / 8)
    assert torch.linalg.matrix_norm(half @ root @ half - identity, 2) < 0.1


def test_vectors_and_skipped_layers_take_adamws_step():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Conv1d(3, 3, 2)).double()
    model.phase = nn.Parameter(torch.randn(3, 2, dtype=torch.complex128))
    model.large = nn.ParameterList(torch.randn(2, 20_000).double().unbind())
    other = copy.deepcopy(model)
    for one in (model, other):  # A parameter with gaps in its memory.
        one[1].bias = nn.Parameter(torch.ones(4, 2).double()[:, 0])
    optimizers = [
        KFACOptimizer(model, LR, weight_decay=DECAY, skip_layers=["Linear", "2"]),
        torch.optim.AdamW(other.parameters(), LR, (BETA, 0.99), weight_decay=DECAY),
    ]
    for x in torch.randn(5, 2, 3, 4).double():
        for one, optimizer in zip((model, other), optimizers):
            optimizer.zero_grad()
            (wavy(one[:3](x)) + one.phase.abs().sum() + one.large[0].dot(one.large[1])).backward()
            optimizer.step()
    assert_close(model.state_dict(), other.state_dict())


class Projections(nn.Module):
    def __init__(self, name, sizes, fused):
        super().__init__()
        torch.manual_seed(0)
        weight = torch.randn(sum(sizes), 8).double()
        self.parts, self.head = nn.ModuleDict(), nn.PReLU().double().requires_grad_(False)
        for i, part in enumerate([weight] if fused else weight.split(sizes)):
            self.parts[name if fused else f"part{i}"] = layer = nn.Linear(8, len(part), bias=False)
            layer.weight = nn.Parameter(part.clone())

    def forward(self, x):
        output = torch.cat([part(x) for part in self.parts.values()], -1)
        return self.head(output * torch.logspace(-3, 0, output.shape[-1]).double())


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
        results.append(torch.cat([p.detach() for p in model.parts.parameters()]))
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped a step")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("steps_before", [0, 2, 3])
def test_a_non_finite_batch_touches_no_weight_and_no_tensor_of_the_state(value, steps_before):
    def step(x):
        optimizer.zero_grad()
        wavy(model(x)).backward()
        optimizer.step()
        states = optimizer.state.values()
        return [
            t.clone() for s in states for n, t in s.items() if torch.is_tensor(t) and n != "skips"
        ]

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
