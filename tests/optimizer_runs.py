"""A tiny model with every kind of weight, and a loop that trains it with KFACOptimizer."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer
from kfac_train.optimizer import ladder

TOKENS = 20


class Net(nn.Module):
    """Its hidden layer is just wide enough to have lower rungs."""

    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(TOKENS, 48), nn.Linear(48, 56)
        self.norm, self.head = nn.LayerNorm(56), nn.Linear(56, TOKENS)

    def forward(self, tokens):
        return self.head(self.norm(self.hidden(self.embedding(tokens)).tanh()))


def net(dtype=torch.float32):
    torch.manual_seed(1)
    return Net().to(dtype)


def build(dtype=torch.float32, **settings):
    model = net(dtype)
    return model, KFACOptimizer(model, **{"update_freq": 3} | settings)


def batch(step):
    return torch.randint(TOKENS, (8, 4), generator=torch.Generator().manual_seed(step))


def loss_of(model, tokens):
    """Each token's target is the next number."""
    logits = model(tokens).flatten(0, 1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, (tokens.flatten() + 1) % TOKENS)


def train(model, optimizer, steps, scheduler=None, loss=loss_of):
    """Returns a copy of the weights."""
    for step in steps:
        model.zero_grad()
        loss(model, batch(step)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return weights(model)


def weights(model):
    return copy.deepcopy(dict(model.state_dict()))


def distance(one, other):
    return sum((one[name].double() - other[name].double()).square().sum() for name in one) ** 0.5


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def held_bytes(optimizer):
    """Of this rank's state and roots, apart from the few numbers that guard the whole step."""
    states = [own.items() for own in optimizer.state.values()]
    values = [v for own in states for k, v in own if k not in ("skips", "gradient_norms")]
    rounds = [own for own in optimizer._bind()._plan.rounds if own.shares]
    values += [root for own in rounds for b in own.own.buckets for root in b.root_memory.values()]
    values += [basis for own in rounds for b in own.own.buckets for basis in b.kept_bases.values()]
    return sum(getattr(v, "_local_tensor", v).nbytes for v in values if torch.is_tensor(v))


def use_a_low_rung(monkeypatch):
    """A batch then chooses the second cheapest rung, so the first step reshapes the state."""
    monkeypatch.setattr(ladder, "FLOPS_ALWAYS_ALLOWED", 0)
    monkeypatch.setattr(
        ladder.Ladder, "choose", lambda self, samples, _: self.choices[-1 - any(samples.values())]
    )


@pytest.fixture(params=["top rung", "low rung"])
def rung(request, monkeypatch):
    if request.param == "low rung":
        use_a_low_rung(monkeypatch)
    return request.param
