"""Steps and seconds to a target score, from the final scores of runs of several lengths."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kfac_train.comparison.outcome import ArmResult, Outcome, RunResult


def reaches(score: float | None, target: float, higher_is_better: bool) -> bool:
    return score is not None and (score >= target if higher_is_better else score <= target)


def mean_score(runs: Sequence[RunResult]) -> float | None:
    """It is `None` if any run diverged, because leaving that run out would flatter the arm."""
    scores = [run.score for run in runs if run.score is not None]
    return statistics.mean(scores) if scores and len(scores) == len(runs) else None


def target_of(outcome: Outcome, baseline: str) -> float | None:
    arm = outcome.arm(baseline)
    return mean_score(arm.runs_of(arm.full_steps))


def run_budgets(
    outcome: Outcome,
    arm: ArmResult,
    budgets: Sequence[float],
    score: Callable[[ArmResult, float], list[float | None]],
) -> None:
    """Run only the lengths needed for every seed to miss each target once, and reach it once.

    Budgets are shares of the full length. `score` gives an arm's scores at one, for each seed.
    """
    ladder = sorted({*budgets, 1.0})
    start = ladder.index(1.0) if arm.name in outcome.baselines else (len(ladder) - 1) // 2
    score(arm, ladder[start])
    for baseline in outcome.baselines:
        target = target_of(outcome, baseline)
        if target is None:
            continue
        # A baseline that levels off may reach its own target early, so it runs shorter ones too.
        longer = [] if baseline == arm.name else ladder[start:]
        for shares, wanted in ((longer, True), (ladder[start::-1], False)):
            for share in shares:
                scores = score(arm, share)
                if all(reaches(s, target, outcome.higher_is_better) == wanted for s in scores):
                    break


def steps_to_target(
    runs: Sequence[RunResult], target: float, higher_is_better: bool
) -> tuple[float, bool] | None:
    """One seed's steps, and whether they are only an upper bound. `None` means not reached.

    It interpolates linearly between the last length that misses and the next. Learning curves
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
    """When an arm reaches a target, for each seed. The figures are infinite where it does not."""

    arm: ArmResult
    steps: list[float]
    seconds: list[float]
    upper_bound: bool

    @property
    def misses(self) -> int:
        return self.steps.count(math.inf)

    @property
    def reached(self) -> bool:
        return not self.misses


def _seconds_for(steps: float, arm: ArmResult, runs: Sequence[RunResult]) -> float:
    if arm.seconds_per_step or steps == math.inf:
        return steps * (arm.seconds_per_step or 1)
    # K-FAC's first steps cost the most, so the runs' clocks are interpolated and not averaged.
    lengths, clocks = zip(*sorted((r.steps, r.train_seconds) for r in runs if r.score is not None))
    return float(np.interp(steps, lengths, clocks))


def arrival(outcome: Outcome, arm: ArmResult, baseline: str, target: float) -> Arrival:
    """A baseline's seeds that end worse than their own mean are charged only their full length."""
    result = Arrival(arm, [], [], upper_bound=False)
    missed = arm.full_steps if arm.name == baseline else math.inf
    for seed in sorted({run.seed for run in arm.runs}):
        runs = [run for run in arm.runs if run.seed == seed]
        steps, bound = steps_to_target(runs, target, outcome.higher_is_better) or (missed, False)
        result.steps.append(steps)
        result.seconds.append(_seconds_for(steps, arm, runs))
        result.upper_bound |= bound
    return result
