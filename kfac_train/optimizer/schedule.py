"""What a parameter group's `lr` means: a rate that the user named, or only a schedule's shape."""

from typing import Any

from torch import Tensor

# The `lr` of a group that has none. Schedulers scale it, which gives the shape of the schedule.
# It is a number that nobody would type, so a group whose peak differs from it has a named rate.
NOMINAL_LR = 1021 * 2.0**-20
GROUP_DEFAULTS: dict[str, Any] = {"lr_is_named": None, "highest_lr": 0.0}
# With `total_steps`, the run warms up until the first share of it, and decays from the second.
WARMUP_SHARE, HOLD_SHARE = 0.05, 0.4
# Without it, the automatic step still warms up over a few steps.
WARMUP_STEPS = 10
# A run of unknown length is taken to be at least this long, and to be half done.
SHORTEST_RUN = 100
# With no schedule of any kind, steps also shrink by a power of time from this step on.
SETTLING_STEP, SETTLING_POWER = 30, 0.25


def run_length(step: int, total_steps: int | None) -> int:
    return total_steps or max(SHORTEST_RUN, 2 * step)


def peak_rate(group: dict[str, Any]) -> float | Tensor:
    """torch's schedulers leave their peak in the group. Otherwise it is the highest rate so far."""
    peak = group.get("max_lr", group.get("initial_lr", group["lr"]))
    return peak if isinstance(peak, Tensor) else max(peak, group["highest_lr"])


def settle_meaning(group: dict[str, Any]) -> None:
    """The first step decides, so that later changes of `lr` only shape the schedule."""
    if group["lr_is_named"] is None:
        group["lr_is_named"] = is_named(group)
    if not isinstance(group["lr"], Tensor):
        group["highest_lr"] = max(group["highest_lr"], float(group["lr"]))


def is_named(group: dict[str, Any]) -> bool:
    if "max_lr" in group:  # OneCycleLR sets rates of its own, however late it is made.
        return True
    if group["lr_is_named"] is not None:
        return bool(group["lr_is_named"])
    peak = group.get("initial_lr", group["lr"])
    return isinstance(peak, Tensor) or peak != NOMINAL_LR


def planned_shape(step: int, total_steps: int) -> float:
    """A linear warm-up, a hold and a linear decay. Past the end, the last value stays."""
    warmup = max(1.0, WARMUP_SHARE * total_steps)
    decay = max(1.0, total_steps - max(warmup, HOLD_SHARE * total_steps))
    return min(1.0, (step + 1) / warmup, max(1, total_steps - step) / decay)


def settling(group: dict[str, Any], step: int, total_steps: int | None) -> float:
    if total_steps or "initial_lr" in group:
        return 1.0
    return float((SETTLING_STEP / max(step, SETTLING_STEP)) ** SETTLING_POWER)


def automatic_shape(group: dict[str, Any], step: int, total_steps: int | None) -> float:
    """Where a scheduler and our own schedule both apply, the lower wins, so none applies twice."""
    own = planned_shape(step, total_steps) if total_steps else min(1.0, (step + 1) / WARMUP_STEPS)
    scheduled = float(group["lr"]) / NOMINAL_LR
    return min(scheduled, own * settling(group, step, total_steps))


def named_rate(group: dict[str, Any], step: int, total_steps: int | None) -> float | Tensor:
    if not total_steps:
        return group["lr"]
    planned = peak_rate(group) * planned_shape(step, total_steps)
    rate = group["lr"]
    return rate.clamp_max(planned) if isinstance(rate, Tensor) else min(rate, planned)
