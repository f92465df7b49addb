"""The search that every arm gets, over ranges on a logarithmic scale."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence

import optuna
from scipy.stats import qmc

from kfac_train.comparison.outcome import ArmResult, Trial

Settings = dict[str, float]
Ranges = Mapping[str, tuple[float, float]]
# What matters in a momentum is its distance from 1.
MOMENTA = ("momentum", "beta2")
SPREAD_TRIALS = 4
EDGE_SHARE = 0.05
MAX_EXTENSIONS = 8


def is_rate(name: str) -> bool:
    return name.endswith(("lr", "_step_size"))


def scaled(settings: Settings, names: Sequence[str], factor: float) -> Settings:
    return settings | {name: float(f"{settings[name] * factor:.2g}") for name in names}


def _to_share(name: str, value: float, bounds: tuple[float, float]) -> float:
    low, high, at = (math.log(1 - v if name in MOMENTA else v) for v in (*bounds, value))
    return (at - low) / (high - low)


def _from_share(name: str, share: float, bounds: tuple[float, float]) -> float:
    low, high = (1 - bound if name in MOMENTA else bound for bound in bounds)
    value = float(f"{low * (high / low) ** share:.2g}")
    return round(1 - value, 6) if name in MOMENTA else value


def _at(ranges: Ranges, shares: Sequence[float]) -> Settings:
    return {name: _from_share(name, s, bounds) for (name, bounds), s in zip(ranges.items(), shares)}


def centre(ranges: Ranges) -> Settings:
    return _at(ranges, [0.5] * len(ranges))


def _spread(ranges: Ranges) -> list[Settings]:
    """A Latin hypercube, which puts one trial in each quarter of every setting's range.

    The lowest and the highest of the first setting, the rate, come first, in case few are run.
    """
    design = qmc.LatinHypercube(len(ranges), scramble=False, optimization="random-cd", seed=0)
    points = design.random(SPREAD_TRIALS).tolist()
    return [_at(ranges, p) for p in sorted(points, key=lambda p: (-abs(p[0] - 0.5), p[0]))]


def propose(ranges: Ranges, earlier: Sequence[Trial], higher_is_better: bool) -> Settings:
    """The centre first, then points that fill the space, then a Gaussian process's best guess."""
    tried = [trial.settings for trial in earlier]
    for settings in (centre(ranges), *_spread(ranges)):
        if settings not in tried:
            return settings
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = dict.fromkeys(ranges, optuna.distributions.FloatDistribution(0, 1))
    sign = 1 if higher_is_better else -1
    scores = sorted(sign * trial.score for trial in earlier if trial.score is not None) or [0.0]
    # A disaster would flatten the differences among the good trials, so it counts as merely poor.
    poor = scores[len(scores) // 4]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sampler = optuna.samplers.GPSampler(seed=len(earlier), n_startup_trials=1)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in earlier:
            shares = {n: _to_share(n, trial.settings[n], bounds) for n, bounds in ranges.items()}
            if all(abs(share - 0.5) <= 0.5 + EDGE_SHARE for share in shares.values()):
                shares = {name: min(1.0, max(0.0, share)) for name, share in shares.items()}
                value = scores[0] if trial.score is None else max(poor, sign * trial.score)
                study.add_trial(
                    optuna.trial.create_trial(params=shares, distributions=space, value=value)
                )
        shares = study.ask(space).params
    return _at(ranges, [shares[name] for name in ranges])


def best(trials: Sequence[Trial], higher_is_better: bool) -> Trial:
    """Of trials that tie, the first is the best."""
    sign = 1 if higher_is_better else -1
    return max(trials, key=lambda trial: -math.inf if trial.score is None else sign * trial.score)


def at_edge(settings: Mapping[str, float], ranges: Ranges) -> list[str]:
    return [
        name
        for name, bounds in ranges.items()
        if abs(_to_share(name, settings[name], bounds) - 0.5) >= 0.5 - EDGE_SHARE
    ]


class Search:
    """Runs trials, adds them to the arm, and keeps the arm's settings at the best of them.

    `score` trains with some settings under a label, and returns `None` if the run diverged.
    """

    def __init__(
        self,
        arm: ArmResult,
        higher_is_better: bool,
        score: Callable[[Settings, str], float | None],
        stage: str = "search",
    ) -> None:
        self.arm = arm
        self.trials: list[Trial] = []
        self._higher_is_better = higher_is_better
        self._score = score
        self._stage = stage

    def attempt(self, settings: Settings) -> None:
        label = f"{self.arm.name}, {self._stage} trial {len(self.trials) + 1}"
        trial = Trial(settings, self._score(settings, label), self._stage)
        self.trials.append(trial)
        self.arm.trials.append(trial)
        self.arm.settings = best(self.trials, self._higher_is_better).settings

    def propose(self) -> Settings:
        return propose(self.arm.ranges, self.trials, self._higher_is_better)

    def try_both_sides(self, name: str, factor: float) -> None:
        middle = self.arm.settings
        for scale in (factor, 1 / factor):
            self.attempt(scaled(middle, [name], scale))

    def extend(self, names: Sequence[str], factor: float) -> bool:
        """Scale these settings together until their best value has a trial on each side of it.

        Returns whether that came about. While every trial has diverged, the values go down.
        """
        for extensions in range(MAX_EXTENSIONS + 1):
            by_value = sorted(self.trials, key=lambda trial: trial.settings[names[0]])
            lowest, highest = by_value[0].settings, by_value[-1].settings
            value = self.arm.settings[names[0]]
            if all(trial.score is None for trial in self.trials):
                further = scaled(lowest, names, 1 / factor**2)
            elif value in (lowest[names[0]], highest[names[0]]):
                downwards = value == lowest[names[0]]
                further = scaled(self.arm.settings, names, 1 / factor if downwards else factor)
            else:
                return True
            if extensions < MAX_EXTENSIONS:
                self.attempt(further)
        return False
