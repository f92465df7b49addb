"""The models of the stored runs in tests/fixtures/format-1. They must never change."""

import torch
from torch import nn


def small_cnn(num_classes):
    stem = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()]
    body = [nn.Conv2d(4, 6, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*stem, *body, nn.Linear(24, num_classes))


def every_kind():
    """For tokens shaped (batch, 6). It has each storage of a factor, and some shapes twice."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(11, 8, padding_idx=0),
        nn.Conv1d(6, 6, 3, padding=1, groups=2),
        nn.Tanh(),
        nn.ConvTranspose1d(6, 6, 3, padding=1),
        nn.TransformerEncoderLayer(8, 2, 10, dropout=0.0, batch_first=True),
        nn.Linear(8, 8),
        nn.Tanh(),
        nn.Linear(8, 60, bias=False),
    )


def train(model, preconditioner, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        tokens = torch.randint(11, (9, 6), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten() * 5).backward()
        assert preconditioner.step()
        optimizer.step()
