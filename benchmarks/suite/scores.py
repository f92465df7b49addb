"""Held-out losses over seeds, and the steps that the untuned optimizer needs to reach one."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.suite.runs import AnyRuns

SEEDS = (1, 2, 3)
# The lengths of run that bracket a target, as shares of the full length, in the order tried.
SHORTER, LONGER = (0.7, 0.45, 0.3, 0.2), (1.35, 1.8)


class Score(NamedTuple):
    """The mean of the log loss over seeds, and its standard error."""

    mean: float
    error: float

    @property
    def loss(self) -> float:
        return math.exp(self.mean)

    def __str__(self) -> str:
        if not math.isfinite(self.mean):
            return "diverged"
        if self.error > 0.2:
            return f"{self.loss:.2g} ×÷ {math.exp(self.error):.1f}"
        digits = max(0, 3 - math.floor(math.log10(self.loss)))
        return f"{self.loss:.{digits}f}" + f" ± {self.loss * self.error:.{digits}f}" * (
            self.error > 0
        )

    def against(self, other: "Score") -> str:
        """Two scores are level if they lie within two standard errors of their difference."""
        if abs(self.mean - other.mean) <= 2 * math.hypot(self.error, other.error):
            return "level"
        return "ahead" if self.mean < other.mean else "behind"


def score(
    runs: AnyRuns,
    arm: str,
    settings: dict[str, Any] | None = None,
    share: float = 1.0,
    split: str = "test",
    seeds: Sequence[int] = SEEDS,
) -> Score:
    steps = round(share * runs.problem.steps)
    logs = [math.log(runs.losses(arm, settings or {}, seed, steps)[split]) for seed in seeds]
    if len(logs) == 1 or not all(map(math.isfinite, logs)):
        return Score(statistics.fmean(logs), 0.0)
    return Score(statistics.fmean(logs), statistics.stdev(logs) / math.sqrt(len(logs)))


class Needed(NamedTuple):
    """Our steps or seconds to a rival's final loss, over the rival's."""

    share: float
    # "≤" if even the shortest run reached the target, and ">" if even the longest missed it.
    bound: str = ""

    def __str__(self) -> str:
        return f"{self.bound} {self.share:.2f}".strip()

    def times(self, cost: float) -> "Needed":
        return Needed(self.share * cost, self.bound)


def steps_to(runs: AnyRuns, target: Score, seeds: Sequence[int] = SEEDS) -> Needed:
    """Each length is a run of its own, with a whole schedule. The result is interpolated."""

    def gap(share: float) -> float:
        return score(runs, "untuned", share=share, seeds=seeds).mean - target.mean

    is_ahead, last = gap(1.0) <= 0, 1.0
    for share in SHORTER if is_ahead else LONGER:
        if (gap(share) <= 0) != is_ahead:
            return Needed(last * (share / last) ** (gap(last) / (gap(last) - gap(share))))
        last = share
    return Needed(last, "≤" if is_ahead else ">")
