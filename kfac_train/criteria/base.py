"""What a criterion is, and the registry of them."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from torch import Tensor, nn

from kfac_train.curvature.wrappers import unwrap
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.metrics import Number
from kfac_train.settings.options import check_options, flag, import_object


@dataclass
class LossTerm:
    """A batch's result.

    Attributes:
        loss: The loss, summed over its terms.
        count: How many terms there are. The trainer back-propagates the mean over all ranks.
        summands: Named sums, each of which becomes a metric. A sum is divided by `count`, unless
            it is given as (sum, its own count).
        counters: Named totals that are added up and never divided, such as tokens seen.
    """

    loss: Tensor
    count: Number
    summands: dict[str, Number | tuple[Number, Number]] = field(default_factory=dict)
    counters: dict[str, Number] = field(default_factory=dict)


@dataclass(frozen=True)
class CriterionConfig:
    """A criterion's name, its options, and whether it reports the `sum` or the `mean` of its loss.

    `options` is a mapping, or an instance of the criterion's `Options`.
    """

    name: str
    options: Any = None
    reduction: Literal["sum", "mean"] = "mean"

    def __post_init__(self) -> None:
        if self.reduction not in ("sum", "mean"):
            raise UsageError(f"reduction must be 'sum' or 'mean', not {self.reduction!r}")


class Criterion:
    """Runs a model on a batch and scores it. A subclass implements `forward`."""

    @dataclass(frozen=True)
    class Options:
        """A subclass may put a dataclass of its own here; `self.options` is an instance of it."""

    # The counter shown per second. If a batch has none of this name, its count stands in.
    throughput_metric_name: ClassVar[str] = "num_target_elements"
    # The validation metric that picks the best checkpoint and that `compare` ranks by.
    selection_metric: ClassVar[str] = "loss"
    higher_is_better: ClassVar[bool] = False

    def __init__(self, config: CriterionConfig, model: nn.Module) -> None:
        self.config = config
        self.model = model
        self.options: Any = self.typed_options(config)

    @classmethod
    def typed_options(cls, config: CriterionConfig) -> Any:
        options = config.options or {}
        if isinstance(options, Mapping):
            known = [field.name for field in dataclasses.fields(cls.Options)]
            for name in options.keys() - known:
                raise UsageError(
                    f"{flag(name)} is not an option of the criterion {config.name!r}, which has "
                    + (", ".join(map(flag, known)) or "none")
                )
            options = cls.Options(**options)
        elif not isinstance(options, cls.Options):
            raise UsageError(f"the criterion {config.name!r} needs its own Options, or a mapping")
        check_options(options)
        return options

    @property
    def base_model(self) -> nn.Module:
        """The model under DDP, FSDP or compile wrappers. Run `model`, and inspect this."""
        return unwrap(self.model)

    def __call__(self, batch: Any) -> LossTerm:
        return self.forward(batch)

    def forward(self, batch: Any) -> LossTerm:
        raise NotImplementedError(f"{type(self).__name__} must implement forward(batch)")

    def reduce(self, term: LossTerm) -> Tensor:
        """The loss under the configured reduction."""
        if self.config.reduction == "sum":
            return term.loss
        return term.loss / (term.count + (term.count == 0))

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        """Metrics that are functions of the means over all ranks, such as perplexity."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that a resumed run needs."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave."""


_Class = TypeVar("_Class", bound=type[Criterion])


class CriterionsFactory:
    """The registry. All its instances share one set of names."""

    _classes: ClassVar[dict[str, type[Criterion]]] = {}

    @classmethod
    def register(
        cls, name: str, criterion: type[Criterion] | None = None
    ) -> Callable[[_Class], _Class]:
        """`register(name, cls)`, or `@register(name)` on a class."""

        def add(criterion: _Class) -> _Class:
            if name in cls._classes:
                raise ValueError(f"a criterion named {name!r} is already registered")
            cls._classes[name] = _checked(criterion, name)
            return criterion

        if criterion is not None:
            cls.register(name)(criterion)
        return add

    @classmethod
    def lookup(cls, name: str) -> type[Criterion]:
        """The class registered under a name, or importable as `package.module:Class`."""
        if name in cls._classes:
            return cls._classes[name]
        if ":" in name:
            return _checked(import_object(name, "--criterion"), name)
        raise UsageError(
            f"--criterion {name!r} is unknown: choose from {', '.join(sorted(cls._classes))}, "
            "or give package.module:Class"
        )

    @classmethod
    def build_criterion(cls, config: CriterionConfig | str, model: nn.Module) -> Criterion:
        if isinstance(config, str):
            config = CriterionConfig(config)
        return cls.lookup(config.name)(config, model)


def _checked(criterion: Any, name: str) -> type[Criterion]:
    if not (isinstance(criterion, type) and issubclass(criterion, Criterion)):
        raise UsageError(f"--criterion {name!r} is not a subclass of Criterion")
    return criterion
