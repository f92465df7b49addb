"""SGD with momentum."""

import torch
from torch import nn
from torch.optim import SGD, Optimizer

from kfac_train.arms.arm import Arm
from kfac_train.arms.groups import parameter_groups, suits_fused_kernels
from kfac_train.arms.options import UpdateOptions


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    momentum = float(options.momentum)
    groups = parameter_groups(model, options)
    # The fused kernel takes no sparse gradients.
    fused = not any(getattr(module, "sparse", False) is True for module in model.modules())
    weights = [weight for group in groups for weight in group["params"]]
    # On a CPU, torch 2.9 to 2.13 store no result for 16-bit weights (pytorch#191763).
    fused &= all(suits_fused_kernels(p) and not (p.is_cpu and p.itemsize == 2) for p in weights)
    nesterov = options.nesterov and momentum > 0
    optimizer = SGD(groups, momentum=momentum, nesterov=nesterov, fused=fused)
    if fused and momentum:
        optimizer.register_step_pre_hook(_start_momentum_at_zero)
    return optimizer


def _start_momentum_at_zero(optimizer: Optimizer, *_: object) -> None:
    """The fused kernel would leave it unwritten if a weight's first step were skipped or late."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


ARM = Arm(
    name="sgd",
    title="SGD",
    optimizer="sgd",
    build=build,
    own_defaults={"lr": 0.1, "weight_decay": 5e-4},
    reads=("momentum", "nesterov"),
    scales_default_rate=True,
    defaults={
        "cifar": {"lr": 0.23, "momentum": 0.89, "weight_decay": 5e-4},
        "cifar-small": {"weight_decay": 1e-4},
        "imagenet": {"lr": 0.025, "momentum": 0.9, "weight_decay": 5e-4},
        "image-fine-tuning": {"lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4},
        "lm": {"lr": 0.5, "momentum": 0.86, "weight_decay": 1e-5},
        "text-fine-tuning": {"lr": 2e-3, "momentum": 0.9, "weight_decay": 0.0},
        "preference-tuning": {"lr": 1e-4},
    },
    search={
        "cifar": {"lr": (0.04, 2), "momentum": (0.5, 0.97), "weight_decay": (1e-4, 1e-2)},
        "lm": {"lr": (0.1, 3), "momentum": (0.5, 0.97), "weight_decay": (1e-5, 3e-3)},
        "text-fine-tuning": {
            "lr": (1e-4, 0.3),
            "momentum": (0.5, 0.96),
            "weight_decay": (1e-6, 3e-3),
        },
    },
    decay_range=(1e-6, 3e-3),
)
