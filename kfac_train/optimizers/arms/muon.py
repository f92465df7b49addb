"""Muon for hidden weights, and AdamW for the rest."""

from torch import Tensor, nn
from torch.optim import Optimizer

from kfac_train.optimizers.arm import Arm
from kfac_train.optimizers.groups import parameter_groups
from kfac_train.optimizers.muon import Muon
from kfac_train.optimizers.options import UpdateOptions


def build(model: nn.Module, options: UpdateOptions, rate_scale: int) -> Optimizer:
    hidden = _hidden_matrices(model)
    groups = parameter_groups(model, options, apart=hidden)
    for group in groups:
        group["muon"] = group["params"][0] in hidden
        if not group["muon"]:
            group["lr"] = options.muon_companion_lr * rate_scale
    groups.sort(key=lambda group: not group["muon"])  # The logged rate is the first group's.
    return Muon(
        groups,
        lr=options.base_lr * rate_scale,
        momentum=float(options.momentum),
        nesterov=options.nesterov and options.momentum > 0,
        betas=(0.9, options.beta2),
    )


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """What Muon is meant for: all matrices but embeddings and the output layer."""
    outer: list[nn.Module] = [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]  # type: ignore[assignment]
    outer += [
        m for m in model.modules() if isinstance(m, nn.Embedding | nn.AdaptiveLogSoftmaxWithLoss)
    ]
    excluded = {parameter for module in outer for parameter in module.parameters()}
    return {p for p in model.parameters() if p.ndim > 1 and p not in excluded}


ARM = Arm(
    name="muon",
    place=40,
    flags={"optimizer": "muon", "kfac_update_freq": 0},
    build=build,
    defaults={
        "cifar": {
            "base_lr": 0.09,
            "momentum": 0.86,
            "weight_decay": 0.0086,
            "muon_companion_lr": 0.084,
        },
        "cifar-small": {"base_lr": 0.18},
        "imagenet": {
            "base_lr": 0.01,
            "momentum": 0.9,
            "weight_decay": 0.01,
            "muon_companion_lr": 1e-3,
        },
        "image-fine-tuning": {
            "base_lr": 0.03,
            "momentum": 0.9,
            "weight_decay": 0.0,
            "muon_companion_lr": 3e-3,
        },
        "lm": {
            "base_lr": 0.043,
            "momentum": 0.89,
            "weight_decay": 0.021,
            "muon_companion_lr": 0.014,
        },
        # Not measured.
        "text-fine-tuning": {
            "base_lr": 3e-4,
            "momentum": 0.9,
            "weight_decay": 0.0,
            "muon_companion_lr": 5e-5,
        },
    },
    search={
        "cifar": {
            "base_lr": (0.015, 0.5),
            "momentum": (0.3, 0.95),
            "weight_decay": (0.002, 0.3),
            "muon_companion_lr": (0.003, 0.3),
        },
        "lm": {
            "base_lr": (0.006, 0.15),
            "momentum": (0.5, 0.97),
            "weight_decay": (0.002, 0.3),
            "muon_companion_lr": (0.002, 0.06),
        },
    },
)
