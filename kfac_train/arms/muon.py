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
    hidden = set(muon_matrices(model))
    if options.muon_input_layers:
        hidden = set[Tensor](p for p in model.parameters() if p.ndim > 1) - _outer_weights(model)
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
    embedding_lr: float | None = None,
    momentum: float = 0.95,
    weight_decay: float = 0.0,
    hidden_only: bool | None = None,
    match_adamw: bool = False,
) -> Muon:
    """Muon on the model's matrices, and AdamW on the rest. Vectors are not decayed.

    Args:
        embedding_lr: AdamW's rate for embeddings, in place of `adamw_lr`. It leaves the share that
            they lose to decay as it is.
        hidden_only: Whether AdamW takes the first and the last matrix. By default it takes a first
            convolution and the last linear layer, as Muon's authors advise.
        match_adamw: Make a step as long as AdamW's at the same `lr`, and not as torch's Muon's.
    """
    matrices = set(muon_matrices(model, hidden_only))
    tables = _tables(model) if embedding_lr else set()
    groups: dict[str, dict[str, Any]] = {
        "muon": {"weight_decay": weight_decay, "muon": True},
        "matrices": {"weight_decay": weight_decay, "lr": adamw_lr},
        "vectors": {"lr": adamw_lr},
    }
    if embedding_lr:
        decay = weight_decay * adamw_lr / embedding_lr
        groups["tables"] = {"weight_decay": decay, "lr": embedding_lr}
    for p in (p for p in model.parameters() if p.requires_grad):
        kind = "muon" if p in matrices else "tables" if p in tables else "matrices"
        groups[kind if p.ndim > 1 else "vectors"].setdefault("params", []).append(p)
    return Muon(
        [group for group in groups.values() if "params" in group],
        lr=lr,
        momentum=momentum,
        nesterov=momentum > 0,
        betas=(float(momentum), 0.99),
        match_adamw=match_adamw,
        cuts=_cuts(model),
    )


def muon_matrices(model: nn.Module, hidden_only: bool | None = None) -> list[Tensor]:
    """The weights that Muon steps. `muon_for` describes `hidden_only`."""
    others = _tables(model)
    if hidden_only is None:
        first = first_convolution(model)
        others |= _outer_weights(model) | set(first.parameters(recurse=False) if first else ())
    trained: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    matrices = [p for p in trained if p.ndim > 1 and p not in others]
    has_embedding = any(isinstance(module, nn.Embedding) for module in model.modules())
    return matrices[0 if has_embedding else 1 : -1] if hidden_only else matrices


def _outer_weights(model: nn.Module) -> set[Tensor]:
    """Those of embedding layers and of the output layer."""
    modules = list(model.modules())
    outer: list[nn.Module] = [m for m in modules if isinstance(m, nn.Linear)][-1:]  # type: ignore[assignment]
    outer += [m for m in modules if isinstance(m, nn.Embedding | nn.AdaptiveLogSoftmaxWithLoss)]
    return {parameter for module in outer for parameter in module.parameters()}


def _tables(model: nn.Module) -> set[Tensor]:
    """Embeddings, with those that are bare parameters, as a ViT's positions are."""
    return {
        weight
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=isinstance(module, nn.Embedding))
        if isinstance(module, nn.Embedding) or re.search("embed|token|^pos", name)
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
            "momentum": (0.3, 0.97),
            "input_lr_scale": (0.3, 100),
            "muon_companion_lr": (0.002, 0.06),
            "weight_decay": (0.002, 0.3),
        },
        "text-fine-tuning": {
            "lr": (1e-5, 0.03),
            "momentum": (0.5, 0.96),
            "weight_decay": (1e-3, 0.3),
            "muon_companion_lr": (1e-6, 3e-3),
        },
    },
)
