"""Time-to-target, from the final scores of runs of several lengths."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from kfac_train.comparison.outcome import Arm, Outcome, Run

# All seeds of an arm share one measured step cost, so their range leaves out its error. The ratio
# of two arms' costs moves by about this factor between timing passes.
TIMING_NOISE = 1.05


def reaches(score: float | None, target: float, higher_is_better: bool) -> bool:
    return score is not None and (score >= target if higher_is_better else score <= target)


def mean_score(runs: Sequence[Run]) -> float | None:
    """`None` if any diverged: leaving those out would flatter the arm."""
    scores = [run.score for run in runs if run.score is not None]
    return statistics.fmean(scores) if scores and len(scores) == len(runs) else None


def steps_to_target(
    runs: Sequence[Run], target: float, higher_is_better: bool
) -> tuple[float, bool] | None:
    """One seed's steps, and whether they are only an upper bound. `None` is "not reached".

    It interpolates linearly between the last budget that misses and the next. Learning curves
    flatten, so this errs towards too many steps.
    """
    runs = sorted(runs, key=lambda run: run.steps)
    misses = [i for i, run in enumerate(runs) if not reaches(run.score, target, higher_is_better)]
    if not misses:
        return runs[0].steps, True
    if misses[-1] == len(runs) - 1:
        return None
    short, long = runs[misses[-1]], runs[misses[-1] + 1]
    if short.score is None or long.score is None:
        return long.steps, True
    share = (target - short.score) / (long.score - short.score)
    return short.steps + share * (long.steps - short.steps), False


@dataclass
class Arrival:
    """When an arm reaches a target: steps for each seed, infinite where it does not."""

    arm: Arm
    steps: list[float]
    upper_bound: bool

    @property
    def misses(self) -> int:
        return self.steps.count(math.inf)

    @property
    def reached(self) -> bool:
        return all(map(math.isfinite, self.steps))

    @property
    def seconds(self) -> list[float]:
        return [s * self.arm.pace() if math.isfinite(s) else s for s in self.steps]


def target_of(outcome: Outcome, baseline: str) -> float | None:
    arm = outcome.arm(baseline)
    return mean_score(arm.runs_of(arm.full_steps))


def arrival(outcome: Outcome, arm: Arm, baseline: str, target: float) -> Arrival:
    """A baseline's seeds that end below their own mean are charged only their full length."""
    found = [
        steps_to_target([r for r in arm.runs if r.seed == seed], target, outcome.higher_is_better)
        for seed in sorted({run.seed for run in arm.runs})
    ]
    missed = arm.full_steps if arm.name == baseline else math.inf
    return Arrival(arm, [f[0] if f else missed for f in found], any(f and f[1] for f in found))


def time_verdict(ours: Arrival, theirs: Arrival) -> str:
    """One plain sentence on two arms' seconds to the same target."""
    we, they = ours.arm.name, theirs.arm.name
    seeds = len(ours.steps)
    if not ours.reached and not theirs.reached:
        return f"Neither {we} nor {they} reaches the target on every seed."
    if ours.misses == seeds:
        return f"{we} loses to {they}: it misses the target within its budgets, on every seed."
    if ours.misses or theirs.misses:
        # The target is a mean, so an arm that is as good as the baseline misses on some seeds.
        steady, other = sorted((ours, theirs), key=lambda arrival: arrival.misses)
        return (
            f"{steady.arm.name} reaches the target on every seed, and {other.arm.name} on "
            f"{seeds - other.misses} of {seeds} within its budgets."
        )
    if ours.upper_bound and theirs.upper_bound:
        return f"{we} and {they} both reach it at their shortest budget: try shorter --budgets."
    ratio = statistics.fmean(ours.seconds) / statistics.fmean(theirs.seconds)
    bound = "at most " if ours.upper_bound else "at least " if theirs.upper_bound else ""
    figure = f"{bound}{ratio:.2f} of {they}'s seconds"
    if (ours.upper_bound and ratio >= 1) or (theirs.upper_bound and ratio <= 1):
        return f"Undecided: {we} takes {figure}. Try shorter --budgets."
    if not ours.arm.seconds_per_step:
        return (
            f"Undecided: {we} takes {figure} by the runs' own clocks, which count other load on "
            "the machine. Give --timing-steps above 0."
        )
    if seeds == 1:
        side = "ahead" if ratio < 1 else "behind"
        return f"{we} is {side}, with {figure}. That is one seed, so the noise is unknown."
    if max(ours.seconds) * TIMING_NOISE < min(theirs.seconds):
        return f"{we} wins, with {figure}."
    if min(ours.seconds) > max(theirs.seconds) * TIMING_NOISE:
        return f"{we} loses, with {figure}."
    return f"{we} takes {figure}, a gap that is inside the noise of seeds and timing."


def score_verdict(outcome: Outcome, ours: Arm, theirs: Arm) -> str:
    """One plain sentence on two arms' scores after the same number of steps."""
    runs = [arm.runs_of(arm.full_steps) for arm in (ours, theirs)]
    means = [mean_score(some) for some in runs]
    if means[0] is None or means[1] is None:
        failed = [arm.name for arm, mean in zip((ours, theirs), means) if mean is None]
        return f"{ours.name} against {theirs.name}: {' and '.join(failed)} diverged."
    if means[0] == means[1]:
        side = "level with"
    else:
        side = "ahead of" if reaches(means[0], means[1], outcome.higher_is_better) else "behind"
    own, other = ([run.score or 0.0 for run in some] for some in runs)
    text = (
        f"At full length {ours.name} is {side} {theirs.name} ({outcome.show(means[0])} against "
        f"{outcome.show(means[1])}), at {ours.pace() / theirs.pace():.2f} times the cost of a step."
    )
    if len(own) == 1:
        return f"{text} That is one seed, so the noise is unknown."
    overlap = min(own) <= max(other) and min(other) <= max(own)
    return f"{text} The gap is inside the noise between seeds." if overlap else text
