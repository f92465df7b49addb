"""KFACOptimizer in what a plain PyTorch loop does with AdamW."""

import copy

import pytest
import torch
from oracles import assert_same, images, small_cnn, wavy
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfac_train import KFACOptimizer

STEPS = range(7)


def build(dtype=torch.float64, **settings):
    model = small_cnn().to(dtype)
    return model, KFACOptimizer(model, **{"lr": 0.05} | settings)


def train(model, optimizer, steps=STEPS, run=None):
    for step in steps:
        model.zero_grad()
        wavy((run or model)(images(seed=step).to(model[0].weight.dtype))).backward()
        optimizer.step()
    return copy.deepcopy(model.state_dict())


@pytest.fixture(scope="module")
def expected():
    return train(*build())


def test_closure(expected):
    model, optimizer = build()
    for step in STEPS:

        def closure(step=step):
            optimizer.zero_grad(set_to_none=False)
            (loss := wavy(model(images(seed=step)))).backward()
            return loss

        assert optimizer.step(closure).ndim == 0
    assert_close(model.state_dict(), expected)


def test_the_model_may_be_cast_after_the_optimizer_is_made_or_has_stepped(expected):
    model, optimizer = build(torch.float32)
    train(model, optimizer, STEPS[:3])
    assert_close(train(model.double(), optimizer, STEPS[3:]), expected, rtol=0, atol=2e-3)
    model, optimizer = build(torch.float32)
    assert_close(train(model.double(), optimizer), expected)


def test_zero_grad_may_come_between_the_two_passes(expected):
    model, optimizer = build()
    for step in STEPS:
        loss = wavy(model(images(seed=step)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_same(model.state_dict(), expected)


def test_a_compiled_model_holds_two_graphs(expected):
    graphs = []
    model, optimizer = build()
    run = torch.compile(
        model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    assert_close(train(model, optimizer, run=run), expected)
    assert [
        "tap" in graph.print_readable(False).lower() or "report" in graph.print_readable(False)
        for graph in graphs
    ] == [True, False]


def test_diagnostics_measure_the_step_without_changing_it(expected):
    model, optimizer = build()
    optimizer.request_diagnostics()
    train(model, optimizer, STEPS[:1])
    found = optimizer.diagnostics()
    assert 0 < found["angle_degrees/0"] < 90 and found["input_condition/5"] > 1
    assert 0.005 < found["scale/2"] < 0.1 and found["seconds/preconditioning"] > 0
    assert_same(train(model, optimizer, STEPS[1:]), expected)


def test_two_optimizers_on_one_model_leave_each_others_layers_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    first, second = (KFACOptimizer(model, params=part.parameters()) for part in model)
    for _ in range(5):
        hidden = checkpoint(model[0], torch.randn(3, 4), use_reentrant=False)
        wavy(model[1](hidden.detach())).backward()
        second.step()
        wavy(model[1](hidden)).backward()
        first.step()
        model.zero_grad()
    assert [row.has_rows for row in first.report().layers] == [True, False, False]
