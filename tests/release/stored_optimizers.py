"""The model and the runs of tests/fixtures/format-2/optimizer. They must never change."""

import torch
from torch import nn
from torch.nn import functional as F

LR, SAVED_AT = 0.004, 6
# The keywords that the release was given, and the type of the weights.
CASES = {
    "plain": ({}, torch.float32),
    "blocks": ({"max_factor_dim": 4}, torch.float32),
    "few_rows": ({}, torch.float32),
    "no_curvature": ({"curvature": False}, torch.float32),
    "bfloat16": ({}, torch.bfloat16),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(11, 6), nn.LayerNorm(6)
        self.qkv = nn.Linear(6, 18, bias=False)
        self.conv = nn.Conv1d(4, 4, 3, padding=1, groups=2, bias=False)
        self.mix = nn.Parameter(torch.randn(6, 9) / 3)
        self.head = nn.Linear(9, 2, bias=False)

    def forward(self, tokens):
        q, k, v = self.qkv(self.norm(self.tokens(tokens))).chunk(3, -1)
        return self.head(self.conv(q.tanh() * k.sigmoid() + v) @ self.mix)


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    return Net().to(dtype)


def train(model, optimizer, steps):
    for step in steps:
        tokens = torch.randint(11, (16, 4), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten() % 2).backward()
        optimizer.step()
