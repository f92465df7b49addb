"""KFACOptimizer with 16-bit weights, idle weights, bad batches and a loss scaler."""

import math
import warnings

import pytest
import torch
from budget import count
from optimizer_runs import batch, build, distance, loss_of, net, saved_and_loaded, train, weights
from oracles import assert_same, wavy
from torch import nn
from torch.testing import assert_close

from kfac_train import KFACOptimizer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_learn_at_a_small_rate(dtype, rung):
    """Every step is far below half the gap between two weights, so plain rounding would lose it."""

    def progress(own_dtype):
        model = net(dtype).to(own_dtype)
        optimizer = KFACOptimizer(model, 2e-5, weight_decay=0)
        before = weights(model)
        for parameter in model.parameters():
            parameter.grad = gradients[parameter.shape].to(own_dtype)
        for _ in range(40):
            optimizer.step()
        after = weights(model)
        if own_dtype == dtype:
            for name, parameter in model.named_parameters():
                error = optimizer.state[parameter]["rounding_error"]
                after[name] = after[name].float() * (1 + error * 2.0**-22)
        return {name: after[name].float() - before[name].float() for name in before}

    gradients = {p.shape: torch.randn(p.shape).to(dtype) for p in net().parameters()}
    expected = progress(torch.float32)
    for name, moved in progress(dtype).items():
        assert (moved - expected[name]).norm() < 0.1 * expected[name].norm(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_steps_and_decay_add_up_in_the_16_bit_weights_themselves(dtype):
    vector = nn.Parameter(torch.linspace(0.1, 0.2, 500).to(dtype))
    exact = nn.Parameter(vector.detach().float())
    start = exact.detach().clone()
    for parameter, make in ((vector, KFACOptimizer), (exact, torch.optim.AdamW)):
        optimizer, parameter.grad = (
            make([parameter], 2e-5, weight_decay=3),
            torch.ones_like(parameter),
        )
        for _ in range(100):
            optimizer.step()
    assert (vector - start).mean().item() == pytest.approx((exact - start).mean().item(), rel=0.1)


@pytest.mark.parametrize("how", ["cast", "loaded"])
@pytest.mark.parametrize(
    "types",
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float32, torch.float64),
    ],
)
def test_a_run_goes_on_in_another_precision(types, how):
    model, optimizer = build(types[0], lr=0.003)
    before = train(model, optimizer, range(5))
    state = saved_and_loaded(optimizer.state_dict())
    model.to(types[1])
    if how == "loaded":
        (optimizer := KFACOptimizer(model, update_freq=3)).load_state_dict(state)
    expected = train(*build(lr=0.003), range(9))
    assert distance(train(model, optimizer, range(5, 9)), expected) < 0.6 * distance(
        before, expected
    )
    assert ("rounding_error" in optimizer.state[model.head.weight]) == (types[1].itemsize == 2)


@pytest.mark.parametrize(
    ("name", "idle"),
    [
        ("hidden", slice(28)),
        ("head", slice(None)),
        ("embedding", slice(10)),
        ("embedding", slice(None)),
    ],
)
def test_rows_whose_gradient_is_zero_come_to_rest(name, idle, rung):
    model, optimizer = build(lr=0.001, weight_decay=0, betas=(0.5, 0.99), update_freq=None)
    weight, lengths = getattr(model, name).weight, []
    for step in range(18):
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
        weight.grad[idle] *= step < 6
        before = weight[idle].detach().clone()
        optimizer.step()
        lengths.append((weight[idle] - before).norm())
    assert lengths[-1] < 0.01 * lengths[5]


def poisoned(model, optimizer, value=math.nan):
    model.zero_grad()
    loss_of(model, batch(0)).backward()
    model.head.bias.grad[0] = value
    optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("step", "value"), [(3, math.nan), (5, math.inf)])
def test_a_bad_gradient_is_reported_and_changes_nothing(dtype, step, value, rung):
    def tensors():
        state = saved_and_loaded(optimizer.state_dict())["state"].values()
        return [
            {k: v for k, v in own.items() if k not in ("skips", "steps_taken")} for own in state
        ]

    model, optimizer = build(dtype, weight_decay=0.1)
    before, state = train(model, optimizer, range(step)), tensors()
    with pytest.warns(UserWarning, match="not finite") as caught:
        poisoned(model, optimizer, value)
    assert caught[0].filename == __file__ and "Skipped 1 " in str(optimizer.report())
    assert_same(weights(model), before)
    assert_same(tensors(), state)


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
def test_only_a_run_of_bad_gradients_raises_and_its_count_survives_a_resume():
    model, optimizer = build()
    for _ in range(9):
        poisoned(model, optimizer)
    train(model, optimizer, [0])
    for _ in range(9):
        poisoned(model, optimizer)
    other, resumed = build()
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    with pytest.raises(FloatingPointError, match="not finite in the last 10 steps"):
        poisoned(other, resumed)
    assert resumed.report().skipped_steps == 19


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("when", ["first", "later", "cast", "resumed", "left out by the loop"])
def test_a_bad_batch_does_not_poison_batch_norm(when, value):
    def make():
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        return model, KFACOptimizer(model)

    def step(x):
        optimizer.zero_grad()
        wavy(model(x.to(model[0].weight.dtype))).backward()
        optimizer.step()

    model, optimizer = make()
    for x in torch.randn(0 if when == "first" else 3, 8, 4):
        step(x + 5)
    if when == "cast":
        model.double()
    elif when == "resumed":
        states, (model, optimizer) = [model.state_dict(), optimizer.state_dict()], make()
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    before, bad = weights(model), torch.full((8, 4), value)
    if when == "left out by the loop":
        model(bad)
        step(torch.randn(8, 4))
    else:
        step(bad)
    for name in ("1.running_mean", "1.running_var", "mask"):
        assert_close(model.state_dict()[name], before[name])
    assert model.eval()(torch.ones(1, 4, dtype=model[0].weight.dtype)).isfinite().all()


def scaled_step(model, optimizer, scaler, step, unscale=False, overflow=False):
    model.zero_grad()
    scaler.scale(loss_of(model, batch(step)) * (1e38 if overflow else 1)).backward()
    if unscale:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1e3)
    with count() as budget:
        scaler.step(optimizer)
    scaler.update()
    return budget.host_reads


@pytest.mark.parametrize("lr", [None, 0.01])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.usefixtures("as_on_a_card")
def test_a_scaler_changes_no_step_and_never_waits(lr, unscale):
    (model, optimizer), reference = build(lr=lr), build(lr=lr)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_factor=8, growth_interval=1)
    for step in range(5):
        with warnings.catch_warnings(action="error"):
            assert scaled_step(model, optimizer, scaler, step, unscale, overflow=step == 2) == 0
        with warnings.catch_warnings(action="ignore"):
            poisoned(*reference) if step == 2 else train(*reference, [step])
    assert scaler.get_scale() > 2.0**15
    assert_close(weights(model), weights(reference[0]))


@pytest.mark.parametrize("unscale", [False, True])
def test_a_scale_that_falls_is_not_taken_for_a_falling_error(unscale):
    (model, optimizer), reference = build(lr=None), build(lr=None)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for step in range(10):
        scaled_step(model, optimizer, scaler, step, unscale, overflow=False)
        scaler.update(2.0 ** (28 - 2 * step))
    train(*reference, range(10))
    found, expected = (
        [own["scales"] for own in each.state.values() if "scales" in own]
        for each in (optimizer, reference[1])
    )
    assert_close(found, expected)


def test_a_scaler_may_take_many_steps_to_find_its_scale(rung):
    model, optimizer = build(update_freq=None)
    scaler, before = torch.amp.GradScaler("cpu", init_scale=2.0**32), loss_of(model, batch(0))
    for step in range(32):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(loss_of(model, batch(step))).backward()
        with warnings.catch_warnings(action="error"):
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**22 and loss_of(model, batch(0)) < 0.8 * before
