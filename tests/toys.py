"""Tiny models, data and callbacks, also importable by the recipes as `toys:name`."""

import json
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from kfac_train import Callback, Trainer


def points(count=64, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] * inputs[:, 1] > 0).long())


class Flowing(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def mlp():
    layers = [nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2)]
    return nn.Sequential(*layers)


def fit(folder="run", model=mlp, train=None, val=None, **settings):
    settings = {"batch_size": 8, "epochs": 3, "device": "cpu", "quiet": True} | settings
    return Trainer(model, train or points(), val or points(20, 1), log_dir=folder, **settings).fit()


def records(folder="run"):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


class SignalAt(Callback):
    def __init__(self, step, number=signal.SIGTERM, hook="on_step_end"):
        setattr(self, hook, lambda trainer: trainer.step == step and os.kill(os.getpid(), number))


class Viewing(nn.Module):
    """Calls `.view`, which channels_last breaks."""

    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.LazyLinear(num_classes)

    def forward(self, x):
        return self.head(self.conv(x).relu_().view(len(x), -1))


def bigram(vocab_size):
    return nn.Sequential(nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size))


def counting_sgd(model, lr, weight_decay):
    """Like many optimizers outside torch, it keeps a count in its groups."""

    def count(optimizer, *_):
        for group in optimizer.param_groups:
            group["count"] += 1
            group["momentum"] = 1 - 1 / (1 + group["count"]) ** 0.5

    groups = [{"params": model.parameters(), "count": 0}]
    optimizer = torch.optim.SGD(groups, lr, 0.5, weight_decay=weight_decay)
    optimizer.register_step_pre_hook(count)
    return optimizer


def no_optimizer(model, lr, weight_decay):
    return None
