"""A K-FAC optimizer and preconditioner for PyTorch, and a training harness around them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kfac_train.arms.muon import muon_for
    from kfac_train.comparison.race import race
    from kfac_train.criteria import (
        Criterion,
        CriterionConfig,
        CriterionsFactory,
        LabelSmoothLoss,
        LossTerm,
    )
    from kfac_train.optimizer import KFACOptimizer
    from kfac_train.preconditioner import KFAC, LayerKind, register_layer_kind
    from kfac_train.recipes.predict import Prediction, predict_images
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
    "Prediction",
    "Trainer",
    "accuracy",
    "create_lr_schedule",
    "load_checkpoint",
    "muon_for",
    "predict_images",
    "race",
    "register_layer_kind",
    "save_checkpoint",
]

# Each name is imported on first use, so that the optimizers load nothing but torch.
_HOMES = {
    "arms.muon": ("muon_for",),
    "comparison.race": ("race",),
    "criteria": (
        "Criterion",
        "CriterionConfig",
        "CriterionsFactory",
        "LabelSmoothLoss",
        "LossTerm",
    ),
    "optimizer": ("KFACOptimizer",),
    "preconditioner": ("KFAC", "LayerKind", "register_layer_kind"),
    "recipes.predict": ("Prediction", "predict_images"),
    "runtime.metrics": ("Metric", "MetricBag", "accuracy"),
    "training": (
        "Callback",
        "ModelCallback",
        "Trainer",
        "create_lr_schedule",
        "load_checkpoint",
        "save_checkpoint",
    ),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
