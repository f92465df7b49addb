"""The optimizers that a race can run, and where the search for each one starts."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kfac_train.arms.groups import suits_fused_kernels
from kfac_train.arms.muon import muon_for
from kfac_train.comparison.search import Ranges, Settings
from kfac_train.optimizer import KFACOptimizer
from kfac_train.optimizer.schedule import planned_shape
from kfac_train.runtime.errors import UsageError

Factory = Callable[..., Optimizer]
DEFAULT_ARMS = ("kfac-optimizer", "adamw", "muon")
# Their centres, where a search starts, are a decay of 0.03 and a momentum of 0.9.
DECAYS = (0.001, 1.0)
MOMENTA = (0.33, 0.985)
# It is AdamW's customary warm-up. Our own shorter one could hold a rival to a lower rate.
RIVALS_WARMUP_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class RaceArm:
    """An arm with no `rates` is not searched. It is given `total_steps`, and schedules itself.

    Attributes:
        build: Makes the optimizer from a model and settings.
        python: The same as a line of Python, with a field for each setting.
        rates: The first guess at each learning rate.
        ranges: The ranges of the other settings.
        factory: The user's function, if the arm is theirs.
    """

    optimizer: str
    build: Factory
    python: str
    rates: Settings = field(default_factory=dict)
    ranges: Ranges = field(default_factory=dict)
    uses_kfac: bool = False
    factory: Factory | None = None

    def make(self, model: nn.Module, settings: Settings, steps: int) -> Optimizer:
        if not self.rates:
            return self.build(model, total_steps=steps)
        optimizer = self.build(model, **settings)
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                f"{self.optimizer} returned {type(optimizer).__name__}, not a torch optimizer"
            )
        _follow_schedule(optimizer, steps)
        return optimizer


def _follow_schedule(optimizer: Optimizer, steps: int) -> None:
    """Give a rival its warm-up, and then the hold and decay that `KFACOptimizer` gives itself."""
    taken = 0

    def set_rates(*_: Any) -> None:
        share = min((taken + 1) / (RIVALS_WARMUP_SHARE * steps), planned_shape(taken, steps))
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * share

    def advance(*_: Any) -> None:
        nonlocal taken
        taken += 1
        set_rates()

    set_rates()
    optimizer.register_step_post_hook(advance)


def _adamw(
    model: nn.Module, lr: float, weight_decay: float, momentum: float, beta2: float
) -> Optimizer:
    fused = all(map(suits_fused_kernels, model.parameters()))
    return torch.optim.AdamW(
        model.parameters(), lr, (momentum, beta2), weight_decay=weight_decay, fused=fused or None
    )


def _sgd(model: nn.Module, **settings: Any) -> Optimizer:
    return torch.optim.SGD(model.parameters(), nesterov=True, **settings)


BUILT_IN = {
    "kfac-optimizer": RaceArm(
        optimizer="KFACOptimizer",
        build=KFACOptimizer,
        python="kfac_train.KFACOptimizer(model, total_steps={total_steps})",
        uses_kfac=True,
    ),
    "adamw": RaceArm(
        optimizer="AdamW",
        build=_adamw,
        python="torch.optim.AdamW(model.parameters(), lr={lr}, betas=({momentum}, {beta2}), "
        "weight_decay={weight_decay})",
        rates={"lr": 3e-3},
        ranges={"weight_decay": DECAYS, "momentum": MOMENTA, "beta2": (0.9, 0.999)},
    ),
    "muon": RaceArm(
        optimizer="Muon",
        build=muon_for,
        python="kfac_train.muon_for(model, lr={lr}, adamw_lr={adamw_lr}, momentum={momentum}, "
        "weight_decay={weight_decay})",
        rates={"lr": 0.02, "adamw_lr": 5e-3},
        ranges={"weight_decay": (0.001, 0.3), "momentum": MOMENTA},
    ),
    "sgd": RaceArm(
        optimizer="SGD",
        build=_sgd,
        python="torch.optim.SGD(model.parameters(), lr={lr}, momentum={momentum}, "
        "weight_decay={weight_decay}, nesterov=True)",
        rates={"lr": 0.1},
        ranges={"weight_decay": (1e-6, 1e-2), "momentum": MOMENTA},
    ),
}


def _name_of(factory: Factory) -> str:
    named = factory.func if isinstance(factory, functools.partial) else factory
    return str(getattr(named, "__name__", type(named).__name__))


def _users_arm(factory: Factory) -> RaceArm:
    name, signature = _name_of(factory), inspect.signature(factory)
    try:
        signature.bind(None, lr=1.0, weight_decay=0.0)
        if next(iter(signature.parameters)) == "params":
            raise TypeError("it takes parameters, so wrap it in a function that takes the model")
    except TypeError as error:
        raise UsageError(
            f"the arm {name} is called as factory(model, lr=..., weight_decay=...), but {error}"
        ) from None
    return RaceArm(
        optimizer=name,
        build=factory,
        python=name + "(model, lr={lr}, weight_decay={weight_decay})",
        rates={"lr": 3e-3},
        ranges={"weight_decay": DECAYS},
        factory=factory,
    )


def choose_arms(arms: Iterable[str | Factory] | Mapping[str, str | Factory]) -> dict[str, RaceArm]:
    if isinstance(arms, Mapping):
        named = list(arms.items())
    else:
        listed = [arms] if isinstance(arms, str) or callable(arms) else arms
        named = [(arm if isinstance(arm, str) else _name_of(arm), arm) for arm in listed]
    chosen = {}
    for name, arm in named:
        if name in chosen:
            raise UsageError(f"two arms are named {name}: give arms as a dict of distinct names")
        if not callable(arm) and arm not in BUILT_IN:
            raise UsageError(
                f"the arm {arm!r} is unknown: choose from {', '.join(BUILT_IN)}, or give a "
                "function factory(model, lr, weight_decay) that returns an optimizer"
            )
        chosen[name] = _users_arm(arm) if callable(arm) else BUILT_IN[arm]
    if not chosen:
        raise UsageError(f"arms is empty: choose from {', '.join(BUILT_IN)}")
    return chosen
