"""The constructor decides whether the rate is automatic. Later, `lr` gives a shape and ratios."""

import warnings

import pytest
import torch
from optimizer_runs import batch, build, distance, loss_of, net, saved_and_loaded, train, weights
from oracles import assert_same
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from kfac_train import KFACOptimizer
from kfac_train.optimizer import schedule

pytestmark = pytest.mark.filterwarnings("ignore:a group's lr was changed")
STEPS = 40


def shape(step):
    return min((step + 1) / 6, (STEPS - step) / (STEPS - 5))


def by_hand(model, optimizer, peak=None, shape=shape, steps=STEPS):
    peak = peak or optimizer.param_groups[0]["lr"]
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = peak * shape(step)
        train(model, optimizer, [step])
    return weights(model)


def scheduled(model, optimizer, shape=shape, steps=STEPS):
    return train(model, optimizer, range(steps), lr_scheduler.LambdaLR(optimizer, shape))


def assert_as_far(found, expected, tolerance=1e-5):
    assert distance(found, expected) < tolerance * distance(weights(net()), expected)


def wide(**settings):
    return build(torch.float64, update_freq=None, **settings)


@pytest.fixture(scope="module")
def under_lambda_lr():
    return scheduled(*wide())


@pytest.mark.parametrize("peak", [None, 1e-7, 30.0])
def test_a_schedule_by_hand_in_any_units_is_the_schedulers(peak, under_lambda_lr):
    assert_as_far(by_hand(*wide(), peak), under_lambda_lr)


def test_a_scheduler_that_gives_absolute_rates_does_not_stall(under_lambda_lr):
    """The Noam schedule is written so, for an optimizer with `lr=1`."""
    found = scheduled(*wide(lr=1.0), lambda step: 1e-5 * shape(step))
    assert_as_far(found, under_lambda_lr, 0.2)


@pytest.mark.parametrize(
    "settings", [{"lr": 1.0}, {"lr": 3e-4, "auto_lr": True}, {"lr": torch.tensor(1.0)}]
)
def test_other_ways_to_ask_for_the_automatic_rate(settings):
    assert_same(train(*build(**settings), range(5)), train(*build(), range(5)))


def test_auto_lr_holds_for_groups_and_for_one_cycle():
    def run(lr):
        groups = [{"params": (model := net(torch.float64)).parameters(), "lr": lr}]
        optimizer = KFACOptimizer(groups, auto_lr=True)
        return train(model, optimizer, range(6), lr_scheduler.OneCycleLR(optimizer, lr, 10))

    assert_as_far(run(1e-6), run(0.5))


def test_an_assignment_before_the_first_step_is_said_once_to_be_no_rate():
    def messages(**settings):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            by_hand(*build(**settings), peak=3e-4, steps=3)
        return [(str(own.message)[:24], own.filename) for own in caught]

    assert messages() == [("a group's lr was changed", train.__code__.co_filename)]
    assert not messages(auto_lr=True) and not messages(lr=3e-4)


def twin_steps(prepare, first=None, second=None, before=12, **settings):
    """The lengths of one step of two groups that have the same weights and gradients."""
    torch.manual_seed(0)
    twins = nn.ModuleList(nn.Linear(12, 12, bias=False).double() for _ in range(2))
    start = twins[0].weight.detach().clone()
    groups = [{"params": t.parameters()} | (own or {}) for t, own in zip(twins, (first, second))]
    optimizer = KFACOptimizer(twins, params=groups, weight_decay=0, **settings)
    for step, x in enumerate(torch.randn(before + 1, 16, 12).double()):
        for twin in twins:
            twin.weight.data.copy_(start)
        prepare(step, *optimizer.param_groups)
        optimizer.zero_grad()
        sum((twin(x) - x).square().mean() for twin in twins).backward()
        optimizer.step()
    return [(twin.weight - start).norm().item() for twin in twins]


def leave_alone(step, first, second):
    pass


def test_a_slight_change_of_one_groups_lr_changes_its_steps_slightly():
    def lower(step, first, second):
        second["lr"] *= 1 if step else 0.99

    usual = twin_steps(leave_alone)[0]
    assert twin_steps(lower) == pytest.approx([usual, 0.99 * usual])


@pytest.mark.parametrize("head", [{}, {"lr": 1e-4}])
def test_a_backbone_that_was_held_at_zero_later_steps_as_the_head_does(head):
    def thaw(step, backbone, head):
        backbone["lr"] = head["lr"] if step > 5 else backbone["lr"]

    backbone, head = twin_steps(thaw, {"lr": 0.0}, head)
    assert backbone == pytest.approx(head) and head > 0


@pytest.mark.parametrize("total_steps", [None, 16])
@pytest.mark.parametrize("auto_lr", [False, True])
@pytest.mark.parametrize("lr", [1e-5, 2e-3, 1e-2])
def test_the_ratio_between_groups_holds(lr, auto_lr, total_steps):
    groups = {"lr": lr}, {"lr": 4 * lr}
    low, high = twin_steps(leave_alone, *groups, lr=lr, auto_lr=auto_lr, total_steps=total_steps)
    assert high == pytest.approx(4 * low)


def test_step_scale_multiplies_the_automatic_step_of_the_optimizer_or_of_a_group():
    usual = twin_steps(leave_alone)[0]
    found = twin_steps(leave_alone, None, {"step_scale": 3.0}, step_scale=0.1)
    assert found == pytest.approx([0.1 * usual, 3 * usual])


def test_a_group_that_is_added_to_automatic_ones_is_automatic():
    model = net()
    optimizer = KFACOptimizer(model, params=model.head.parameters())
    tenth = optimizer.param_groups[0]["lr"] / 10
    optimizer.add_param_group({"params": model.hidden.parameters(), "lr": tenth})
    reference = KFACOptimizer(other := net(), params=other.head.parameters())
    reference.add_param_group({"params": other.hidden.parameters(), "step_scale": 0.1})
    assert_close(train(model, optimizer, range(4)), train(other, reference, range(4)))


def test_a_warm_up_by_hand_at_a_named_rate_is_the_schedulers():
    assert_as_far(by_hand(*wide(lr=0.01)), scheduled(*wide(lr=0.01)))


def shares(steps, before_step, make=lambda optimizer: None, **settings):
    """The first group's share of the automatic step, or its named rate, in each step."""
    optimizer, found = KFACOptimizer([torch.ones(3)], **settings), []
    scheduler, groups = make(optimizer), optimizer.param_groups
    for step in range(steps):
        before_step(step, groups[0], scheduler)
        schedule.note_rates(groups, step)
        found.append(schedule.rates_of(groups, step, optimizer.total_steps)[0])
    return found


def every(period):
    return lambda step, group, scheduler: step and step % period == 0 and scheduler.step()


def assign(rate_at):
    def before_step(step, group, scheduler):
        group["lr"] = rate_at(step, group["lr"])

    return before_step


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_long_warm_ups_and_low_peaks_are_followed():
    by_epoch = shares(1200, every(400), lambda o: lr_scheduler.LinearLR(o, 0.1, total_iters=3))
    assert [by_epoch[step] for step in (20, 399, 400, 1199)] == pytest.approx([0.1, 0.1, 0.4, 0.7])
    low = shares(
        700, every(1), lambda o: lr_scheduler.LambdaLR(o, lambda n: min(0.1, 50 / (n + 1)))
    )
    assert [low[step] for step in (20, 499, 699)] == pytest.approx([0.1, 0.1, 50 / 700])
    expected = [min(1, (step + 1) / 500) for step in range(600)]
    slow = shares(
        600, every(1), lambda o: lr_scheduler.LambdaLR(o, lambda n: min(1, (n + 1) / 500))
    )
    written = shares(600, assign(lambda step, _: schedule.NOMINAL_LR * expected[step]))
    assert written == slow == pytest.approx(expected, abs=3e-3)


@pytest.mark.parametrize("start", [0, 1, 12])
@pytest.mark.parametrize(("lr", "written"), [(None, 2e-5), (1.0, 3e-4), (None, 2.0**-18)])
def test_a_small_rate_that_replaces_the_constructors_at_any_step_does_not_stall(lr, written, start):
    found = shares(30, assign(lambda step, old: written if step >= start else old), lr=lr)
    assert found[-1] == 1


@pytest.mark.parametrize("factor", [0.5, 0.01])
def test_a_late_cut_by_hand_shortens_the_step_by_its_factor(factor):
    found = shares(1002, assign(lambda step, old: old * factor if step == 1000 else old))
    assert found[1001] == pytest.approx(factor * found[999], rel=1e-3)


def test_a_named_rate_that_is_lowered_before_the_first_step_keeps_its_schedule():
    lowered = shares(100, assign(lambda *_: 1e-4), lr=1e-3, total_steps=100)
    assert lowered == pytest.approx(shares(100, assign(lambda *_: 1e-4), lr=1e-4, total_steps=100))


@pytest.mark.parametrize("lr", [0.05, 1.0])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_group_with_a_high_rate_does_not_shorten_the_others_steps(lr, is_late):
    extra = {"params": [torch.ones(1)], "lr": lr}
    groups = [{"params": (model := net()).parameters()}, *[extra] * (not is_late)]
    optimizer = KFACOptimizer(model, params=groups, update_freq=3)
    if is_late:
        optimizer.add_param_group(extra)
    assert_as_far(train(model, optimizer, range(4)), train(*build(), range(4)), 0.01)


def test_a_schedule_by_hand_resumes_exactly():
    first, second = wide(), wide()
    second[0].load_state_dict(by_hand(*first, 1e-5, steps=12))
    second[1].load_state_dict(saved_and_loaded(first[1].state_dict()))
    rest = [by_hand(*own, 1e-5, lambda step: shape(step + 12), 4) for own in (first, second)]
    assert_same(*rest)


@pytest.mark.parametrize("lr", [None, 0.01])
def test_a_state_from_beyond_total_steps_goes_on_learning(lr):
    model, optimizer = build(lr=lr, total_steps=30, step_scale=0.02)
    train(model, optimizer, range(18))
    before, resumed = loss_of(model, batch(99)), KFACOptimizer(model, lr, total_steps=12)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.rate_in_use() > 0.5 * optimizer.rate_in_use()
    resumed.param_groups[0]["step_scale"] = 1.0
    with pytest.warns(UserWarning, match="18 steps, and goes past total_steps=12") as caught:
        train(model, resumed, range(18, 30))
    assert len(caught) == 1 and loss_of(model, batch(99)) < 0.7 * before


@pytest.mark.filterwarnings("ignore:KFACOptimizer has taken")
def test_a_few_steps_too_many_stay_short_and_many_grow_long():
    optimizer, rates = KFACOptimizer([vector := torch.ones(3)], 0.1, total_steps=100), []
    vector.grad = torch.ones(3)
    for _ in range(200):
        rates.append(optimizer.rate_in_use())
        optimizer.step()
    assert max(rates[100:104]) < 0.1 * max(rates) and min(rates[150:]) > 0.5 * max(rates)


def test_adamws_choices_of_kernel_are_accepted_and_its_other_maths_is_refused():
    left_over = {"fused": True, "foreach": False, "capturable": False, "amsgrad": False}
    assert_same(train(*build(**left_over), range(2)), train(*build(), range(2)))
    for option in ("amsgrad", "maximize", "differentiable"):
        with pytest.raises(ValueError, match=f"no {option} option"):
            build(**{option: True})
    with pytest.raises(ValueError, match="step_scale"):
        build(step_scale=-1)
