"""Whatever people do to AdamW's state works on KFACOptimizer's, on every rung."""

import copy
import math
import pickle
import weakref
from collections import defaultdict

import pytest
import torch
from optimizer_runs import batch, build, held_bytes, loss_of, net, saved_and_loaded, train, weights
from oracles import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from torch.testing import assert_close

from kfac_train import KFACOptimizer

pytestmark = pytest.mark.usefixtures("rung")
# Steps 0 to 3, and 6, refresh the factors.
BEFORE, AFTER = range(5), range(5, 8)


def tensors_of(optimizer):
    return [
        (state, name, value)
        for state in optimizer.state.values()
        for name, value in state.items()
        if torch.is_tensor(value)
    ]


def replace_each(change):
    def replace(optimizer):
        for state, name, value in tensors_of(optimizer):
            state[name] = change(value)

    return replace


def swap_data(optimizer):
    for _, _, value in tensors_of(optimizer):
        value.data = value.data.to(torch.float64)


def copy_everything(optimizer):
    optimizer.state = {p: copy.deepcopy(state) for p, state in optimizer.state.items()}


def assign_from_the_state_dict(optimizer):
    saved = copy.deepcopy(optimizer.state_dict()["state"])
    for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
        optimizer.state[parameter] = saved[index]


def numbers_to_tensors(optimizer):
    for state in optimizer.state.values():
        state.update({name: torch.as_tensor(value) for name, value in state.items()})


def rebuild_the_groups(optimizer):
    optimizer.param_groups = [
        optimizer.defaults | {"params": list(group["params"])} for group in optimizer.param_groups
    ]


def reload(optimizer):
    optimizer.load_state_dict(optimizer.state_dict())


HARMLESS = {
    "swapped data": swap_data,
    "copies": replace_each(torch.clone),
    "other strides": replace_each(lambda x: x.t().contiguous().t()),
    "views of a larger buffer": replace_each(lambda x: torch.stack([x, x])[1]),
    "a new dict": copy_everything,
    "assigned from the state dict": assign_from_the_state_dict,
    "numbers as tensors": numbers_to_tensors,
    "rebuilt groups": rebuild_the_groups,
    "loaded into itself": reload,
    "loaded during an evaluation": torch.inference_mode()(reload),
}


def test_moving_or_replacing_the_state_changes_no_step_and_no_checkpoint(subtests):
    expected = train(*(reference := build()), range(7))
    for name, change in HARMLESS.items():
        with subtests.test(name):
            model, optimizer = build()
            for step in range(6):
                train(model, optimizer, [step])
                change(optimizer)
            assert_same(train(model, optimizer, [6]), expected)
            assert_same(optimizer.state_dict(), reference[1].state_dict())


def test_tensors_that_were_replaced_are_freed():
    model, optimizer = build(torch.bfloat16)
    for step in range(7):
        train(model, optimizer, [step])
        old = [weakref.ref(value.untyped_storage()) for *_, value in tensors_of(optimizer)]
        replace_each(torch.clone)(optimizer)
        assert not any(storage() for storage in old)


@pytest.mark.parametrize("assign", [False, True])
def test_zeros_in_exp_avg_restart_momentum(assign):
    model, optimizer = build(betas=(0.75, 0.99))
    train(model, optimizer, BEFORE)
    for state in optimizer.state.values():
        state["exp_avg"] = (
            torch.zeros_like(state["exp_avg"]) if assign else state["exp_avg"].zero_()
        )
    train(model, optimizer, [5])
    for parameter in model.parameters():
        assert_close(optimizer.state[parameter]["exp_avg"], 0.25 * parameter.grad)
        assert optimizer.state[parameter]["step"].item() == 6


def zero_the_numbers_too(optimizer):
    for state in optimizer.state.values():
        state.update({name: value * 0 for name, value in state.items()})


RESETS = {
    "zeroed": replace_each(torch.zeros_like),
    "zeroed with its numbers": zero_the_numbers_too,
    "cleared": lambda optimizer: optimizer.state.clear(),
    "a new defaultdict": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "one entry deleted": lambda optimizer: optimizer.state.pop(list(optimizer.state)[1]),
    "stored in 16 bits": replace_each(lambda x: x.bfloat16()),
}


@pytest.mark.parametrize(("reset", "when"), [*((reset, 3) for reset in RESETS), ("cleared", 4)])
def test_every_weight_goes_on_learning_on_its_rung_after_a_reset(reset, when):
    model, optimizer = build(lr=0.003, weight_decay=0)
    before = train(model, optimizer, range(when))
    rules, loss = optimizer.report().rules, loss_of(model, batch(99))
    RESETS[reset](optimizer)
    after = train(model, optimizer, range(when, 7))
    assert loss_of(model, batch(99)) < loss and optimizer.report().rules == rules
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_a_tensor_of_another_shape_is_named():
    model, optimizer = build()
    before = train(model, optimizer, BEFORE)
    optimizer.state[model.head.weight]["exp_avg"] = torch.zeros(3)
    with pytest.raises(ValueError, match="'exp_avg' for 'head.weight' has the shape"):
        train(model, optimizer, [5])
    assert_same(weights(model), before)


def test_other_peoples_keys_are_kept():
    model, other = net(), net()
    optimizer, resumed = (KFACOptimizer(m, params=m.hidden.parameters()) for m in (model, other))
    extras = {"slow": torch.ones(3), "note": "text", "history": [torch.ones(1), 2]}
    optimizer.state[model.hidden.weight].update(extras)
    optimizer.state["calls"], optimizer.param_groups[0]["name"] = 7, "hidden"
    train(model, optimizer, range(2))
    optimizer.add_param_group({"params": model.head.parameters()})
    resumed.add_param_group({"params": other.head.parameters()})
    resumed.load_state_dict(optimizer.state_dict())
    train(other, resumed, range(2))
    state = resumed.state[other.hidden.weight]
    assert_same({name: state[name] for name in extras}, extras)
    assert state["slow"] is not extras["slow"] and resumed.report().skipped_steps == 0
    assert (resumed.state["calls"], resumed.param_groups[0]["name"]) == (7, "hidden")


class Lookahead(torch.optim.Optimizer):
    """As most versions do, it shares the groups and the state, and adds keys to both."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults | {"calls": 0})
        self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for group in self.inner.param_groups:
            group["calls"] += 1
            for weight in group["params"] if group["calls"] % 2 == 0 else ():
                slow = self.inner.state[weight].setdefault("slow", weight.clone())
                weight.copy_(slow.lerp_(weight, 0.5))


def test_lookahead_around_it_resumes_exactly():
    def wrapped():
        model, optimizer = build()
        return model, Lookahead(optimizer)

    first, second = wrapped(), wrapped()
    second[0].load_state_dict(train(*first, BEFORE))
    second[1].inner.load_state_dict(saved_and_loaded(first[1].state_dict()))
    assert_same(train(*second, AFTER), train(*first, AFTER))
    assert not torch.equal(first[0].head.weight, train(*build(), range(8))["head.weight"])


@pytest.mark.parametrize(
    ("dtype", "autocast", "stop", "lr"),
    [
        (torch.float32, False, 0, None),
        (torch.float32, True, 1, 0.01),
        (torch.bfloat16, False, 6, None),
    ],
)
@pytest.mark.parametrize("how", ["state_dict", "distributed checkpoint"])
def test_a_resume_is_bit_equal(how, dtype, autocast, stop, lr):
    def start(**settings):
        model, optimizer = build(dtype, max_rows=20, **settings)
        return model, optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 10)

    def go(model, optimizer, scheduler, steps):
        loss = torch.autocast("cpu", enabled=autocast)(loss_of)
        return train(model, optimizer, steps, scheduler, loss)

    first, second = start(lr=lr), start(lr=9.0)
    go(*first, range(stop))
    if how == "state_dict":
        for part, state in zip(second, saved_and_loaded([x.state_dict() for x in first])):
            part.load_state_dict(state)
    else:
        get_state_dict(*second[:2])
        model_state, state = get_state_dict(*first[:2])
        set_state_dict(*second[:2], model_state_dict=model_state, optim_state_dict=state)
        second[2].load_state_dict(first[2].state_dict())
    assert (
        second[1].state.get(second[0].head.weight, {}).get("factors", torch.ones(1)).itemsize == 4
    )
    assert_same(go(*second, range(stop, 8)), go(*first, range(stop, 8)))


@pytest.mark.parametrize(
    ("rung", "given", "clone"),
    [
        ("top rung", "the model", copy.deepcopy),
        ("low rung", "the model", lambda x: pickle.loads(pickle.dumps(x))),
        ("low rung", "parameters", copy.deepcopy),
    ],
    indirect=["rung"],
)
@pytest.mark.parametrize("order", ["model first", "optimizer first", "the model holds it"])
def test_a_copy_goes_on_exactly_and_apart(given, clone, order):
    model = net()
    optimizer = KFACOptimizer(model if given == "the model" else model.parameters(), update_freq=3)
    train(model, optimizer, range(6))
    if order == "model first":
        other, copied = clone((model, optimizer))
    elif order == "optimizer first":
        copied, other = clone((optimizer, model))
        copied.zero_grad()
    else:
        model.optimizer = optimizer
        (copied := (other := clone(model)).optimizer).zero_grad()
    assert_same(train(other, copied, range(6, 8)), train(model, optimizer, range(6, 8)))


def test_a_copy_without_its_model_keeps_the_state_and_can_step():
    model = net()
    train(model, optimizer := KFACOptimizer(model.parameters()), range(2))
    copied = copy.deepcopy(optimizer)
    assert_same(list(copied.state.values()), list(optimizer.state.values()))
    for parameter in (parameters := copied.param_groups[0]["params"]):
        parameter.grad = torch.randn_like(parameter)
    copied.step()
    assert all(
        0 < (new - old).norm() < math.inf for new, old in zip(parameters, model.parameters())
    )


def test_the_empty_step_that_builds_a_state_leaves_no_trace():
    model, optimizer = build()
    _, state = get_state_dict(model, optimizer)
    assert len(state["state"]) == len(list(model.parameters()))
    assert_same(train(model, optimizer, BEFORE), train(*build(), BEFORE))


def state_of(make, change=lambda model: None):
    change(model := net())
    train(model, optimizer := make(model), [0])
    return optimizer.state_dict()


def edited(change):
    change(state := state_of(KFACOptimizer))
    return state


def widen(model):
    model.head = nn.Linear(56, 30)


MISFITS = {
    "'embedding.weight'": lambda: state_of(lambda m: torch.optim.AdamW(m.parameters())),
    "'momentum_buffer'": lambda: state_of(lambda m: torch.optim.SGD(m.parameters(), momentum=0.9)),
    "no 'betas'": lambda: state_of(lambda m: torch.optim.SGD(m.parameters())),
    "'head.weight'.*shape": lambda: state_of(KFACOptimizer, widen),
    "'head.weight'.*as a vector": lambda: state_of(lambda m: KFACOptimizer(m, skip_layers="head")),
    "groups hold": lambda: state_of(lambda m: KFACOptimizer(m.head)),
    "'head.weight'.*'factors'": lambda: edited(
        lambda state: state["state"][5].update(factors=torch.ones(2, 2))
    ),
    "'head.bias'.*newer": lambda: edited(lambda state: state["state"][6].update(version=99)),
    "maximize": lambda: edited(lambda state: state["param_groups"][0].update(maximize=True)),
}


def test_a_state_that_does_not_fit_is_refused_by_name_and_changes_nothing():
    (model, optimizer), reference = build(), build()
    train(model, optimizer, range(6))
    for words, make in MISFITS.items():
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(make())
    assert_same(train(model, optimizer, range(6, 8)), train(*reference, range(8)))
    assert_same(optimizer.state_dict(), reference[1].state_dict())


def test_the_users_hooks_see_a_whole_state():
    model, optimizer = build()
    train(model, optimizer, range(2))
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(len(state["state"])))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [7, 7]


def test_the_report_counts_the_memory_of_the_state_and_the_roots():
    model, optimizer = build(torch.bfloat16)
    train(model, optimizer, range(2))
    assert optimizer.report().memory_bytes == held_bytes(optimizer)
