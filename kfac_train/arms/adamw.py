"""AdamW."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer

from kfac_train.arms.arm import Arm, TaskKind
from kfac_train.arms.groups import parameter_groups, suits_fused_kernels
from kfac_train.arms.options import UpdateOptions


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    betas = float(options.momentum), float(options.beta2)
    groups = parameter_groups(model, options)
    fused = all(suits_fused_kernels(p) for group in groups for p in group["params"])
    return AdamW(groups, options.peak_rate, betas, fused=fused)


def only(tables: Mapping[TaskKind, Mapping[str, Any]], *names: str) -> dict[TaskKind, Any]:
    """Some of AdamW's defaults or ranges, for an arm whose settings mean the same."""
    return {kind: {n: table[n] for n in names if n in table} for kind, table in tables.items()}


ARM = Arm(
    name="adamw",
    optimizer="adamw",
    build=build,
    trainer_lr=0.1,
    shards=True,
    defaults={
        "cifar": {"base_lr": 0.029, "momentum": 0.82, "weight_decay": 0.03},
        "cifar-small": {"weight_decay": 0.003},
        "imagenet": {"base_lr": 1e-3, "momentum": 0.9, "weight_decay": 0.05},
        "image-fine-tuning": {"base_lr": 3e-3, "momentum": 0.9, "weight_decay": 0.01},
        "lm": {"base_lr": 0.011, "momentum": 0.76, "weight_decay": 0.021, "beta2": 0.983},
        # 1e-3 scores better on a short run of DPO, but is far above what fine-tuning usually bears.
        "text-fine-tuning": {"base_lr": 3e-4, "momentum": 0.9, "weight_decay": 0.0},
    },
    search={
        "cifar": {"base_lr": (0.003, 0.3), "momentum": (0.4, 0.96), "weight_decay": (0.003, 1)},
        "lm": {
            "base_lr": (0.0015, 0.04),
            "momentum": (0.5, 0.96),
            "weight_decay": (0.005, 1),
            "beta2": (0.9, 0.998),
        },
    },
)
