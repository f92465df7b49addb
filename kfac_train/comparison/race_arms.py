"""The optimizers that a race can run, and where the search for each one starts."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kfac_train.arms.groups import suits_fused_kernels
from kfac_train.arms.muon import muon_for
from kfac_train.comparison.search import Settings, Space
from kfac_train.optimizer import KFACOptimizer
from kfac_train.optimizer.schedule import planned_shape
from kfac_train.runtime.errors import UsageError

Factory = Callable[..., Optimizer]
DEFAULT_ARMS = ("kfac-optimizer", "adamw", "muon")
DECAYS = (0.001, 3.0)
MOMENTA = (0.3, 0.99)
# It is AdamW's customary warm-up. Our own shorter one could hold a rival to a lower rate.
RIVALS_WARMUP_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class RaceArm:
    """An arm with an empty space is not searched.

    Attributes:
        build: Makes the optimizer from a model and settings.
        python: The same as a line of Python, with a field for each setting.
        schedules_itself: Whether `build` is given `total_steps`, in place of a rival's schedule.
    """

    optimizer: str
    build: Factory
    python: str
    space: Space = Space()
    uses_kfac: bool = False
    schedules_itself: bool = False

    def make(self, model: nn.Module, settings: Settings, steps: int) -> Optimizer:
        length = {"total_steps": steps} if self.schedules_itself else {}
        optimizer = self.build(model, **settings, **length)
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                f"{self.optimizer} returned {type(optimizer).__name__}, not a torch optimizer"
            )
        if not self.schedules_itself:
            follow_schedule(optimizer, steps)
        return optimizer


def follow_schedule(optimizer: Optimizer, steps: int) -> None:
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


def _space(lr: float, decays: tuple[float, float] = DECAYS, **others: Any) -> Space:
    """Nothing is known of the model, so the sweep reaches down to the rates of fine-tuning."""
    ranges = {"lr": (lr / 100, lr * 10), "weight_decay": decays}
    ranges |= {"momentum": MOMENTA, "beta2": (0.8, 0.9995)}
    return Space({"lr": lr, **others}, ranges, {"hidden_only": (False, None, True)})


def decay_groups(model: nn.Module) -> list[dict[str, Any]]:
    """Every arm decays matrices, and leaves biases and gains alone."""
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0},
    ]


_GROUPS_IN_PYTHON = (
    '[{{"params": [p for p in model.parameters() if p.ndim > 1]}}, '
    '{{"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0}}]'
)


def _adamw(
    model: nn.Module, lr: float, weight_decay: float, momentum: float, beta2: float
) -> Optimizer:
    fused = all(map(suits_fused_kernels, model.parameters()))
    return torch.optim.AdamW(
        decay_groups(model), lr, (momentum, beta2), weight_decay=weight_decay, fused=fused or None
    )


def _sgd(model: nn.Module, **settings: Any) -> Optimizer:
    return torch.optim.SGD(decay_groups(model), nesterov=True, **settings)


BUILT_IN = {
    "kfac-optimizer": RaceArm(
        optimizer="KFACOptimizer",
        build=KFACOptimizer,
        python="kfac_train.KFACOptimizer(model, total_steps={total_steps})",
        uses_kfac=True,
        schedules_itself=True,
    ),
    "adamw": RaceArm(
        optimizer="AdamW",
        build=_adamw,
        python=f"torch.optim.AdamW({_GROUPS_IN_PYTHON}, "
        "lr={lr}, betas=({momentum}, {beta2}), weight_decay={weight_decay})",
        space=_space(3e-3, momentum=0.9, weight_decay=0.03, beta2=0.99),
    ),
    "muon": RaceArm(
        optimizer="Muon",
        build=functools.partial(muon_for, match_adamw=True),
        python="kfac_train.muon_for(model, lr={lr}, adamw_lr={adamw_lr}, "
        "embedding_lr={embedding_lr}, momentum={momentum}, weight_decay={weight_decay}, "
        "hidden_only={hidden_only}, match_adamw=True)",
        space=_space(
            6e-3,
            momentum=0.9,
            embedding_lr=0.019,
            hidden_only=False,
            adamw_lr=6e-3,
            weight_decay=0.03,
        ),
    ),
    "sgd": RaceArm(
        optimizer="SGD",
        build=_sgd,
        python=f"torch.optim.SGD({_GROUPS_IN_PYTHON}, "
        "lr={lr}, momentum={momentum}, weight_decay={weight_decay}, nesterov=True)",
        space=_space(0.1, (1e-6, 0.03), momentum=0.9, weight_decay=1e-4),
    ),
}


def _name_of(factory: Factory) -> str:
    named = factory.func if isinstance(factory, functools.partial) else factory
    return str(getattr(named, "__name__", type(named).__name__))


def _users_arm(factory: Factory) -> RaceArm:
    name, signature = _name_of(factory), inspect.signature(factory)
    schedules_itself = "total_steps" in signature.parameters
    is_searched = "lr" in signature.parameters or not schedules_itself
    keywords = ["lr", "weight_decay"] * is_searched + ["total_steps"] * schedules_itself
    try:
        signature.bind(None, **dict.fromkeys(keywords))
        if next(iter(signature.parameters)) == "params":
            raise TypeError("it takes parameters, so wrap it in a function that takes the model")
    except TypeError as error:
        call = ", ".join(f"{keyword}=..." for keyword in keywords)
        raise UsageError(
            f"the arm {name} is called as factory(model, {call}), but {error}"
        ) from None
    return RaceArm(
        optimizer=name,
        build=factory,
        python=f"{name}(model, " + ", ".join(f"{k}={{{k}}}" for k in keywords) + ")",
        space=_space(3e-3, weight_decay=0.03) if is_searched else Space(),
        schedules_itself=schedules_itself,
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
