"""SGD with momentum."""

from torch import nn
from torch.optim import SGD, Optimizer

from kfac_train.optimizers.arm import Arm
from kfac_train.optimizers.groups import parameter_groups
from kfac_train.optimizers.options import UpdateOptions


def build(model: nn.Module, options: UpdateOptions, rate_scale: int) -> Optimizer:
    momentum = float(options.momentum)
    nesterov = options.nesterov and momentum > 0
    return SGD(
        parameter_groups(model, options), options.base_lr * rate_scale, momentum, nesterov=nesterov
    )


ARM = Arm(
    name="sgd",
    place=20,
    flags={"optimizer": "sgd", "kfac_update_freq": 0},
    build=build,
    defaults={
        "cifar": {"base_lr": 0.23, "momentum": 0.89, "weight_decay": 5e-4},
        "cifar-small": {"weight_decay": 1e-4},
        "imagenet": {"base_lr": 0.025, "momentum": 0.9, "weight_decay": 5e-4},
        "image-fine-tuning": {"base_lr": 0.1, "momentum": 0.9, "weight_decay": 1e-4},
        "lm": {"base_lr": 0.5, "momentum": 0.86, "weight_decay": 1e-5},
        "text-fine-tuning": {"base_lr": 0.03, "momentum": 0.9, "weight_decay": 0.0},
    },
    search={
        "cifar": {"base_lr": (0.04, 2), "momentum": (0.5, 0.97), "weight_decay": (1e-4, 1e-2)},
        "lm": {"base_lr": (0.1, 3), "momentum": (0.5, 0.97), "weight_decay": (1e-5, 3e-3)},
    },
    decay_range=(1e-6, 3e-3),
)
