"""An arm: one way to train, with its builder, its defaults and its search space."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer

from kfac_train.arms.kfac_options import KFAC_OFF
from kfac_train.arms.options import UpdateOptions

# What defaults are tuned for. A kind such as "cifar-small" goes on top of a more general one.
TaskKind = Literal[
    "cifar",
    "cifar-small",
    "imagenet",
    "image-fine-tuning",
    "lm",
    "lm-transformer",
    "text-fine-tuning",
    "preference-tuning",
]
Ranges = Mapping[str, tuple[float, float]]
OPTIONAL_SETTINGS = ("momentum", "nesterov", "beta2", "muon_companion_lr")


@dataclass(frozen=True, kw_only=True)
class Arm:
    """Each module in `arms` has one, named `ARM`.

    Attributes:
        title: Its name in full, for the console and for reports.
        optimizer: The value of `--optimizer` that selects it.
        uses_curvature: Whether K-FAC is on. Two arms may share an optimizer and differ in this.
        defaults: For each kind of task, values or functions of the options so far.
        search: For each kind of task, the range of each setting that `compare` searches.
        decay_range: The weight decays to search, where `search` is silent.
        own_defaults: The values that apply when no task is known, as under `Trainer`. A rate or a
            weight decay of `None` leaves the choice to the optimizer.
        reads: Which of `OPTIONAL_SETTINGS` its builder uses.
        scales_default_rate: Whether a default rate grows with processes and accumulated batches.
            That suits only a step that is proportional to the gradient.
        shards: Whether it works under `--parallel fsdp`.
        keeps_own_settings: Whether its groups hold values that no flag sets, to be resumed.
    """

    name: str
    title: str
    optimizer: str
    uses_curvature: bool = False
    build: Callable[[nn.Module, UpdateOptions], Optimizer]
    defaults: Mapping[TaskKind, Mapping[str, Any]]
    search: Mapping[TaskKind, Ranges] = field(default_factory=dict)
    decay_range: tuple[float, float] = (1e-3, 0.3)
    own_defaults: Mapping[str, Any] = field(
        default_factory=lambda: {"lr": 1e-3, "weight_decay": 5e-4}
    )
    reads: tuple[str, ...] = ("momentum", "beta2")
    scales_default_rate: bool = False
    shards: bool = False
    keeps_own_settings: bool = False
    compared_by_default: bool = True

    @property
    def flags(self) -> dict[str, Any]:
        """The values that select it."""
        return {"optimizer": self.optimizer} | ({} if self.uses_curvature else KFAC_OFF)

    def check_installed(self) -> None:
        """Raise a `UsageError` if it needs a package that is missing."""

    def defaults_for(self, kinds: Sequence[TaskKind], chosen: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value(chosen) if callable(value) else value
            for kind in kinds
            for name, value in self.defaults.get(kind, {}).items()
        }

    def search_ranges(self, kind: TaskKind, options: UpdateOptions) -> Ranges:
        """Its own, or else each rate ten times up and down from its default."""
        if kind in self.search:
            return self.search[kind]
        centre = {name: v for name, v in self.defaults.get(kind, {}).items() if v is not None}
        rates = [name for name in centre if name.endswith(("lr", "_step_size"))]
        ranges = {name: (centre[name] / 10, centre[name] * 10) for name in rates}
        others = {"momentum": (0.5, 0.96), "weight_decay": self.decay_range}
        return ranges | {name: bounds for name, bounds in others.items() if name in centre}
