"""Where autograd saves a copy of a layer's input, the model may overwrite the input itself."""

import pytest
import torch
from oracles import assert_same, attach, grads, wavy
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from kfac_train import KFACOptimizer, LayerKind, register_layer_kind


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x)[0]


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x @ self.weight.T


class Copying(Bare):
    def forward(self, x):
        return x.clone() @ self.weight.T


@register_layer_kind(Copying)
class CopyingKind(LayerKind):
    pass


class Residual(nn.Module):
    def __init__(self, layer, in_place, transposed=False):
        super().__init__()
        self.layer, self.in_place, self.transposed = layer, in_place, transposed

    def forward(self, x):
        x = x.transpose(0, 1).clone() if self.transposed else x.clone()
        if self.in_place:
            x += self.layer(x)
            return x
        return x + self.layer(x)


# Each case has the layer, and what makes autograd save a copy.
CASES = {
    "linear": (lambda: nn.Linear(4, 4), "autocast"),
    "Conv1D": (lambda: Conv1D(4, 4), "autocast"),
    "convolution": (lambda: nn.Conv1d(3, 3, 3, padding=1), "autocast"),
    "attention": (SelfAttention, "autocast"),
    "found by use": (Bare, "autocast"),
    "checkpointed": (lambda: nn.Linear(4, 4), "autocast, checkpoint"),
    "compiled": (lambda: nn.Linear(4, 4), "autocast, compile"),
    "reflected padding": (lambda: nn.Conv1d(3, 3, 3, padding=1, padding_mode="reflect"), ""),
    "uneven padding": (lambda: nn.Conv1d(3, 3, 2, padding="same"), ""),
    "strided input": (lambda: nn.Linear(4, 4), "transposed"),
    "batch-first attention": (SelfAttention, ""),
    "layer kind": (Copying, ""),
}


def update(case, door, in_place):
    torch.manual_seed(0)
    make_layer, how = CASES[case]
    run = model = Residual(make_layer(), in_place, "transposed" in how)
    stepper, x = door(model), torch.randn(5, 3, 4)
    if "compile" in how:
        run = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", enabled="autocast" in how):
        output = checkpoint(run, x, use_reentrant=False) if "checkpoint" in how else run(x)
    wavy(output).backward()
    stepper.step()
    return grads(model), model.state_dict()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
def test_an_in_place_residual_gives_the_same_gradients(case):
    assert_same(update(case, attach, True), update(case, attach, False))


@pytest.mark.parametrize("case", ["linear", "reflected padding"])
def test_an_in_place_residual_gives_the_same_step(case):
    assert_same(update(case, KFACOptimizer, True), update(case, KFACOptimizer, False))
