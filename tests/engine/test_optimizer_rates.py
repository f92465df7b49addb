"""A rate that the user names is a rate. Without one, schedulers give only the shape."""

import itertools

import pytest
import torch
from optimizer_runs import batch, build, distance, loss_of, net, train, weights
from oracles import assert_same
from torch.optim import lr_scheduler
from torch.testing import assert_close

from kfac_train import KFACOptimizer

STEPS = range(4)


def root_mean_square(tensor):
    return tensor.square().mean().sqrt().item()


def in_a_group(model, lr):
    return KFACOptimizer([{"params": model.parameters(), "lr": lr}])


def as_a_tensor(model, lr):
    return KFACOptimizer(model, torch.tensor(lr, dtype=torch.float64))


@pytest.mark.parametrize("lr", [2e-5, 2.0**-10])
@pytest.mark.parametrize("make", [in_a_group, as_a_tensor])
def test_a_rate_means_the_same_however_it_is_named(make, lr):
    model = net()
    optimizer = make(model, lr)
    assert_close(train(model, optimizer, STEPS), train(*build(lr=lr, update_freq=None), STEPS))
    assert f"for lr={lr:.3g}" in optimizer.report().summary()


def test_one_cycle_names_its_rate_and_needs_no_lr():
    pairs = build(), build(lr=0.01)
    results = [train(m, o, STEPS, lr_scheduler.OneCycleLR(o, 0.01, 6)) for m, o in pairs]
    assert_same(*results)


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.003, total_steps=6),
        lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.003, 2),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 6),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 6),
    ],
)
@pytest.mark.parametrize("as_type", [float, torch.tensor])
def test_a_named_step_follows_its_schedule_and_is_about_as_long_as_adamws(make, as_type):
    model, optimizer = build(lr=as_type(0.003), weight_decay=0)
    scheduler = make(optimizer)
    for step in STEPS:
        before, rate = model.hidden.weight.detach().clone(), float(scheduler.get_last_lr()[0])
        moved = train(model, optimizer, [step], scheduler)["hidden.weight"] - before
        assert 0.1 * rate <= root_mean_square(moved) <= 2 * rate


def test_a_higher_rate_never_gives_a_shorter_step(rung):
    """The weights are put back after each step, so all rates see the same gradients."""
    lengths = []
    for lr in [1e-6, 1e-4, 5e-4, 2.0**-10, 2e-3, 5e-3, 0.02, 0.1, 0.9]:
        model, optimizer = build(torch.float64, lr=lr, weight_decay=0)
        start = weights(model)
        for step in range(3):
            model.load_state_dict(start)
            after = train(model, optimizer, [step])
        lengths.append(torch.stack([(after[name] - start[name]).norm() for name in start]))
    for lower, higher in itertools.pairwise(lengths):
        assert (higher >= lower * (1 - 1e-6)).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda o: None,
        lambda o: lr_scheduler.CosineAnnealingLR(o, 20),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, step / 3)),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o, 0.01, total_iters=3), lr_scheduler.StepLR(o, 9)], [3]
        ),
    ],
)
def test_the_automatic_rate_learns_under_any_scheduler(make, rung):
    model, optimizer = build(update_freq=None)
    assert "will be chosen automatically" in optimizer.report().summary()
    before = loss_of(model, batch(99))
    train(model, optimizer, range(14), make(optimizer))
    assert loss_of(model, batch(99)) < 0.9 * before
    assert f"{optimizer.rate_in_use():.3g}, chosen automatically" in str(optimizer.report())


def test_a_scheduler_scales_the_automatic_step_and_the_rate_in_use_gives_its_length():
    def last_step(factor):
        model, optimizer = build(weight_decay=0)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: factor if step == 4 else 1)
        before, rate = train(model, optimizer, range(4), scheduler), optimizer.rate_in_use()
        return distance(train(model, optimizer, [4]), before).item(), rate

    (short, low), (long, high) = last_step(0.01), last_step(0.03)
    assert long == pytest.approx(3 * short, rel=0.01) and high == pytest.approx(3 * low)
    assert last_step(0) == (0, 0)


@pytest.mark.parametrize("lr", [None, 0.001])
def test_total_steps_gives_a_warm_up_and_a_decay(lr):
    model, rates = torch.nn.LayerNorm(3), []
    optimizer = KFACOptimizer(model, lr, total_steps=100)
    wanted = torch.randn(2, 3)
    for _ in range(100):
        rates.append(optimizer.rate_in_use())
        (model(wanted) * wanted).sum().backward()
        optimizer.step()
    assert 0 < rates[0] < 0.6 * max(rates) and 0 < rates[-1] < 0.1 * max(rates)
    with pytest.warns(UserWarning, match="past total_steps=100"):
        optimizer.step()


@pytest.mark.parametrize("scale", [2.0**-30, 1e8])
def test_the_automatic_rate_does_not_depend_on_the_scale_of_the_loss(scale, rung):
    scaled = train(*build(torch.float64), STEPS, loss=lambda model, x: scale * loss_of(model, x))
    expected = train(*build(torch.float64), STEPS)
    assert distance(scaled, expected) < 1e-6 * distance(weights(net()), expected)


@pytest.mark.parametrize("lr", [None, 0.01])
@pytest.mark.parametrize("is_mean", [False, True])
def test_accumulation_changes_no_step(lr, is_mean, rung):
    """Evaluations, probes and discarded passes between the parts change none either."""
    model, optimizer = build(torch.float64, lr=lr, eps=0 if lr else 1e-8)
    for step in STEPS:
        loss_of(model, batch(99)).mul(7).backward()
        model.zero_grad()
        for part in batch(step).split([5, 3]):
            torch.autograd.grad(3 * loss_of(model, part.flip(0) // 2), list(model.parameters()))
            (loss_of(model, part) * len(part) / (8 if is_mean else 1)).backward()
            with torch.no_grad():
                model(part)
        optimizer.step()
    expected = train(*build(torch.float64, lr=lr, eps=0 if lr else 1e-8), STEPS)
    assert distance(weights(model), expected) < 1e-3 * distance(weights(net()), expected)
