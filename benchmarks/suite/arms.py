"""The arms that the benchmarks give to `race`. The tuned AdamW and Muon are its own."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from kfac_train import KFACOptimizer
from kfac_train.comparison.race_arms import (
    RIVALS_WARMUP_SHARE,
    Factory,
    decay_groups,
    follow_schedule,
)
from kfac_train.optimizer.step_size import RULE_VERSION


class Arm(NamedTuple):
    title: str
    given: str | Factory
    # Stored results are keyed by it. Raise it when the arm's results change by more than rounding.
    version: int = 1
    # A limit on its search. Six trials bracket a rate, and leave none for other settings.
    max_trials: int = 1000


def _trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def unscheduled(model: nn.Module, total_steps: int) -> Optimizer:
    return KFACOptimizer(model)


def full_rank(model: nn.Module, total_steps: int) -> Optimizer:
    return KFACOptimizer(model, total_steps=total_steps, full_rank=True)


def default_adamw(model: nn.Module, total_steps: int) -> Optimizer:
    return AdamW(_trainable(model), fused=True)


def prodigy(model: nn.Module, total_steps: int) -> Optimizer:
    from prodigyopt import Prodigy

    optimizer: Optimizer = Prodigy(_trainable(model), lr=1.0, safeguard_warmup=True)
    follow_schedule(optimizer, total_steps)
    return optimizer


def schedule_free(model: nn.Module, lr: float, weight_decay: float, total_steps: int) -> Optimizer:
    from schedulefree import AdamWScheduleFree

    warmup = round(RIVALS_WARMUP_SHARE * total_steps)
    return AdamWScheduleFree(
        decay_groups(model), lr, weight_decay=weight_decay, warmup_steps=warmup
    )


ARMS = {
    "ours": Arm("Ours, untuned", "kfac-optimizer", RULE_VERSION),
    "adamw": Arm("Tuned AdamW", "adamw"),
    "muon": Arm("Tuned Muon", "muon"),
    "prodigy": Arm("Prodigy", prodigy),
    "schedule-free": Arm("Tuned schedule-free AdamW", schedule_free, max_trials=6),
    "unscheduled": Arm("Ours, without total_steps", unscheduled, RULE_VERSION),
    "full-rank": Arm("Ours, with full_rank=True", full_rank, RULE_VERSION),
    "default": Arm("AdamW's defaults", default_adamw),
}
