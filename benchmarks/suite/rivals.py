"""The optimizers that ours is measured against."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from kfac_train.arms.muon import muon_matrices
from kfac_train.arms.muon_optimizer import Cut, Muon

# Stored runs are keyed by these. Raise one when its arm's results change by more than rounding.
VERSIONS = {"adamw": 1, "muon": 1, "default_adamw": 1, "prodigy": 1, "schedule_free": 1}
WARMUP_SHARE = 0.1


def scheduled(optimizer: Optimizer, steps: int, hold: float = 0.0) -> Optimizer:
    """A linear warm-up, the peak rate until the share `hold` of the run, and a linear decay."""
    warmup = max(1, round(WARMUP_SHARE * steps))
    decay = max(1, steps - max(warmup, hold * steps))
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(0.0, min((step + 1) / warmup, 1, (steps - step) / decay))
    )
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def _trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def adamw(
    model: nn.Module,
    steps: int,
    lr: float,
    momentum: float = 0.9,
    beta2: float = 0.99,
    weight_decay: float = 0.01,
    hold: float = 0.0,
) -> Optimizer:
    weights = _trainable(model)
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": weight_decay},
        {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
    ]
    return scheduled(AdamW(groups, lr, (momentum, beta2), fused=True), steps, hold)


def default_adamw(model: nn.Module, steps: int) -> Optimizer:
    return AdamW(_trainable(model), fused=True)


def prodigy(model: nn.Module, steps: int) -> Optimizer:
    from prodigyopt import Prodigy

    return scheduled(Prodigy(_trainable(model), lr=1.0, safeguard_warmup=True), steps)


def schedule_free(model: nn.Module, steps: int, lr: float = 0.0025) -> Optimizer:
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(_trainable(model), lr, warmup_steps=round(WARMUP_SHARE * steps))


def muon(
    model: nn.Module,
    steps: int,
    lr: float,
    momentum: float = 0.9,
    weight_decay: float = 0.01,
    hold: float = 0.0,
    companion: float = 1.0,
    hidden_only: bool = False,
    embedding: float = 1.0,
) -> Optimizer:
    """`companion` multiplies the rate of what AdamW steps, and `embedding` that of tables again.

    `hidden_only` gives AdamW the first and the last matrix too.
    """
    fused = {"in_proj_weight": 3, "query_key_value.weight": 3, "_l0": 4}
    cuts: dict[Tensor, Cut] = {
        weight: Cut((len(weight) // pieces,) * pieces)
        for name, weight in model.named_parameters()
        for ending, pieces in fused.items()
        if name.endswith(ending)
    }
    matrices = muon_matrices(model, hidden_only)
    scaled = {m.weight for m in model.modules() if isinstance(m, nn.Embedding) and embedding != 1}
    rest = [weight for weight in _trainable(model) if weight not in set(matrices)]
    groups: list[dict[str, Any]] = [
        {"params": matrices, "weight_decay": weight_decay, "muon": True},
        {"params": [w for w in rest if w not in scaled], "lr": lr * companion},
        {"params": [w for w in rest if w in scaled], "lr": lr * companion * embedding},
    ]
    betas = momentum, 0.99
    optimizer = Muon(
        groups, lr=lr, momentum=momentum, nesterov=True, betas=betas, match_adamw=True, cuts=cuts
    )
    return scheduled(optimizer, steps, hold)
