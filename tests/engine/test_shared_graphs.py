"""torch.compile shares graphs between models of one class. Each must still get its own hooks."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import EXACT, attach, grads, wavy
from torch import nn
from torch.testing import assert_close

from kfac_train import KFACOptimizer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def whole(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def in_place(model):
    model.compile(backend="aot_eager", fullgraph=True)
    return model


def in_a_function(model):
    run = torch.compile(lambda model, x: model(x), backend="aot_eager", fullgraph=True)
    return lambda x: run(model, x)


def backward(run, seed):
    x = torch.randn(6, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    wavy(run(x)).backward()


def eager_update(model, seed):
    model = copy.deepcopy(model)
    preconditioner = attach(model, **EXACT)
    backward(model, seed)
    preconditioner.step()
    return grads(model)


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    """Undo what earlier tests' attachments did to the compiler."""
    torch.compiler.reset()
    monkeypatch.setattr(torch._dynamo.config._config["skip_nnmodule_hook_guards"], "default", True)
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        yield


@pytest.mark.parametrize("compile", [whole, in_place, in_a_function])
def test_plain_and_attached_models_of_one_class_keep_apart(compile):
    plain, *attached = (Net().double() for _ in range(3))
    expected = [eager_update(model, seed) for seed, model in enumerate(attached)]
    raw = copy.deepcopy(plain)
    run_plain, *runs = map(compile, (plain, *attached))
    for _ in range(2):
        backward(raw, 9)
    torch._dynamo.config.skip_nnmodule_hook_guards = True

    backward(run_plain, 9)  # Its graph is compiled once before attaching, and once after.
    preconditioners = [attach(model, **EXACT) for model in attached]
    backward(run_plain, 9)
    for seed, run in enumerate(runs):
        backward(run, seed)
    assert_close(grads(plain), grads(raw))
    backward(run_plain, 8)  # This pass must not reach anyone's statistics.
    for model, preconditioner, update in zip(attached, preconditioners, expected):
        preconditioner.step()
        assert_close(grads(model), update)


def test_a_plain_model_compiled_in_another_thread_lends_no_graph():
    model = Net().double()
    preconditioner = attach(model, **EXACT)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(backward, whole(Net().double()), 1).result()
    backward(whole(model), 0)
    preconditioner.step()
    actual = grads(model)
    assert_close(actual, eager_update(model, 0))


def test_the_optimizer_gathers_statistics_beside_a_plain_model():
    eager = Net().double()
    compiled, plain = copy.deepcopy(eager), whole(Net().double())
    optimizers = [KFACOptimizer(model, 0.05) for model in (eager, compiled)]
    runs = [eager, whole(compiled)]
    for step in range(5):
        backward(plain, 9)
        for run, optimizer in zip(runs, optimizers):
            optimizer.zero_grad()
            backward(run, step)
            optimizer.step()
    assert_close(compiled.state_dict(), eager.state_dict())


def test_statistics_are_gathered_where_torch_takes_compiling_for_exporting(monkeypatch):
    """Older releases of torch do."""
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: torch.compiler.is_compiling())
    model = Net().double()
    expected = eager_update(model, 0)
    preconditioner = attach(model, **EXACT)
    backward(whole(model), 0)
    preconditioner.step()
    assert_close(grads(model), expected)


def test_a_graph_break_changes_nothing():
    class Broken(Net):
        def forward(self, x):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x.tanh())

    model = Broken().double()
    expected = eager_update(model, 0)
    preconditioner = attach(model, **EXACT)
    backward(torch.compile(model, backend="aot_eager"), 0)
    preconditioner.step()
    assert_close(grads(model), expected)
    assert torch._C._len_torch_function_stack() == 0
