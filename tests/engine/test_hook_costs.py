"""The hooks cost nothing in a plain step, and a refresh's cost follows the model's depth."""

import copy
import gc
import sys
from collections import Counter

import pytest
import torch
from budget import count
from oracles import attach, wavy
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.testing import assert_close

from kfac_train import KFACOptimizer
from kfac_train.curvature.capture.readings import DirectPart

DOORS = {
    "optimizer": lambda model: KFACOptimizer(model, update_freq=4),
    "preconditioner": lambda model: attach(model, update_freq=4),
}


def calls_into_the_package(work):
    calls = Counter()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("kfac_train."):
            calls[frame.f_globals["__name__"]] += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("door", DOORS)
def test_the_passes_of_a_plain_step_never_call_the_package(door):
    model, x, counts = nn.TransformerEncoderLayer(4, 2, 8), torch.randn(3, 2, 4), []
    stepper = DOORS[door](model)
    for _ in range(9):
        model.zero_grad()
        counts.append(calls_into_the_package(lambda: wavy(model(x)).backward()).total())
        stepper.step()
    assert counts[5:8] == [0, 0, 0] and counts[4] and counts[8]


def residual_loss(blocks, x):
    for block in blocks[:-1]:
        x = x + block(x).tanh()
    return wavy(blocks[-1](x))


@pytest.mark.usefixtures("as_on_a_card")
def test_on_a_card_each_branching_adds_few_operations_to_a_refresh():
    def operations(depth):
        blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))
        optimizer = KFACOptimizer(blocks)
        with count() as budget:
            residual_loss(blocks, torch.randn(3, 4)).backward()
            optimizer.step()
        return budget.operations

    assert operations(14) - operations(4) < 10 * 40


@pytest.mark.usefixtures("as_on_a_card")
def test_samples_of_the_output_do_not_pile_up_over_passes_for_input_gradients():
    blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(5))
    optimizer, x, held = KFACOptimizer(blocks), torch.randn(3, 4, requires_grad=True), []
    for _ in range(4):
        torch.autograd.grad(residual_loss(blocks, x), x)
        held.append(sum(type(own) is DirectPart for own in gc.get_objects()))
    optimizer.close()
    assert 0 < held[0] == held[-1]


def test_the_compiler_is_told_to_keep_our_operators_out_of_cuda_graphs():
    found = set()

    def note_operators(graph, _):
        ours = [n.target for n in graph.graph.nodes if str(n.target).startswith("kfac_train.")]
        found.update(ours)
        return make_boxed_func(graph)

    optimizer = KFACOptimizer(model := nn.Sequential(nn.Linear(3, 2)))
    backend = aot_autograd(fw_compiler=note_operators)
    wavy(torch.compile(model, backend=backend)(torch.randn(4, 3))).backward()
    optimizer.step()
    assert len(found) == 2 and all(torch.Tag.cudagraph_unsafe in own.tags for own in found)


def test_a_users_hooks_keep_their_order_and_their_effect():
    model, seen = nn.Linear(3, 2), []
    model.register_forward_hook(lambda *_: seen.append("first"))
    optimizer = KFACOptimizer(model, update_freq=4)
    model.register_forward_hook(lambda *_: seen.append("second"))
    for _ in range(6):
        wavy(model(torch.randn(4, 3))).backward()
        optimizer.step()
    assert seen == ["first", "second"] * 6 and len(model._forward_hooks) == 2


def test_a_second_optimizer_discards_no_compiled_graph():
    KFACOptimizer(nn.Linear(3, 2))
    run = torch.compile(lambda x: x.sin() + 1, backend="eager")
    run(torch.ones(2))
    KFACOptimizer(nn.Linear(3, 2)), attach(nn.Linear(3, 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(run(torch.ones(2)), torch.ones(2).sin() + 1)


def mlp(depth):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(4, 4, False), nn.Tanh())))


def one_for_each_weight(model, in_backward):
    optimizers = {
        weight: KFACOptimizer(model, 0.01, params=[weight]) for weight in model.parameters()
    }

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers if in_backward else ():
        weight.register_post_accumulate_grad_hook(step)
    return lambda: [step(weight) for weight in optimizers if not in_backward]


def test_a_refresh_under_one_optimizer_for_each_weight_is_linear_in_depth():
    def calls(depth):
        one_for_each_weight(model := mlp(depth), in_backward=True)
        wavy(model(x := torch.randn(6, 4))).backward()
        calls = calls_into_the_package(lambda: wavy(model(x)).backward())
        return calls.total(), sum(n for name, n in calls.items() if ".capture." in name)

    for deep, shallow in zip(calls(12), calls(3)):
        assert deep < 4.4 * shallow


def test_stepping_during_backward_changes_no_result():
    models = [model := mlp(3), copy.deepcopy(model)]
    finishers = [one_for_each_weight(m, in_backward) for in_backward, m in enumerate(models)]
    for x in torch.randn(5, 6, 4):
        for model, finish in zip(models, finishers):
            wavy(model(x)).backward()
            finish()
    assert_close(*(model.state_dict() for model in models))
