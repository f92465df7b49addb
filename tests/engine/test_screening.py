"""Gradients that are huge, tiny, far from the usual or missing, and parameters that are swapped."""

import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optimizer_runs import TOKENS, batch, build, distance, loss_of, net, train, weights
from oracles import assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kfac_train import KFACOptimizer
from kfac_train.curvature import batching
from kfac_train.optimizer import roots


@pytest.fixture(params=["CPU", "card"])
def both_paths(request):
    if request.param == "card":
        request.getfixturevalue("as_on_a_card")


@pytest.mark.usefixtures("rung", "both_paths")
@settings(max_examples=6)
@given(st.lists(st.lists(st.integers(-44, 36), min_size=7, max_size=7), min_size=6, max_size=6))
def test_gradients_of_any_sizes_move_no_matrix_by_more_than_twice_its_length(exponents):
    """A named rate's length is at most the rate. Each parameter has its own scale in each step."""
    model, optimizer = build(lr=1e-3, weight_decay=0)
    for step, own in enumerate(exponents):
        before = weights(model)
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
        for parameter, exponent in zip(model.parameters(), own):
            parameter.grad *= 10.0**exponent
        with warnings.catch_warnings(action="error"):
            optimizer.step()
        for name, after in weights(model).items():
            limit = 2.001e-3 if after.ndim > 1 else 4e-3
            assert (after - before[name]).square().mean().sqrt() <= limit, name
    assert all(
        v.isfinite().all()
        for s in optimizer.state.values()
        for v in s.values()
        if torch.is_tensor(v)
    )


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("lr", [None, 0.01])
def test_a_loss_of_1e30_times_the_usual_scale_trains(lr):
    model, optimizer = build(lr=lr)
    before = loss_of(model, batch(99))
    train(model, optimizer, range(15), loss=lambda model, x: 1e30 * loss_of(model, x))
    assert loss_of(model, batch(99)) < 0.8 * before and not optimizer.report().skipped_steps


@pytest.mark.parametrize("lr", [None, 0.003])
@pytest.mark.parametrize("first", [0, 3, 9])
def test_three_batches_with_a_huge_and_wrong_loss_hardly_set_a_run_back(lr, first):
    def run(scale):
        model, optimizer = build(lr=lr, total_steps=60, update_freq=None)
        for step in range(60):
            own = scale if first <= step < first + 3 else 1
            train(model, optimizer, [step], loss=lambda m, x, own=own: own * loss_of(m, x))
        return loss_of(model, batch(99)).item()

    untrained = loss_of(net(), batch(99)).item()
    assert untrained - run(-1e15) > 0.75 * (untrained - run(1))


@pytest.mark.parametrize("lr", [None, 0.003])
def test_a_class_that_most_batches_lack_gets_about_its_probability(lr):
    """One batch in twenty has a positive, and a gradient of many times the mean."""
    hidden = [nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()]
    model, steps = nn.Sequential(*hidden, nn.Linear(32, 1)), 400
    optimizer = KFACOptimizer(model, lr, total_steps=steps)
    for step, x in enumerate(torch.randn(steps, 16, 4)):
        y = (torch.arange(16) < (step % 20 == 9))[:, None].float()
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(x), y).backward()
        optimizer.step()
    assert 1 / 5 < model(torch.randn(500, 4)).sigmoid().mean() * 320 < 5


def test_a_falling_gradient_keeps_whole_steps_and_a_jump_shortens_them_for_a_while():
    weight, lengths = nn.Parameter(torch.zeros(2, 2).double()), []
    optimizer = KFACOptimizer([weight], 1.5, weight_decay=0, curvature=False)
    for size in [0.7**step for step in range(30)] + [0.9] + [0.7**30] * 1100:
        before, weight.grad = weight.detach().clone(), size * torch.eye(2).double()
        optimizer.step()
        lengths.append((weight - before).norm().item())
    shares = torch.tensor(lengths) / lengths[0]
    assert shares[:30].min() > 0.999 and 1 / 8 <= shares.min() < 1 / 4 and shares[-1] > 0.999


def test_gradients_between_many_of_zero_count_in_full():
    ours, theirs = (nn.Parameter(torch.zeros(5)) for _ in range(2))
    settings = {"lr": 0.1, "betas": (0.8, 0.99), "weight_decay": 0}
    optimizers = KFACOptimizer([ours], **settings), torch.optim.AdamW([theirs], **settings)
    for step, gradient in enumerate(torch.randn(100, 5)):
        for parameter, optimizer in zip((ours, theirs), optimizers):
            parameter.grad = gradient * (step % 20 == 3)
            optimizer.step()
    assert torch.allclose(ours, theirs, atol=1e-5)


def test_layers_that_are_frozen_in_turns_go_on_being_refreshed():
    model, optimizer = build()
    for step in range(10):
        model.hidden.requires_grad_(step % 2 == 0), model.head.requires_grad_(step % 2 == 1)
        before = optimizer.state[model.head.weight].get("factors", torch.zeros(1)).sum().item()
        train(model, optimizer, [step])
    assert optimizer.state[model.head.weight]["factors"].sum() != before


def test_a_count_may_be_a_plain_number_and_the_first_step_in_inference_mode():
    model, optimizer = build()
    loss_of(model, batch(0)).backward()
    torch.inference_mode()(optimizer.step)()
    optimizer.state[model.head.bias]["step"] = 1
    assert_same(train(model, optimizer, range(1, 4)), train(*build(), range(4)))


def test_the_two_paths_of_the_screen_agree():
    def run():
        model, optimizer = build(torch.float64)
        for step, scale in enumerate([1, 3, 1e4, 0, 1e-3, 50, 1, 1]):
            train(model, optimizer, [step], loss=lambda m, x, scale=scale: scale * loss_of(m, x))
        return weights(model)

    on_host = run()
    with mock.patch.object(batching, "is_on_host", lambda tensor: False):
        assert distance(run(), on_host) < 1e-5 * distance(weights(net()), on_host)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_automatic_decay_spares_rows_and_columns_without_a_gradient(dtype, rung):
    """Half of the tokens never occur, and the hidden layer never sees its first inputs."""
    model, optimizer = build(dtype, total_steps=12)
    model.embedding.register_forward_hook(lambda _, x, y: y * (torch.arange(48) > 3))
    before = weights(model)
    after = train(model, optimizer, range(12), loss=lambda m, x: loss_of(m, x % (TOKENS // 2)))
    assert_same(after["embedding.weight"][TOKENS // 2 :], before["embedding.weight"][TOKENS // 2 :])
    assert_same(after["hidden.weight"][:, :4], before["hidden.weight"][:, :4])
    assert (after["hidden.weight"] != before["hidden.weight"])[:, 4:].float().mean() > 0.9


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_parameter_without_a_gradient_is_left_as_it_is(dtype):
    model, optimizer = build(dtype, lr=0.01, weight_decay=0.5)
    train(model, optimizer, range(5))
    optimizer.zero_grad()
    loss_of(model, batch(5)).backward()
    absent = [model.hidden.weight, model.hidden.bias]
    model.hidden.zero_grad()

    def values():
        states = [optimizer.state[p] for p in absent]
        tensors = [v for own in states for v in own.values() if torch.is_tensor(v)]
        return [tensor.detach().clone() for tensor in (*absent, *tensors)]

    before, head, versions = values(), model.head.weight.clone(), [p._version for p in absent]
    optimizer.step()
    assert_same(values(), before)
    assert versions == [p._version for p in absent] and (model.head.weight != head).any()


def test_a_step_after_the_forward_pass_is_noticed_by_autograd():
    model, optimizer = build()
    loss_of(model, batch(0)).backward()
    stale = loss_of(model, batch(1))
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_frozen_weights_state_keeps_no_other_memory_alive():
    model, optimizer = build()
    train(model, optimizer, range(2))
    model.hidden.requires_grad_(False)
    train(model, optimizer, [2])
    for value in optimizer.state[model.hidden.weight].values():
        assert not torch.is_tensor(value) or value.untyped_storage().nbytes() == value.nbytes


@pytest.mark.parametrize("given", ["model", "parameters"])
def test_parameters_that_are_swapped_for_flat_ones_are_refused(given):
    """DeepSpeed's ZeRO does this to each group."""
    model = net()
    optimizer = KFACOptimizer(model if given == "model" else model.parameters())
    flat = nn.utils.parameters_to_vector(model.parameters()).detach().requires_grad_()
    optimizer.param_groups[0]["params"], flat.grad = [flat], torch.ones_like(flat)
    with pytest.raises(ValueError, match="DeepSpeed is not supported.*fully_shard"):
        optimizer.step()


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.usefixtures("rung", "as_on_a_card")
def test_a_device_without_float64_or_fused_kernels_trains(monkeypatch):
    """That is Apple's MPS. The fused kernels also lose bfloat16 momentum on some torch releases."""
    expected = train(*build(), range(6))
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda self: True), raising=False)
    for module in ("factors", "rules", "guard"):
        monkeypatch.setattr(f"kfac_train.optimizer.{module}.widest_dtype", lambda _: torch.float32)
    with Operations() as seen:
        found = train(*build(), range(6))
    assert not any("fused" in name or name == "segment_reduce" for name in seen.names)
    assert distance(found, expected) < 0.01 * distance(weights(net()), expected)


@pytest.mark.usefixtures("as_on_a_card")
def test_roots_are_taken_in_true_float32(monkeypatch):
    solve, precisions = roots.inverse_fourth_root, set()

    def watched(*arguments):
        precisions.add(torch.backends.cuda.matmul.allow_tf32)
        return solve(*arguments)

    monkeypatch.setattr(roots, "inverse_fourth_root", watched)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        train(*build(), range(2))
        assert precisions == {False} and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
