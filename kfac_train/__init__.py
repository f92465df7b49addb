"""SGD with a K-FAC preconditioner, and a training harness around it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kfac_train.criteria import (
        Criterion,
        CriterionConfig,
        CriterionsFactory,
        LabelSmoothLoss,
        LossTerm,
    )
    from kfac_train.optimizer import KFACOptimizer
    from kfac_train.preconditioner import KFAC, LayerKind, register_layer_kind
    from kfac_train.runtime.metrics import Metric, MetricBag, accuracy
    from kfac_train.training import (
        Callback,
        ModelCallback,
        Trainer,
        create_lr_schedule,
        load_checkpoint,
        save_checkpoint,
    )

__all__ = [
    "KFAC",
    "Callback",
    "Criterion",
    "CriterionConfig",
    "CriterionsFactory",
    "KFACOptimizer",
    "LabelSmoothLoss",
    "LayerKind",
    "LossTerm",
    "Metric",
    "MetricBag",
    "ModelCallback",
    "Trainer",
    "accuracy",
    "create_lr_schedule",
    "load_checkpoint",
    "register_layer_kind",
    "save_checkpoint",
]


def __getattr__(name: str) -> Any:
    # Lightest package first, so that importing KFAC loads nothing but torch.
    if name in __all__:
        for package in ("optimizer", "preconditioner", "runtime.metrics", "criteria", "training"):
            module = import_module(f"{__name__}.{package}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
