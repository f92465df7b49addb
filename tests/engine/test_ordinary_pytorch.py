"""Things that people's models and loops do, none of which may change the update."""

import copy
import gc
import io
import weakref

import pytest
import torch
from oracles import (
    EXACT,
    assert_same,
    attach,
    grads,
    images,
    linear_solve,
    small_cnn,
    solved,
    wavy,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfac_train import KFAC


@pytest.fixture
def expected():
    model = small_cnn()
    return solved(model, lambda: wavy(model(images())))


def test_in_place_relu(expected):
    model = small_cnn(inplace=True)
    assert_close(solved(model, lambda: wavy(model(images()))), expected)


def test_in_place_sum_on_an_output_that_is_a_view():
    layer, x = nn.Linear(3, 3).double(), torch.randn(2, 4, 3).double()
    assert_close(
        solved(layer, lambda: wavy(layer(x).add_(x).relu_())),
        solved(layer, lambda: wavy((layer(x) + x).relu())),
    )


def test_channels_last_keeps_strides(expected):
    model = small_cnn().to(memory_format=torch.channels_last)
    x = images().contiguous(memory_format=torch.channels_last)
    assert_close(solved(model, lambda: wavy(model(x))), expected)
    assert all(p.grad.stride() == p.stride() for p in model.parameters())


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", [True, False])
def test_activation_checkpointing(expected, reentrant, inside):
    model = small_cnn()
    x = images().requires_grad_()
    if inside:
        first, rest = model[:3], model[3:]
        model.forward = lambda x: rest(checkpoint(first, x, use_reentrant=reentrant))
    run = model if inside else lambda x: checkpoint(model, x, use_reentrant=reentrant)
    assert_close(solved(model, lambda: wavy(run(x))), expected)


@pytest.mark.parametrize("parts", [images().split([7, 4, 1]), [images(), images()]])
def test_micro_batches(expected, parts):
    model = small_cnn()
    preconditioner = attach(model, **EXACT)
    for part in parts:
        (wavy(model(part)) * len(part) / sum(map(len, parts))).backward()
    preconditioner.step()
    assert_close(grads(model), expected)


def test_forwards_without_backward_leave_no_trace(expected):
    model = small_cnn()
    preconditioner = attach(model, **EXACT)
    loss = wavy(model(images()))
    with torch.no_grad():
        model(images(3, seed=1))
    with torch.inference_mode():
        model(images(3, seed=1))
    unused = images(5, seed=2)
    alive = weakref.ref(unused.untyped_storage())
    model(unused)
    del unused
    assert alive() is None
    probe = images(2, seed=3).requires_grad_()
    torch.autograd.grad(model(probe).sum(), probe)
    torch.func.vmap(torch.func.grad(lambda x: model(x[None]).sum()))(images(2))
    loss.backward()
    preconditioner.step()
    assert_close(grads(model), expected)


def test_copies_and_pickles_are_detached():
    model = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True).double()
    x = torch.randn(3, 2, 4).double()
    expected = solved(model, lambda: wavy(model(x)))
    model.zero_grad()
    preconditioner = attach(model, **EXACT)
    file = io.BytesIO()
    torch.save(model, file)
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert_close(solved(other, lambda other=other: wavy(other(x))), expected)
        wavy(other(3 * x)).backward()
    wavy(model(x)).backward()
    preconditioner.step()
    assert_close(grads(model), expected)


@pytest.mark.parametrize("close", [True, False])
def test_closing_or_dropping_detaches(close):
    model = nn.TransformerEncoderLayer(4, 2, 8)
    preconditioner = attach(model)
    if close:
        preconditioner.close()
        with pytest.raises(RuntimeError, match="closed"):
            preconditioner.step()
    else:
        del preconditioner
        gc.collect()
    for module in model.modules():
        assert not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


@pytest.mark.parametrize("two_modules", [True, False])
def test_a_weight_used_twice_pools_its_rows(two_modules):
    first = second = nn.Linear(3, 3).double()
    if two_modules:
        second = nn.Linear(3, 3)
        second.weight, second.bias = first.weight, first.bias
    model, x = nn.Sequential(first, nn.Tanh(), second), torch.randn(5, 3).double()
    outputs = [hidden := first(x), second(hidden.tanh())]
    output_grads = torch.autograd.grad(wavy(outputs[1]), outputs)
    expected = linear_solve(torch.cat([x, hidden.tanh()]), torch.cat(output_grads), 5)
    assert_close(tuple(solved(model, lambda: wavy(model(x))).values()), expected)


def test_a_tied_weight_is_rewritten_once_by_its_head():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)).double()
    model[1].weight = model[0].weight
    tokens = torch.randint(5, (4, 2))
    assert_close(
        solved(model, lambda: wavy(model(tokens))),
        solved(model, lambda: wavy(model(tokens)), skip_layers=["Embedding"]),
    )
    report = attach(model).report()
    assert report.covered_weights == 15
    assert "shared with 1" in report.layers[0].treatment


def test_idle_frozen_and_late_layers():
    model = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("always", "idle", "frozen", "late")})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    preconditioner = KFAC(model, optimizer, update_freq=3)

    def step(*names):
        optimizer.zero_grad()
        sum(wavy(model[name](torch.randn(4, 3))) for name in names).backward()
        assert preconditioner.step()
        return preconditioner.state_dict()["layers"]

    before = step("always", "idle", "frozen")
    model["frozen"].requires_grad_(False)
    for _ in range(4):
        after = step("always", "frozen")
    assert_same([after["idle"], after["frozen"]], [before["idle"], before["frozen"]])
    assert not torch.equal(after["always"]["factors"][0], before["always"]["factors"][0])
    assert step("late")["late"]["solved_factors"]  # At once, though no update is due.


@pytest.mark.parametrize("order", ["compile, attach", "attach, compile", "compile, run, attach"])
def test_compile(expected, order):
    model = run = small_cnn(inplace=True)
    for action in order.split(", "):
        if action == "compile":
            run = torch.compile(model, backend="aot_eager", fullgraph=True)
        elif action == "run":
            wavy(run(images())).backward()
        else:
            preconditioner = attach(run, **EXACT)
    model.zero_grad()
    for part in images().split([7, 5]):
        (wavy(run(part)) * len(part) / 12).backward()
    preconditioner.step()
    assert_close(grads(model), expected)


def test_attention_through_the_default_compiler():
    eager = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True).double()
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True)
    preconditioners = [attach(model, **EXACT) for model in (eager, compiled)]
    for _ in range(5):  # Steps that collect, and one that does not.
        x = torch.randn(3, 2, 4).double()
        for model, preconditioner in zip((eager, compiled), preconditioners):
            model.zero_grad()
            wavy(model(x)).backward()
            preconditioner.step()
        assert_close(list(grads(compiled).values()), list(grads(eager).values()))


def test_state_resumes_exactly_between_decompositions():
    def train(model, preconditioner, steps):
        for step in steps:
            model.zero_grad()
            wavy(model(images(seed=step))).backward()
            preconditioner.step()
        return grads(model)

    settings = {"update_freq": 6, "factor_update_freq": 1, "max_rows": 20}
    model, other = small_cnn(), small_cnn()
    preconditioner, resumed = attach(model, **settings), attach(other, **settings)
    train(model, preconditioner, range(9))
    torch.save(preconditioner.state_dict(), "state.pt")
    resumed.load_state_dict(torch.load("state.pt", weights_only=True))
    for steps in (range(9, 10), range(10, 14)):
        assert_same(train(other, resumed, steps), train(model, preconditioner, steps))
    with pytest.raises(ValueError, match="differ"):
        attach(nn.Linear(2, 2)).load_state_dict(preconditioner.state_dict())
