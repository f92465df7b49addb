"""What follows from the number of a step: when factors are refreshed, and what `lr` then means.

A group's `lr` is either a rate that the user named, or only a schedule's shape.
"""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from torch import Tensor

Group = dict[str, Any]
# The `lr` of a group that has none. It is near AdamW's default, so that a scheduler's own rates,
# such as `eta_min`, keep their usual proportion. Nobody would type it, so it names no rate.
NOMINAL_LR = 1021 * 2.0**-20
# These rates ask for the automatic step. The second is what Prodigy's users give.
AUTOMATIC_RATES = NOMINAL_LR, 1.0
# What each group remembers. `highest_lr` is the highest that it has stepped with, and
# `scheduled_from` is the step at which its `lr` first changed. `expected_peak` is where a warm-up
# that is written by hand is taken to lead, or 0.
HISTORY: Group = {
    "lr_is_named": None,
    "highest_lr": 0.0,
    "scheduled_from": None,
    "expected_peak": 0.0,
}
# With `total_steps`, the run warms up until the first share of it, and decays from the second.
WARMUP_SHARE, HOLD_SHARE = 0.05, 0.4
# Without it, the automatic step still warms up over a few steps.
WARMUP_STEPS = 10
# A schedule that stays at a share s of its expected peak may be warming up, or have other units. So
# it is raised toward the whole automatic step, which it reaches after s times this many steps.
PATIENCE = 200_000
# An `lr` that first falls below this share of the constructor's is taken to have other units.
OTHER_UNITS = 0.05
# A run of unknown length is taken to be at least this long, and to be half done.
SHORTEST_RUN = 100
# Until a schedule of any kind shows, steps also shrink by a power of time from this step on.
SETTLING_STEP, SETTLING_POWER = 30, 0.25
# The steps between refreshes, from each of these steps on.
PERIODS = ((0, 20), (200, 40), (1000, 80))
EARLY_REFRESHES = (1, 2, 4, 8)
# By default these follow. A pretrained model can learn a small data set by heart in one period.
WATCHFUL_REFRESHES = (13, 20, 28)
# Cubes modulo a prime are as good as random numbers.
SCATTERING_PRIME = 10_007


def last_refresh(step: int, update_freq: int | None) -> int:
    """The latest step up to this one at which a refresh is due.

    Curvature changes fastest at the start, so some steps of the first period count too. By default,
    later ones fall at irregular places in the second half of their periods. Even spacing could miss
    every repeat of data that is not shuffled, or meet the same batch every time.
    """
    since, period = PERIODS[bisect.bisect(PERIODS, (step, math.inf)) - 1]
    period = update_freq or period
    start = step - step % period
    if update_freq:
        return start or max(own for own in (0, *EARLY_REFRESHES) if own <= step)
    due = start + period - 1 - start**3 % SCATTERING_PRIME % (period // 2)
    if start and due <= step:
        return due
    if start > period:
        return last_refresh(max(start, since) - 1, None)
    return max(own for own in (0, *EARLY_REFRESHES, *WATCHFUL_REFRESHES) if own <= step)


def is_refresh_due(step: int, update_freq: int | None) -> bool:
    return last_refresh(step, update_freq) == step


def asks_for_automatic(group: Group) -> bool:
    return bool(group.get("auto_lr")) or float(group["lr"]) in AUTOMATIC_RATES


def decide_meanings(groups: Sequence[Group], defaults: Group) -> None:
    """Decide for good whether each new group has a named rate.

    A group that joins automatic ones is automatic too, unless its `lr` is above theirs and would
    so shorten their steps. One at a rate of zero is only held still, so it goes with the others.
    """
    ceiling = max([_top_rate(g) for g in groups if g.get("lr_is_named") is False], default=-1)
    new = [group for group in groups if group.get("lr_is_named") is None]
    for group in sorted(new, key=lambda group: not float(group["lr"])):
        group.update(HISTORY | group)
        lr, decided = float(group["lr"]), [g for g in groups if g.get("lr_is_named") is not None]
        automatic = [own for own in decided if not own["lr_is_named"]]
        is_named = not (lr <= ceiling or asks_for_automatic(group))
        if is_named and not lr:
            is_named = not automatic if decided else not asks_for_automatic(defaults)
        group["lr_is_named"] = is_named
        if is_named:
            group["expected_peak"] = lr
        elif lr in AUTOMATIC_RATES and (whole := max(map(_top_rate, automatic), default=0)):
            group["lr"] = whole  # It asks for the whole step, in whatever units the others have.


def _top_rate(group: Group) -> float:
    return max(float(group["lr"]), float(group.get("initial_lr", 0)), group["highest_lr"])


def is_named(group: Group) -> bool:
    """`OneCycleLR` names a rate of its own, however late it is made."""
    return bool(group["lr_is_named"] or ("max_lr" in group and not group["auto_lr"]))


def was_assigned(group: Group) -> bool:
    """Before the first step, whether an automatic group was given what looks like a rate."""
    first = group.get("initial_lr", group["lr"])
    return not (is_named(group) or group["auto_lr"] or first in (0, *AUTOMATIC_RATES))


def _can_read(lr: Any) -> bool:
    """A rate that lies on a GPU is not read, because the host would wait for it."""
    return not isinstance(lr, Tensor) or lr.is_cpu


def _is_share_of_placeholder(lr: float) -> bool:
    """Whether it is a simple fraction of it, as it is if the user's code has read it and scaled it.

    The placeholder's prime factor 1021 keeps a number that was typed from being one.
    """
    share = Fraction(lr / NOMINAL_LR).limit_denominator(20_000)
    is_exact = math.isclose(share, lr / NOMINAL_LR, rel_tol=1e-13)
    return is_exact and 0 < share < 1 and share.denominator % 1021 != 0


def noted(group: Group, step: int) -> Group:
    """The group's history, with its present `lr` taken into it."""
    highest, start, expected = group["highest_lr"], group["scheduled_from"], group["expected_peak"]
    if not group["lr_is_named"] or _can_read(group["lr"]):
        lr = float(group["lr"])
        is_first_change = start is None and lr not in (0, highest)
        if not group["lr_is_named"] and "initial_lr" not in group:
            is_untouched = is_first_change and highest in (0, *AUTOMATIC_RATES)
            if is_untouched and _is_share_of_placeholder(lr):
                expected = 0.0 if highest else NOMINAL_LR
            elif is_untouched and lr < OTHER_UNITS * highest:
                highest = 0.0
            elif lr and lr <= highest:  # The warm-up is over.
                expected = 0.0
        start = step if is_first_change and highest else start
        highest = max(highest, lr)
    return group | {"highest_lr": highest, "scheduled_from": start, "expected_peak": expected}


def note_rates(groups: Sequence[Group], step: int) -> None:
    for group in groups:
        group.update(noted(group, step))


def _scheduled_peak(group: Group) -> float:
    """torch's schedulers leave their peak in the group. It is 0 without one."""
    peak: Any = group.get("max_lr", group.get("initial_lr", 0))
    return float(peak) if _can_read(peak) else float(group["expected_peak"])


def peak_of(group: Group) -> float:
    return max(_scheduled_peak(group) or group["expected_peak"], float(group["highest_lr"]))


def run_length(step: int, total_steps: int | None) -> int:
    return total_steps if total_steps and step < total_steps else max(SHORTEST_RUN, 2 * step)


def _settled(step: int) -> float:
    return float((SETTLING_STEP / max(step, SETTLING_STEP)) ** SETTLING_POWER)


def planned_shape(step: int, total_steps: int) -> float:
    """A linear warm-up, a hold and a linear decay.

    Past the end it rises again as fast as it fell. So a few steps too many do no harm, and a run
    that goes on for long learns as one without a schedule does.
    """
    warmup = max(1.0, WARMUP_SHARE * total_steps)
    decay = max(1.0, total_steps - max(warmup, HOLD_SHARE * total_steps))
    if step >= total_steps:
        return min((step + 1 - total_steps) / decay, _settled(step))
    return min(1.0, (step + 1) / warmup, (total_steps - step) / decay)


def settling(groups: Sequence[Group], step: int, total_steps: int | None) -> float:
    if total_steps:
        return 1.0
    for group in groups:
        start = 0 if "initial_lr" in group else group["scheduled_from"]
        step = step if start is None else min(step, start)
    return _settled(step)


def _automatic_rates(groups: Sequence[Group], step: int, total_steps: int | None) -> list[float]:
    """Shares of the automatic step. The highest `lr` so far counts as 1, whatever its units.

    The exception is a warm-up whose peak is known.
    """
    rates = [float(group["lr"]) for group in groups]
    if not (top := max(rates)):
        return rates
    highest = max([group["highest_lr"] for group in groups])
    reached = highest / max([highest, *map(peak_of, groups)])
    reached = max(reached, min(1.0, (step + 1) / (WARMUP_STEPS + PATIENCE * reached)))
    own = planned_shape(step, total_steps) if total_steps else min(1.0, (step + 1) / WARMUP_STEPS)
    # Where the user's schedule and our own both apply, the lower wins, so none applies twice.
    shape = min(reached * top / highest, own) * settling(groups, step, total_steps)
    return [shape * rate / top for rate in rates]


def _named_rates(groups: Sequence[Group], step: int, total_steps: int | None) -> list[Any]:
    rates = [float(g["lr"]) if _can_read(g["lr"]) else g["lr"].view(()) for g in groups]
    if not total_steps:
        return rates
    peaks = [max(_scheduled_peak(g), g["highest_lr"]) or g["expected_peak"] for g in groups]
    shape = planned_shape(step, total_steps)
    if any(isinstance(rate, Tensor) for rate in rates):
        limits = zip(rates, [peak * shape for peak in peaks])
        return [r.clamp_max(top) if isinstance(r, Tensor) else min(r, top) for r, top in limits]
    cut = min(1.0, shape * max(peaks) / (max(rates) or 1))
    return [cut * rate for rate in rates]


def rates_of(groups: Sequence[Group], step: int, total_steps: int | None) -> list[Any]:
    """For each group, its named rate, or else its share of the automatic step.

    The groups' present rates must have been noted.
    """
    rates: list[Any] = [0.0] * len(groups)
    kinds = list(map(is_named, groups))
    for kind in set(kinds):
        members = [index for index, own in enumerate(kinds) if own == kind]
        find = _named_rates if kind else _automatic_rates
        for index, rate in zip(members, find([groups[i] for i in members], step, total_steps)):
            rates[index] = rate * groups[index]["step_scale"]
    return rates
