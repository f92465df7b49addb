"""The model and the runs of tests/fixtures/format-3/optimizer. They must never change."""

import torch
from torch import nn
from torch.nn import functional as F

from kfac_train import KFACOptimizer

TOTAL_STEPS, SAVED_AT = 100, 25
CASES = ("automatic", "named", "assigned", "scheduler", "bfloat16", "low_rung", "bag", "by_head")
WIDTH, HEADS, TOKENS = 20, 2, 12


class Net(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case
        self.tokens = (nn.EmbeddingBag if case == "bag" else nn.Embedding)(TOKENS, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.fused = "query_key_value" if case == "by_head" else "qkv"
        self.add_module(self.fused, nn.Linear(WIDTH, 3 * WIDTH))
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        x = self.tokens(tokens) if self.case == "bag" else self.tokens(tokens).mean(1)
        x = self.get_submodule(self.fused)(self.norm(x))
        q, k, v = x.unflatten(1, (HEADS if self.case == "by_head" else 1, 3, -1)).unbind(2)
        return self.head((q.tanh() * k.sigmoid() + v).flatten(1))


def new_model(case):
    torch.manual_seed(0)
    return Net(case).to(torch.bfloat16 if case == "bfloat16" else torch.float32)


def new_optimizer(case, model):
    """The optimizer and any scheduler, as the program makes them at each start."""
    if case == "named":
        return KFACOptimizer(model.parameters(), 2e-3, weight_decay=0.1), None
    if case == "assigned":
        optimizer = KFACOptimizer(model)
        optimizer.param_groups[0]["lr"] = 2e-3
        return optimizer, None
    if case == "scheduler":
        optimizer = KFACOptimizer(model)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TOTAL_STEPS)
    return KFACOptimizer(model, total_steps=TOTAL_STEPS), None


def loss_of(model, seed, count=64):
    tokens = torch.randint(TOKENS, (count, 3), generator=torch.Generator().manual_seed(seed))
    return F.cross_entropy(model(tokens).float(), tokens.median(1).values)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def weights_of(model):
    whole = {n: getattr(p, "full_tensor", p.clone)() for n, p in model.named_parameters()}
    return {name: value.detach().float() for name, value in whole.items()}


def next_step(model, optimizer, scheduler):
    """How each weight changes in the step after the save."""
    before = weights_of(model)
    train(model, optimizer, scheduler, [SAVED_AT])
    return {name: value - before[name] for name, value in weights_of(model).items()}
