"""The defaults and checks of `KFAC`'s keywords, and the value of each at a given step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from kfac_train.curvature.factors import MAX_FACTOR_DIM, MAX_ROWS

Schedule = float | Callable[[int], float]
Frequency = int | Callable[[int], int]
Method = Literal["inverse", "eigen"]
StepControl = Literal["fixed", "graft", "kl", "none"]
Strategy = Literal["comm-opt", "mem-opt", "hybrid-opt"]

UPDATE_FREQ = 10
STEPS_PER_RISE = 25
RELATIVE_DAMPING = 0.5
FACTOR_DECAY = 0.8
KL_CLIP = 0.001
STEP_SIZES = {"fixed": 0.08, "graft": 1.0}

_Check = tuple[Callable[[float], bool], str]
_POSITIVE: _Check = (lambda value: 0 < value < math.inf, "a positive number")
_COUNT: _Check = (lambda value: isinstance(value, Integral) and value >= 1, "a positive integer")
_CHECKS: dict[str, _Check] = {
    "update_freq": _COUNT,
    "factor_update_freq": _COUNT,
    "damping": _POSITIVE,
    "relative_damping": _POSITIVE,
    "factor_decay": (lambda value: 0 <= value < 1, "at least 0 and below 1"),
    "step_size": _POSITIVE,
    "kl_clip": _POSITIVE,
    "max_rows": _COUNT,
    "max_factor_dim": _COUNT,
    "grad_worker_fraction": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
}


def rising_period(step: int) -> int:
    """The default `update_freq`. Curvature goes stale within a few steps early in training."""
    return min(UPDATE_FREQ, 1 + step // STEPS_PER_RISE)


@dataclass(frozen=True)
class Damping:
    """A damping strength, absolute or as a multiple of a factor's mean eigenvalue."""

    value: float
    relative: bool


@dataclass(kw_only=True)
class Settings:
    """`KFAC`'s keywords, checked, with the defaults that depend on one another filled in."""

    update_freq: Frequency = rising_period
    factor_update_freq: Frequency | None = None
    damping: Schedule | None = None
    relative_damping: Schedule | None = None
    factor_decay: Schedule = FACTOR_DECAY
    step_control: StepControl | None = None
    step_size: Schedule | None = None
    kl_clip: Schedule | None = None
    method: Method = "inverse"
    max_rows: int | None = MAX_ROWS
    max_factor_dim: int = MAX_FACTOR_DIM
    strategy: Strategy | None = None
    grad_worker_fraction: float | None = None

    def __post_init__(self) -> None:
        if self.damping is not None and self.relative_damping is not None:
            raise ValueError("Give either damping or relative_damping, not both.")
        if self.damping is None and self.relative_damping is None:
            self.relative_damping = RELATIVE_DAMPING
        if self.factor_update_freq is None:
            self.factor_update_freq = self.update_freq
        self._check_choice("method", Method)
        self._resolve_step_control()
        self._resolve_strategy()
        for name in _CHECKS:
            if getattr(self, name) is not None:
                self.at(name, 0)

    def _check_choice(self, name: str, choices: object) -> None:
        if getattr(self, name) not in get_args(choices):
            raise ValueError(
                f"{name} must be one of {', '.join(get_args(choices))}, not {getattr(self, name)!r}"
            )

    def _resolve_step_control(self) -> None:
        if self.step_control is None:
            self.step_control = "fixed" if self.kl_clip is None else "kl"
        self._check_choice("step_control", StepControl)
        if self.step_control == "kl" and self.kl_clip is None:
            self.kl_clip = KL_CLIP
        if self.step_control != "kl" and self.kl_clip is not None:
            raise ValueError(f"kl_clip has no effect with step_control {self.step_control!r}")
        if self.step_size is None:
            self.step_size = STEP_SIZES.get(self.step_control)
        elif self.step_control not in STEP_SIZES:
            raise ValueError(f"step_size has no effect with step_control {self.step_control!r}")

    def _resolve_strategy(self) -> None:
        if self.strategy is None:
            self.strategy = "comm-opt" if self.grad_worker_fraction is None else "hybrid-opt"
        self._check_choice("strategy", Strategy)
        if self.strategy != "hybrid-opt" and self.grad_worker_fraction is not None:
            raise ValueError(f"grad_worker_fraction has no effect with strategy {self.strategy!r}")
        if self.strategy == "hybrid-opt" and self.grad_worker_fraction is None:
            self.grad_worker_fraction = 0.5

    def at(self, name: str, step: int) -> float:
        """Return a setting's value at a step. A schedule's result is checked like a constant."""
        setting = getattr(self, name)
        value = setting(step) if callable(setting) else setting
        holds, wanted = _CHECKS[name]
        if not isinstance(value, Real) or not holds(value):  # type: ignore[arg-type]
            when = f" at step {step}" if callable(setting) else ""
            raise ValueError(f"{name} must be {wanted}, not {value!r}{when}")
        return float(value)

    def damping_at(self, step: int) -> Damping:
        relative = self.damping is None
        return Damping(self.at("relative_damping" if relative else "damping", step), relative)

    def is_due(self, frequency_name: str, step: int) -> bool:
        """Whether periodic work falls on this step.

        Curvature changes fastest at the start, so steps 1, 2, 4, ... of the first period count too.
        """
        period = int(self.at(frequency_name, step))
        return step % period == 0 or (step < min(period, 16) and step.bit_count() == 1)
