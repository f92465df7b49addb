"""Schedules. Each is a pure function of time, so a resumed run needs no state for them."""

import math
from collections.abc import Callable, Iterable

from kfac_train.arms.options import OptimizerOptions
from kfac_train.optimizer.schedule import planned_shape
from kfac_train.training.plan import Plan


def create_lr_schedule(
    workers: int,
    warmup_epochs: float,
    decay_schedule: Iterable[float] | None,
    alpha: float = 0.1,
    *,
    start_factor: float | None = None,
) -> Callable[[float], float]:
    """A lambda of the (fractional) epoch, for `LambdaLR`.

    It rises linearly from `start_factor` to 1 over the warm-up, and is then multiplied by `alpha`
    for each milestone reached. `start_factor` defaults to 1 / workers; give it to warm up alone.
    """
    if workers < 1 or warmup_epochs < 0:
        raise ValueError("workers must be at least 1, and warmup_epochs at least 0")
    start = 1 / workers if start_factor is None else start_factor
    if not 0 < start <= 1:
        raise ValueError(f"start_factor must be above 0 and at most 1, not {start}")
    milestones = tuple(decay_schedule or ())

    def factor(epoch: float) -> float:
        if epoch < warmup_epochs:
            return start + (1 - start) * epoch / warmup_epochs
        return alpha ** sum(epoch >= milestone for milestone in milestones)

    return factor


def rate_schedule(options: OptimizerOptions, plan: Plan) -> Callable[[int], float]:
    """The run's `LambdaLR` lambda, of the optimizer step. No step has a rate of zero."""
    workers = options.rate_scale
    total_epochs = plan.epoch_at(plan.total_steps)
    warmup = options.warmup_epochs
    if warmup is None:
        warmup = options.warmup_fraction * total_epochs
    start = 1 / (1 + warmup * plan.steps_per_epoch)
    if options.lr_schedule == "step" and workers > 1:
        start = 1 / workers  # From one worker's rate, as in Goyal et al.
    stepped = create_lr_schedule(
        workers, warmup, options.lr_decay, options.lr_alpha, start_factor=start
    )

    def factor(step: int) -> float:
        epoch = plan.epoch_at(step)
        if epoch < warmup or options.lr_schedule == "step":
            return stepped(epoch)
        if epoch >= total_epochs:
            return 0.0
        if options.lr_schedule == "wsd":
            cooldown = min(options.cooldown_fraction * total_epochs, total_epochs - warmup)
            return min(1.0, (total_epochs - epoch) / cooldown) if cooldown else 1.0
        done = (epoch - warmup) / (total_epochs - warmup)
        return 1 - done if options.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2

    return factor


def length_for_optimizer(options: OptimizerOptions, plan: Plan) -> int | None:
    """`KFACOptimizer`'s `total_steps`, unless its own schedule would then cut the run's."""
    factor, total = rate_schedule(options, plan), plan.total_steps
    steps = [*range(0, total, total // 100 + 1), total - 1]
    fits = total > 0 and all(factor(step) <= 1.001 * planned_shape(step, total) for step in steps)
    return total if fits else None
