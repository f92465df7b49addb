"""Steps as replayed graphs, with a recording of their operations in place of CUDA's."""

import math
import sys
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from budget import count
from optimizer_runs import batch, build, loss_of, saved_and_loaded, train, weights
from oracles import assert_same
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kfac_train import KFACOptimizer
from kfac_train.models.llama import Llama
from kfac_train.optimizer import replay

pytestmark = pytest.mark.usefixtures("as_on_a_card")


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it fixes each operation's numbers and addresses, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        assert name not in ("item", "is_nonzero", "_local_scalar_dense", "lift_fresh"), name
        kwargs = kwargs or {}
        given = dict(zip((own.name for own in function._schema.arguments), args)) | kwargs
        for argument in function._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(t, t.clone()) for t in tree_leaves(given[argument.name])]
        result = function(*args, **kwargs)
        # `to` and `reshape` count as views, but may copy.
        if not (function.is_view and torch._C._is_alias_of(tree_leaves(result)[0], args[0])):
            operands = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
            self.operations.append(
                (function, *operands, None if function._schema.is_mutable else result)
            )
        return result

    def undo(self):
        """A capture runs nothing."""
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def play(self):
        for function, args, kwargs, result in self.operations:
            new = function(*args, **kwargs)
            for target, value in (
                zip(tree_leaves(result), tree_leaves(new)) if result is not None else ()
            ):
                if torch.is_tensor(target):
                    target.copy_(value)


@pytest.fixture
def graphs(monkeypatch):
    counts = Counter()

    def capture(function, device, pool):
        with Tape() as tape:
            result = function()
        tape.undo()
        counts["captures"] += 1

        def play():
            counts["replays"] += 1
            tape.play()
            return result

        return replay.Graph(play, None)

    monkeypatch.setattr(replay, "capture", capture)
    monkeypatch.setattr(replay, "can_capture", lambda device: True)
    return counts


def run(cuda_graph, dtype, lr, with_scaler):
    """The rate and the momentum change in every step. Steps 0, 1, 2, 4, 7 and 14 refresh."""

    def start():
        model, optimizer = build(dtype, lr=lr, update_freq=7, cuda_graph=cuda_graph, auto_lr=not lr)
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)

    parts = start()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2, enabled=with_scaler)
    for step in range(20):
        if step == 15:
            saved, parts = saved_and_loaded([part.state_dict() for part in parts]), start()
            for part, state in zip(parts, saved):
                part.load_state_dict(state)
        model, optimizer, scheduler = parts
        optimizer.zero_grad()
        scale = {9: math.nan, 11: 1e4}.get(step, 1)
        scaler.scale(scale * loss_of(model, batch(step))).backward()
        if step == 13:
            model.hidden.zero_grad()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    return weights(model), optimizer.state_dict()


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
@pytest.mark.parametrize(
    "case",
    [(torch.float32, None, False), (torch.bfloat16, 0.01, False), (torch.float32, 0.01, True)],
)
def test_replays_equal_eager_steps_through_new_rates_refreshes_skips_and_a_resume(
    case, rung, graphs
):
    assert_same(run(True, *case), run(False, *case))
    # One graph serves steps 5 to 12, and the resumed optimizer's serves steps 16 to 19.
    assert graphs["captures"] == 2 and graphs["replays"] >= 10


@pytest.mark.filterwarnings("ignore:KFACOptimizer skipped")
@pytest.mark.parametrize("lr", [None, 0.01])
def test_refreshes_and_the_step_size_are_replayed_too(lr, rung, graphs):
    def run(cuda_graph):
        model, optimizer = build(lr=lr, total_steps=45, update_freq=3, cuda_graph=cuda_graph)
        rates = []
        for step in range(45):
            optimizer.zero_grad()
            (loss_of(model, batch(step % 7)) * (math.nan if step == 33 else 1)).backward()
            if step == 39:
                model.hidden.zero_grad()
            optimizer.step()
            rates.append(optimizer.rate_in_use())
        return weights(model), optimizer.state_dict(), rates

    assert_same(run(True), run(False))
    # They are of the plain step, the refresh, and the rule's two functions.
    assert graphs["captures"] == 4


def test_closing_frees_the_graphs(graphs):
    model, optimizer = build(total_steps=9, cuda_graph=True)
    train(model, optimizer, range(8))
    binding = optimizer._binding
    in_use = [weakref.ref(own) for own in (binding._replay, binding.sizes.replay)]
    assert all(own()._recordings for own in in_use)
    optimizer.close()
    assert not any(own() for own in in_use)


def test_a_capture_that_fails_costs_only_a_warning(graphs, monkeypatch):
    def run(cuda_graph):
        model, optimizer = build(cuda_graph=cuda_graph)
        for step in range(12):
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            optimizer.step()
        return weights(model)

    monkeypatch.setattr(replay, "capture", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    with pytest.warns(UserWarning, match="could not capture.*full") as caught:
        assert_same(run(True), run(False))
    assert len(caught) == 1


def test_a_weight_that_moves_in_memory_gets_a_new_graph(graphs):
    def run(cuda_graph):
        model, optimizer = build(update_freq=100, cuda_graph=cuda_graph)
        for step in range(33):
            if step == 10:
                model.head.weight.data = model.head.weight.data.clone()
            optimizer.zero_grad()
            loss_of(model, batch(step)).backward()
            optimizer.step()
        return weights(model)

    assert_same(run(True), run(False))
    assert graphs["captures"] == 2


def test_a_step_inside_the_users_own_capture_is_refused():
    _, optimizer = build()
    optimizer._bind().layout.device = torch.device("cuda")
    capturing = mock.patch("torch.cuda.is_current_stream_capturing", lambda: True)
    with capturing, pytest.raises(RuntimeError, match="cannot be captured.*cuda_graph=True"):
        optimizer.step()


def test_a_plain_step_has_few_operations_and_few_calls():
    model, tokens = Llama(65, context=8, layers=2, width=48, heads=2), torch.randint(65, (2, 8))
    optimizer, files = KFACOptimizer(model, total_steps=300), Counter()

    def note(frame, event, _):
        if event == "call" and "/kfac_train/" in frame.f_code.co_filename:
            files[frame.f_code.co_filename] += 1

    for step in range(7):
        optimizer.zero_grad()
        model(tokens, tokens)[0].mean().backward()
        if step == 5:
            with count() as budget:
                optimizer.step()
        elif step == 6:
            sys.setprofile(note)
            optimizer.step()
            sys.setprofile(None)
        else:
            optimizer.step()
    assert budget.operations <= 200, budget.by_name
    assert files.total() <= 200 and len(files) <= 12
