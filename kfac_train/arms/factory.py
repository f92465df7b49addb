"""An optimizer of the user's own: `factory(model, lr=..., weight_decay=...)`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kfac_train.arms import adamw
from kfac_train.arms.arm import Arm
from kfac_train.arms.options import UpdateOptions
from kfac_train.curvature.wrappers import unwrap
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import import_object


class NamedFactory(str):
    """A function given to `Trainer`. It is saved and compared as its name."""

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "NamedFactory":
        named = getattr(function, "func", function)  # Inside a partial.
        name = cls(f"{named.__module__}:{getattr(named, '__qualname__', type(named).__name__)}")
        name.function = function
        return name


def is_factory(optimizer: Any) -> bool:
    return callable(optimizer) or (isinstance(optimizer, str) and ":" in optimizer)


def build(model: nn.Module, options: UpdateOptions) -> Optimizer:
    name = options.optimizer
    if options.input_lr_scale != 1:
        raise UsageError(f"--input-lr-scale cannot reach {name}, which makes its own groups")
    factory = getattr(name, "function", None) or import_object(name, "--optimizer")
    keywords = {"lr": options.lr, "weight_decay": options.weight_decay}
    wanted = "is called as factory(model, lr=..., weight_decay=...)"
    try:
        signature = inspect.signature(factory)
        signature.bind(model, **keywords)
    except TypeError as error:
        raise UsageError(f"--optimizer {name} {wanted}: {error}") from None
    if next(iter(signature.parameters)) == "params":
        raise UsageError(
            f"--optimizer {name} takes parameters, but {wanted}: write a function that passes "
            "it model.parameters()"
        )
    optimizer = factory(unwrap(model), **keywords)
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"--optimizer {name} returned {type(optimizer).__name__}, not a torch optimizer"
        )
    return optimizer


ARM = Arm(
    name="factory",
    title="your own optimizer",
    optimizer="package.module:factory",
    build=build,
    defaults=adamw.only(adamw.ARM.defaults, "lr", "weight_decay"),
    search=adamw.only(adamw.ARM.search, "lr", "weight_decay"),
    reads=(),
    shards=True,
    keeps_own_settings=True,
)
