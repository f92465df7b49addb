"""Building the optimizer and the preconditioner from options."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.kfac_pytorch.adapter import KFACPytorch
from kfac_train.optimizers.muon import Muon
from kfac_train.preconditioner import KFAC
from kfac_train.preconditioner.settings import Settings
from kfac_train.runtime.errors import UsageError
from kfac_train.training.options import (
    OptimizerOptions,
    TrainingOptions,
    engine_keywords,
    in_flag_terms,
)
from kfac_train.training.plan import Plan
from kfac_train.training.schedule import create_lr_schedule


def build_optimizer(
    model: nn.Module, options: OptimizerOptions, rate_scale: int
) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise UsageError("--model has no trainable parameters")
    hidden = _hidden_matrices(model) if options.optimizer == "muon" else set()
    rate = options.base_lr * rate_scale
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for parameter in trained:
        decayed = options.decay_all or parameter.ndim > 1
        group = groups.setdefault((decayed, parameter in hidden), {"params": []})
        group["params"].append(parameter)
        group["weight_decay"] = options.weight_decay * decayed
        if parameter in hidden:
            group["muon"] = True
        elif options.optimizer == "muon":
            group["lr"] = options.muon_companion_lr * rate_scale
    listed, momentum = list(groups.values()), float(options.momentum)
    nesterov = options.nesterov and momentum > 0
    if options.optimizer == "sgd":
        return torch.optim.SGD(listed, rate, momentum, nesterov=nesterov)
    if options.optimizer == "adamw":
        return torch.optim.AdamW(listed, rate, (momentum, float(options.beta2)), fused=True)
    listed.sort(key=lambda group: "muon" not in group)  # The logged rate is the first group's.
    return Muon(listed, lr=rate, momentum=momentum, nesterov=nesterov, betas=(0.9, options.beta2))


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """What Muon is meant for: all matrices but embeddings and the output layer."""
    outer: list[nn.Module] = [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]  # type: ignore[assignment]
    outer += [
        m for m in model.modules() if isinstance(m, nn.Embedding | nn.AdaptiveLogSoftmaxWithLoss)
    ]
    excluded = {parameter for module in outer for parameter in module.parameters()}
    return {p for p in model.parameters() if p.ndim > 1 and p not in excluded}


def build_preconditioner(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    options: TrainingOptions,
    plan: Plan,
    grad_scaler: torch.amp.GradScaler,
) -> KFAC | KFACPytorch | None:
    if not options.kfac_update_freq:
        return None
    keywords = _scheduled(engine_keywords(options), options, plan)
    attachments: dict[str, Any] = {
        "skip_layers": options.kfac_skip_layers,
        "grad_scaler": grad_scaler if grad_scaler.is_enabled() else None,
    }
    try:
        if options.kfac_backend == "native":
            return KFAC(model, optimizer, **keywords, **attachments)
        attachments["accumulation_steps"] = options.batches_per_allreduce
        return KFACPytorch(model, optimizer, Settings(**keywords), **attachments)
    except ValueError as error:
        raise UsageError(in_flag_terms(str(error))) from None


def _scheduled(keywords: dict[str, Any], options: TrainingOptions, plan: Plan) -> dict[str, Any]:
    """The keywords, with functions of the step for those that have milestones."""

    def stepped(
        start: Any, epochs: Sequence[float], alpha: float, finish: Callable[[float], float]
    ) -> Callable[[int], float]:
        factor = create_lr_schedule(1, 0, epochs, alpha)
        return lambda step: finish(start * factor(plan.epoch_at(step)))

    start = Settings(**keywords)
    if options.kfac_damping_decay:
        name = "relative_damping" if start.damping is None else "damping"
        keywords[name] = stepped(
            getattr(start, name), options.kfac_damping_decay, options.kfac_damping_alpha, float
        )
    for name in ("update_freq", "factor_update_freq"):
        # Factor updates thin out with the decompositions, unless they have their own schedule.
        source = name if getattr(options, f"kfac_{name}_decay") else "update_freq"
        if epochs := getattr(options, f"kfac_{source}_decay"):
            alpha = getattr(options, f"kfac_{source}_alpha")
            keywords[name] = stepped(
                getattr(start, name), epochs, alpha, lambda v: max(1, round(v))
            )
    return keywords
