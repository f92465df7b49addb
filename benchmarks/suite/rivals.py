"""The optimizers that ours is measured against."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from kfac_train.arms.newton_schulz import orthogonalise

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


def schedule_free(model: nn.Module, steps: int) -> Optimizer:
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(_trainable(model), warmup_steps=round(WARMUP_SHARE * steps))


class NorMuon(AdamW):
    """Muon with NorMuon's second moment for each neuron (arXiv 2510.05491), and AdamW's scale.

    `matrices` gives the weights that it steps, each with the number of pieces that it is fused
    from. AdamW steps the rest.
    """

    def __init__(
        self, groups: list[dict[str, Any]], matrices: dict[Tensor, int], **settings: Any
    ) -> None:
        super().__init__(groups, fused=True, **settings)
        self._stacks: dict[Any, list[Tensor]] = defaultdict(list)
        for weight, pieces in matrices.items():
            self._stacks[pieces, *weight.shape].append(weight)
        self._moments: dict[Any, list[Tensor]] = {}
        self.register_step_pre_hook(lambda *_: self._step_matrices())

    @torch.no_grad()
    def _step_matrices(self) -> None:
        group = self.param_groups[0]
        rate, beta = group["lr"], group["betas"][0]
        for key, weights in self._stacks.items():
            grads: list[Any] = [weight.grad for weight in weights]
            gradient = torch.stack(grads).reshape(len(weights) * key[0], key[1] // key[0], -1)
            if key not in self._moments:
                self._moments[key] = [torch.zeros_like(x) for x in (gradient, gradient[..., :1])]
            momentum, neurons = self._moments[key]
            look_ahead = gradient.lerp_(momentum.lerp_(gradient, 1 - beta), beta)
            update = orthogonalise(look_ahead).contiguous().float()
            neurons.lerp_(update.norm(dim=2, keepdim=True).square(), 0.05)
            update /= neurons.sqrt() + 1e-10
            norms = update.norm(dim=(1, 2), keepdim=True).clamp_min(1e-20)
            update *= 0.2 * rate * math.sqrt(update[0].numel()) / norms
            for weight, step in zip(weights, update.reshape(len(weights), *key[1:])):
                weight.mul_(1 - rate * group["weight_decay"]).sub_(step)
                weight.grad = None


def muon(
    model: nn.Module,
    steps: int,
    lr: float,
    momentum: float = 0.9,
    weight_decay: float = 0.01,
    hold: float = 0.0,
    companion: float = 1.0,
    hidden_only: bool = False,
) -> Optimizer:
    """`companion` multiplies the rate of what AdamW steps. `hidden_only` gives it both ends too."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    fused = {"in_proj_weight": 3, "query_key_value.weight": 3, "_l0": 4}
    matrices: dict[Tensor, int] = {
        weight: next((n for ending, n in fused.items() if name.endswith(ending)), 1)
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight.ndim > 1 and weight not in tables
        if name != "positions"
    }
    if hidden_only:
        ordered = list(matrices)
        matrices = {weight: matrices[weight] for weight in ordered[0 if tables else 1 : -1]}
    rest = [weight for weight in _trainable(model) if weight not in matrices]
    groups: list[dict[str, Any]] = [
        {"params": list(matrices), "weight_decay": weight_decay},
        {"params": rest, "weight_decay": 0.0, "lr": lr * companion},
    ]
    return scheduled(NorMuon(groups, matrices, lr=lr, betas=(momentum, 0.99)), steps, hold)
