"""`KFAC` gives the release's updates, and opens the release's states and pickles."""

import json

import pytest
import torch
from processes import ROOT
from released_models import every_kind, train
from torch.testing import assert_close

from kfac_train import KFAC

STORED = ROOT / "tests/fixtures/format-1/engine"
SETTINGS = json.loads((STORED / "settings.json").read_text())


def stored(name):
    return torch.load(STORED / f"{name}.pt", weights_only=True)


@pytest.mark.parametrize("first_step", [0, 9])
@pytest.mark.parametrize("name", SETTINGS)
def test_training_ends_at_the_releases_weights(name, first_step):
    model = every_kind()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    preconditioner = KFAC(model, optimizer, **SETTINGS[name])
    if first_step:
        model.load_state_dict(stored(f"{name}-weights-9"))
        preconditioner.load_state_dict(stored(f"{name}-state"))
    train(model, preconditioner, optimizer, range(first_step, 14))
    assert_close(model.state_dict(), stored(f"{name}-weights-14"), rtol=0, atol=2e-5)


def test_a_model_pickled_while_attached_loads_and_trains():
    model, bare = torch.load(STORED / "attached-model.pt", weights_only=False), every_kind()
    bare.load_state_dict(stored("graft-weights-14"))
    for one in (model, bare):
        optimizer = torch.optim.SGD(one.parameters(), 0.05)
        train(one, KFAC(one, optimizer), optimizer, range(2))
    assert_close(model.state_dict(), bare.state_dict())
