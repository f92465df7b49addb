"""Muon for hidden weights, and AdamW for the rest."""

import re
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer

from kfac_train.arms.arm import Arm
from kfac_train.arms.groups import first_convolution, parameter_groups
from kfac_train.arms.muon_optimizer import Cut, Muon
from kfac_train.arms.options import UpdateOptions
from kfac_train.curvature.layers.fused import output_pieces
from kfac_train.curvature.wrappers import class_names


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    hidden = _hidden_matrices(model)
    if not options.muon_input_layers:
        hidden -= _other_input_weights(model)
    companion_rate = options.muon_companion_lr * options.rate_scale
    rest: dict[Tensor, float] = {p: companion_rate for p in model.parameters() if p not in hidden}
    groups = parameter_groups(model, options, apart=rest)
    for group in groups:
        group["muon"] = group["params"][0] in hidden
    return Muon(
        groups,
        lr=groups[0]["lr"],
        momentum=float(options.momentum),
        nesterov=options.nesterov and options.momentum > 0,
        betas=(0.9, options.beta2),
        cuts=_cuts(model),
        compile=options.compile,
    )


def muon_for(
    model: nn.Module,
    lr: float = 0.02,
    adamw_lr: float = 3e-3,
    *,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
) -> Muon:
    """Muon on the model's hidden matrices, and AdamW on the rest. Vectors are not decayed."""
    hidden = _hidden_matrices(model) - _other_input_weights(model)
    trained = [p for p in model.parameters() if p.requires_grad]
    rest = [p for p in trained if p not in hidden]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p in hidden], "weight_decay": weight_decay, "muon": True},
        {"params": [p for p in rest if p.ndim > 1], "weight_decay": weight_decay, "lr": adamw_lr},
        {"params": [p for p in rest if p.ndim <= 1], "lr": adamw_lr},
    ]
    return Muon(
        [group for group in groups if group["params"]],
        lr=lr,
        momentum=momentum,
        nesterov=momentum > 0,
        betas=(0.9, 0.99),
        cuts=_cuts(model),
    )


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Muon's authors use it for every matrix except embeddings and the output layer."""
    modules = list(model.modules())
    outer: list[nn.Module] = [m for m in modules if isinstance(m, nn.Linear)][-1:]  # type: ignore[assignment]
    outer += [m for m in modules if isinstance(m, nn.Embedding | nn.AdaptiveLogSoftmaxWithLoss)]
    excluded = {parameter for module in outer for parameter in module.parameters()}
    return {p for p in model.parameters() if p.ndim > 1 and p not in excluded}


def _other_input_weights(model: nn.Module) -> set[Tensor]:
    """The first convolution, and embeddings that are bare parameters, as a ViT's positions are."""
    first = first_convolution(model)
    return {
        weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if re.search("embed|token|^pos", name) or module is first
    }


def _cuts(model: nn.Module) -> dict[Tensor, Cut]:
    # Hugging Face's Conv1D is a linear layer that stores (inputs, outputs).
    transposed = {m.weight for m in model.modules() if "Conv1D" in class_names(m)}
    fused = output_pieces(model)
    batched = {
        weight
        for module in model.modules()
        if not (hasattr(module, "kernel_size") or isinstance(module, ParametrizationList))
        for weight in module.parameters(recurse=False)
        if weight.ndim == 3 and min(weight.shape[1:]) > 1
    }
    return {
        p: Cut(tuple(fused.get(p, ())), p in transposed, p in batched) for p in model.parameters()
    }


ARM = Arm(
    name="muon",
    title="Muon",
    optimizer="muon",
    build=build,
    own_defaults={"lr": 0.02, "weight_decay": 5e-4},
    reads=("momentum", "nesterov", "beta2", "muon_companion_lr"),
    shards=True,
    defaults={
        "cifar": {
            "lr": 0.09,
            "momentum": 0.86,
            "weight_decay": 0.0086,
            "muon_companion_lr": 0.084,
            "input_lr_scale": 3.0,
        },
        "cifar-small": {"lr": 0.18},
        "imagenet": {
            "lr": 0.01,
            "momentum": 0.9,
            "weight_decay": 0.01,
            "muon_companion_lr": 1e-3,
        },
        "image-fine-tuning": {
            "lr": 0.03,
            "momentum": 0.9,
            "weight_decay": 0.0,
            "muon_companion_lr": 3e-3,
        },
        "lm": {
            "lr": 0.043,
            "momentum": 0.89,
            "weight_decay": 0.021,
            "muon_companion_lr": 0.014,
            "input_lr_scale": 3.0,
        },
        # These give steps about as long as AdamW's defaults do, in a model of width 1,000.
        "text-fine-tuning": {
            "lr": 2e-4,
            "momentum": 0.9,
            "weight_decay": 0.0,
            "muon_companion_lr": 2e-5,
        },
        "preference-tuning": {"lr": 1e-5, "muon_companion_lr": 1e-6},
    },
    search={
        "cifar": {
            "lr": (0.015, 0.5),
            "momentum": (0.3, 0.95),
            "weight_decay": (0.002, 0.3),
            "muon_companion_lr": (0.003, 0.3),
        },
        "lm": {
            "lr": (0.006, 0.15),
            "momentum": (0.5, 0.97),
            "weight_decay": (0.002, 0.3),
            "muon_companion_lr": (0.002, 0.06),
        },
        "text-fine-tuning": {
            "lr": (1e-5, 0.03),
            "momentum": (0.5, 0.96),
            "weight_decay": (1e-3, 0.3),
            "muon_companion_lr": (1e-6, 3e-3),
        },
    },
)
