"""The same search for every arm: Optuna's Gaussian process, over log-scaled ranges."""

import math
import warnings
from collections.abc import Mapping, Sequence

import optuna

from kfac_train.comparison.outcome import Trial

Ranges = Mapping[str, tuple[float, float]]
# What matters in a momentum is its distance from 1.
MOMENTA = ("momentum", "beta2")
RANDOM_TRIALS = 3
EDGE_SHARE = 0.05
REFINEMENTS = {"base_lr": 2.0, "weight_decay": 3.0}


def _to_share(name: str, value: float, bounds: tuple[float, float]) -> float:
    low, high, at = (math.log(1 - v if name in MOMENTA else v) for v in (*bounds, value))
    return min(1.0, max(0.0, (at - low) / (high - low)))


def _from_share(name: str, share: float, bounds: tuple[float, float]) -> float:
    low, high = (1 - bound if name in MOMENTA else bound for bound in bounds)
    value = float(f"{low * (high / low) ** share:.2g}")
    return round(1 - value, 6) if name in MOMENTA else value


def centre(ranges: Ranges) -> dict[str, float]:
    return {name: _from_share(name, 0.5, bounds) for name, bounds in ranges.items()}


def propose(ranges: Ranges, earlier: Sequence[Trial], higher_is_better: bool) -> dict[str, float]:
    """The next settings: the centre first, a few at random, then the most promising."""
    if not earlier:
        return centre(ranges)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = dict.fromkeys(ranges, optuna.distributions.FloatDistribution(0, 1))
    sign = 1 if higher_is_better else -1
    scores = sorted(sign * trial.score for trial in earlier if trial.score is not None) or [0.0]
    # A disaster would flatten the differences among the good trials, so it counts as merely poor.
    poor = scores[len(scores) // 4]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sampler = optuna.samplers.GPSampler(seed=len(earlier), n_startup_trials=1 + RANDOM_TRIALS)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in earlier:
            shares = {n: _to_share(n, trial.settings[n], bounds) for n, bounds in ranges.items()}
            value = scores[0] if trial.score is None else max(poor, sign * trial.score)
            study.add_trial(
                optuna.trial.create_trial(params=shares, distributions=space, value=value)
            )
        shares = study.ask(space).params
    return {name: _from_share(name, shares[name], bounds) for name, bounds in ranges.items()}


def best(trials: Sequence[Trial], higher_is_better: bool) -> Trial:
    sign = 1 if higher_is_better else -1
    return max(trials, key=lambda trial: -math.inf if trial.score is None else sign * trial.score)


def at_edge(settings: Mapping[str, float], ranges: Ranges) -> list[str]:
    return [
        name
        for name, bounds in ranges.items()
        if abs(_to_share(name, settings[name], bounds) - 0.5) >= 0.5 - EDGE_SHARE
    ]
