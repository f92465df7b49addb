"""Held-out losses over seeds, and the steps that the untuned optimizer needs to reach one."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.suite.races import BUDGETS, Races


class Score(NamedTuple):
    """The mean of the log loss over seeds, and its standard error."""

    mean: float
    error: float

    @classmethod
    def of(cls, losses: Sequence[float]) -> "Score":
        logs = list(map(math.log, losses))
        if len(logs) == 1 or not all(map(math.isfinite, logs)):
            return cls(statistics.fmean(logs), 0.0)
        return cls(statistics.fmean(logs), statistics.stdev(logs) / math.sqrt(len(logs)))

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


class Needed(NamedTuple):
    """Our steps or seconds to a rival's final loss, over the rival's."""

    share: float
    # "≤" if a seed reached the target in its shortest run, and ">" if one missed it in its longest.
    bound: str = ""

    def __str__(self) -> str:
        return f"{self.bound} {self.share:.2f}".strip()

    def times(self, cost: float) -> "Needed":
        return Needed(self.share * cost, self.bound)


def steps_to(races: Races, rival: str) -> Needed:
    arrival = races.arrival(rival)
    shares = [min(steps / races.problem.steps, max(BUDGETS)) for steps in arrival.steps]
    bound = ">" if arrival.misses else "≤" if arrival.upper_bound else ""
    return Needed(statistics.fmean(shares), bound)
