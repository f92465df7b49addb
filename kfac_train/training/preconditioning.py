"""Building the preconditioner, with its schedules fitted to a run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from kfac_train.arms.kfac_options import engine_keywords, in_flag_terms
from kfac_train.kfac_pytorch.adapter import KFACPytorch
from kfac_train.preconditioner import KFAC
from kfac_train.preconditioner.settings import Settings
from kfac_train.runtime.errors import UsageError
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.schedule import create_lr_schedule


def build_preconditioner(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    options: TrainingOptions,
    plan: Plan,
    grad_scaler: torch.amp.GradScaler,
) -> KFAC | KFACPytorch | None:
    if not options.has_preconditioner:
        return None
    keywords = _scheduled(engine_keywords(options), options, plan)
    attachments: dict[str, Any] = {
        "skip_layers": options.kfac_skip_layers,
        "grad_scaler": grad_scaler if grad_scaler.is_enabled() else None,
    }
    try:
        if options.kfac_backend == "native":
            return KFAC(model, optimizer, **keywords, **attachments, compile=options.compile)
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
