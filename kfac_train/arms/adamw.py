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
    if len({getattr(p, "device_mesh", None) for g in groups for p in g["params"]}) > 1:
        return AdamW(groups, betas=betas, foreach=False)  # One kernel cannot span meshes.
    return AdamW(groups, betas=betas, fused=fused)


def only(tables: Mapping[TaskKind, Mapping[str, Any]], *names: str) -> dict[TaskKind, Any]:
    """Some of AdamW's defaults or ranges, for an arm whose settings mean the same."""
    return {kind: {n: table[n] for n in names if n in table} for kind, table in tables.items()}


ARM = Arm(
    name="adamw",
    title="AdamW",
    optimizer="adamw",
    build=build,
    shards=True,
    defaults={
        "cifar": {"lr": 0.029, "momentum": 0.82, "weight_decay": 0.03},
        "cifar-small": {"weight_decay": 0.003},
        "imagenet": {"lr": 1e-3, "momentum": 0.9, "weight_decay": 0.05},
        "image-fine-tuning": {"lr": 3e-3, "momentum": 0.9, "weight_decay": 0.01},
        "lm": {"lr": 0.011, "momentum": 0.76, "weight_decay": 0.021, "beta2": 0.983},
        # The rates of TRL's SFT and DPO trainers. Higher ones can ruin a large pretrained model.
        "text-fine-tuning": {"lr": 2e-5, "momentum": 0.9, "weight_decay": 0.0},
        "preference-tuning": {"lr": 1e-6},
    },
    search={
        "cifar": {"lr": (0.003, 0.3), "momentum": (0.4, 0.96), "weight_decay": (0.003, 1)},
        "lm": {
            "lr": (0.0015, 0.04),
            "momentum": (0.2, 0.96),
            "weight_decay": (0.005, 1),
            "beta2": (0.9, 0.998),
        },
        # A small model or an adapter does best far above the cautious default.
        "text-fine-tuning": {
            "lr": (1e-6, 3e-3),
            "momentum": (0.5, 0.96),
            "weight_decay": (1e-3, 0.3),
        },
    },
)
