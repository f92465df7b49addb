"""The search that every arm gets: one setting at a time, for as long as the score improves."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kfac_train.comparison.outcome import ArmResult, Trial

Settings = dict[str, Any]
Ranges = Mapping[str, tuple[float, float]]
# What matters in a momentum is its distance from 1, so that is what a move multiplies.
MOMENTA = ("momentum", "beta2")
# The factor of a setting's first moves, which must be long enough to show above a run's noise.
# Each later pass takes the square root of the last one's.
FACTORS = {"lr": 2.0, "momentum": 3.0, "beta2": 4.0, "weight_decay": 8.0}
OTHER_FACTOR = 10**0.5
PASSES = 3
# A far-off rate gives no slope to follow, so these multiples come first, if the range has them.
SWEEP = (0.1, 10, 0.01, 100)
MAX_MOVES = 8
# Values that are closer than this factor count as the same, since moves are rounded.
SAME = 1.12


@dataclass(frozen=True)
class Space:
    """What to search, in order of importance. `choices` has the settings that are not numbers.

    A rate may leave its range, which says only how far to sweep. Other settings stay in theirs.
    """

    start: Settings = field(default_factory=dict)
    ranges: Ranges = field(default_factory=dict)
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)


def rates_in(settings: Settings) -> list[str]:
    """The learning rates, which move together unless one of them is being searched."""
    return [name for name in settings if name.endswith("lr")]


def _size(name: str, value: float) -> float:
    return 1 - value if name in MOMENTA else value


def moved(settings: Settings, names: Sequence[str], factor: float) -> Settings:
    result = dict(settings)
    for name in names:
        size = float(f"{_size(name, settings[name]) * factor:.2g}")
        result[name] = round(1 - size, 6) if name in MOMENTA else size
    return result


def _alike(name: str, one: Any, other: Any) -> bool:
    if not (isinstance(one, float) and isinstance(other, float)):
        return bool(one == other)
    low, high = sorted((_size(name, one), _size(name, other)))
    return high <= low * SAME


class Search:
    """Runs trials, adds them to the arm, and keeps the arm's settings at the best of them.

    `score` trains with some settings under a label, and returns `None` if the run diverged.
    """

    def __init__(
        self,
        arm: ArmResult,
        space: Space,
        higher_is_better: bool,
        score: Callable[[Settings, str], float | None],
        stage: str = "search",
    ) -> None:
        self._arm, self._space, self._score, self._stage = arm, space, score, stage
        self._sign = 1 if higher_is_better else -1
        self._rates = rates_in(space.start)
        self._trials: list[Trial] = []

    @property
    def _best(self) -> Trial:
        """Of trials that tie, the first."""
        return max(
            self._trials, key=lambda t: -math.inf if t.score is None else self._sign * t.score
        )

    def run(self, trials: int) -> None:
        """More trials than these are run only while the best rate is the highest or lowest."""
        self._arm.at_edge = [name for name in self._arm.at_edge if name not in self._space.start]
        self._attempt(self._space.start)
        if self._rates:
            self._find_rate(trials)
            if self._best.score is None:
                return
        others = [name for name in self._space.start if name not in self._rates[:1]]
        for power in (0.5**number for number in range(PASSES)):
            for name in others:
                # Two trials are kept back, since the best rate moves with the other settings.
                if name not in self._space.choices:
                    self._climb([name], FACTORS.get(name, OTHER_FACTOR) ** power, trials - 2)
                for choice in self._space.choices.get(name, ()):
                    if len(self._trials) < trials - 2:
                        self._attempt(self._best.settings | {name: choice})
            if self._rates:
                self._climb(self._rates, FACTORS["lr"] ** power, trials)
        self._arm.at_edge += [
            name
            for name, first in self._space.start.items()
            if self._best.settings[name] != first and name not in self._space.choices
            if self._is_extreme(name, True) or self._is_extreme(name, False)
        ]

    def _find_rate(self, trials: int) -> None:
        start, name = self._space.start, self._rates[0]
        low, high = self._space.ranges.get(name, (0, 0))
        sweep = [factor for factor in SWEEP if low / SAME <= start[name] * factor <= high * SAME]
        for factor in sweep[: trials - 1]:
            self._attempt(moved(start, self._rates, factor))
        for _ in range(MAX_MOVES):
            if self._best.score is None:
                lowest = min((trial.settings for trial in self._trials), key=lambda s: s[name])
                self._attempt(moved(lowest, self._rates, 0.1))
        if self._best.score is not None:
            is_wide = len(sweep) > 2
            for factor in (10, OTHER_FACTOR) if is_wide else (FACTORS["lr"],):
                self._climb(self._rates, factor, trials)

    def _climb(self, names: Sequence[str], factor: float, trials: int) -> None:
        """Move these settings up, or else down, until the score stops improving."""
        origin, is_main_rate = self._best, names is self._rates
        for step in (factor, 1 / factor):
            for _ in range(MAX_MOVES):
                best = self._best
                must_go_on = is_main_rate and self._is_extreme(names[0], upwards=step > 1)
                if len(self._trials) >= trials and not must_go_on:
                    break
                trial = self._attempt(self._neighbour(best.settings, names, step))
                if trial is not best and trial.score == best.score and not is_main_rate:
                    return  # The setting does nothing in this model.
                if self._best is best:
                    break
            if self._best is not origin:
                return

    def _is_extreme(self, name: str, upwards: bool) -> bool:
        """A rate counts as bracketed only by trials that share the best one's other settings."""
        best = self._best.settings
        shared = [n for n in best if n not in self._rates] if name in self._rates else []
        tried = (trial.settings for trial in self._trials)
        values = [
            settings[name] for settings in tried if all(settings[n] == best[n] for n in shared)
        ]
        return bool(best[name] == (max(values) if upwards else min(values)))

    def _neighbour(self, settings: Settings, names: Sequence[str], factor: float) -> Settings:
        name = names[0]
        result = moved(settings, names, factor)
        if name in self._space.ranges and not name.endswith(("lr", "_step_size")):
            low, high = self._space.ranges[name]
            result[name] = min(max(result[name], low), high)
        return result

    def _attempt(self, settings: Settings) -> Trial:
        for trial in self._trials:
            if all(_alike(name, value, settings[name]) for name, value in trial.settings.items()):
                return trial
        tried = ", ".join(f"{name} {value}" for name, value in settings.items())
        label = f"{self._arm.name}, {self._stage} trial {len(self._trials) + 1} ({tried})"
        trial = Trial(settings, self._score(settings, label), self._stage)
        self._trials.append(trial)
        self._arm.trials.append(trial)
        self._arm.settings = self._best.settings
        return trial
