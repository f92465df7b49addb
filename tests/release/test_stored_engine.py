"""`KFAC` opens the states and pickles that the releases stored, and goes on from them.

Each state was saved by its release after `train(model, ..., range(9))` with SGD at a rate of 0.05,
and with the keywords in settings.json. The model of format 2 also has a weight found by its use.
"""

import json

import pytest
import torch
from oracles import assert_same
from processes import ROOT
from released_models import every_kind, train
from torch import nn
from torch.testing import assert_close

from kfac_train import KFAC

FIXTURES = ROOT / "tests/fixtures"
SETTINGS = json.loads((FIXTURES / "format-1/engine/settings.json").read_text())
STATES = [(1, name) for name in SETTINGS] + [(2, "blocks"), (2, "eigen")]


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        return x @ self.weight


def stored_model(format):
    model = every_kind()
    return model if format == 1 else model.insert(7, Mixing())


def stored(format, name):
    return torch.load(FIXTURES / f"format-{format}/engine/{name}.pt", weights_only=True)


def loss(model):
    tokens = torch.arange(66).view(11, 6) % 11
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() * 5)


@pytest.mark.parametrize(("format", "name"), STATES)
def test_a_stored_state_loads_whole_and_training_goes_on(format, name):
    model, state = stored_model(format), stored(format, f"{name}-state")
    model.load_state_dict(stored(format, f"{name}-weights-9"))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    preconditioner = KFAC(model, optimizer, **SETTINGS[name])
    preconditioner.load_state_dict(state)
    state.pop("finds_by_use", None)  # Weights are now always found by their use.
    loaded = preconditioner.state_dict()
    assert_same({key: loaded[key] for key in state}, state)
    assert all(layer["solved_factors"] for layer in state["layers"].values())

    before = loss(model)
    train(model, preconditioner, optimizer, range(9, 14))
    assert preconditioner.steps == 14
    assert loss(model) < before


def test_a_model_pickled_while_attached_loads_and_trains():
    model = torch.load(FIXTURES / "format-1/engine/attached-model.pt", weights_only=False)
    bare = every_kind()
    bare.load_state_dict(stored(1, "graft-weights-14"))
    for one in (model, bare):
        optimizer = torch.optim.SGD(one.parameters(), 0.05)
        train(one, KFAC(one, optimizer), optimizer, range(2))
    assert_close(model.state_dict(), bare.state_dict())
