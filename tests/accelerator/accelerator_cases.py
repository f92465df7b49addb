"""The models and optimizers that run on the pretend device. Models take (6, 8) tokens below 23."""

import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFAC, KFACOptimizer

# The state is saved after the first stage, and the model moves between the stages. With a period
# of 3, steps 5 and 7 lie between refreshes.
STAGES = range(5), range(5, 7), range(7, 8)
REFRESH = {"update_freq": 3, "max_rows": 32}


def token_loss(logits, tokens):
    return F.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1, 1).flatten())


def gpt2():
    """Its c_attn holds query, key and value side by side, so each is a view with gaps."""
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 8, "vocab_size": 23}
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    config = GPT2Config(**shape, **dropout, use_cache=False, attn_implementation="eager")
    return GPT2LMHeadModel(config), lambda model, x: token_loss(model(x).logits, x)


def convolutions():
    """Filters of one shape in both memory formats, and grouped ones."""
    filters = [nn.Conv2d(4, 4, 3, padding=1, groups=groups) for groups in (1, 1, 1, 2, 2)]
    for layer in filters[1:]:
        layer.to(memory_format=torch.channels_last)
    body = [module for layer in filters for module in (layer, nn.Tanh())]
    model = nn.Sequential(
        nn.Embedding(23, 8),
        nn.Unflatten(1, (4, 2)),
        *body,
        nn.Flatten(1, 2),
        nn.Linear(8, 23),
    )
    return model, lambda model, x: token_loss(model(x), x)


class MixedTypes(nn.Module):
    """bfloat16 matrices and biases, beside float32 ones of the same shapes."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(23, 8), nn.Linear(8, 23)
        types = [torch.bfloat16, torch.float32] * 2
        self.layers = nn.ModuleList(nn.Linear(8, 8, dtype=dtype) for dtype in types)
        self.norms = nn.ModuleList(nn.LayerNorm(8, dtype=dtype) for dtype in types)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer, norm in zip(self.layers, self.norms):
            x = x + layer(norm(x.to(layer.weight.dtype))).tanh()
        return self.head(x)


def wide(dtype):
    """Its hidden layers have lower rungs. Two of them share a stack."""
    hidden = [nn.Linear(40, 40), nn.LayerNorm(40), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 96)]
    model = nn.Sequential(nn.Embedding(23, 40), *hidden, nn.Tanh(), nn.Linear(96, 23))
    return model.to(dtype), lambda model, x: token_loss(model(x), x)


def with_sgd(model, **settings):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5)
    return [KFAC(model, optimizer, **REFRESH, **settings), optimizer]


MODELS = {
    "gpt2": gpt2,
    "convolutions": convolutions,
    "mixed types": lambda: (MixedTypes(), lambda model, x: token_loss(model(x), x)),
    "float32": lambda: wide(torch.float32),
    "bfloat16": lambda: wide(torch.bfloat16),
}
UPDATERS = {
    "KFAC": with_sgd,
    "KFAC with kl": lambda model: with_sgd(model, kl_clip=0.001, max_factor_dim=6),
    "KFACOptimizer": lambda model: [KFACOptimizer(model, 0.01, **REFRESH)],
    "KFACOptimizer without a rate": lambda model: [KFACOptimizer(model)],
    "KFACOptimizer on a low rung": lambda model: [KFACOptimizer(model, **REFRESH)],
}
CASES = [
    f"{updater}/{model}"
    for updater in ("KFAC", "KFACOptimizer")
    for model in ("gpt2", "convolutions", "mixed types")
]
CASES += ["KFAC with kl/convolutions", "KFACOptimizer without a rate/mixed types"]
CASES += ["KFACOptimizer on a low rung/float32", "KFACOptimizer on a low rung/bfloat16"]
