"""Train a CIFAR ResNet, with K-FAC unless --kfac-update-freq is 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from kfac_train.data import digits
from kfac_train.data.cifar import CIFARS, load_cifar
from kfac_train.data.examples import Request
from kfac_train.data.tensor_images import TensorImages
from kfac_train.models.factories import build_small_classifier, fit_to_images
from kfac_train.recipes.recipe import Recipe, RecipeOptions, Task
from kfac_train.runtime.options import NON_NEGATIVE, option


@dataclass(kw_only=True)
class CifarOptions(RecipeOptions):
    """data"""

    dataset: Literal["cifar10", "cifar100", "digits"] = option(
        "cifar10", "digits is scikit-learn's 8x8 set, which needs no network", on_resume="refuse"
    )
    data_dir: str = option("data", "where the data is, or is downloaded to", on_resume="ignore")
    download: bool = option(True, "fetch the data if it is not there", on_resume="ignore")
    max_shift: int = option(2, "augmentation's largest shift, in pixels", NON_NEGATIVE)


def build_task(options: CifarOptions, device: torch.device) -> Task:
    if options.dataset == "digits":
        title, classes, normalisation = "scikit-learn's digits", 10, digits.NORMALISATION
        train, test = digits.load_digits()
    else:
        cifar = CIFARS[options.dataset]
        title, classes, normalisation = cifar.title, cifar.classes, cifar.normalisation
        folder = Path(options.data_dir).expanduser().absolute()
        train, test = load_cifar(options.dataset, folder, options.download)
    flip = options.dataset != "digits"
    train_data = TensorImages(train, normalisation, device, max_shift=options.max_shift, flip=flip)

    def make_model() -> nn.Module:
        images, _ = train_data.load(Request([0, 0]))
        model = build_small_classifier(options.model, classes)
        channels_last = options.kfac_backend == "native"
        return fit_to_images(model, options.model, images, classes, channels_last=channels_last)

    return Task(
        f"{options.model} on {title}",
        make_model,
        train_data,
        TensorImages(test, normalisation, device),
        may_idle=":" in options.model,
    )


# The search's own best, where the check on ResNet-20 chose something else.
_FOR_SMALL_TASKS = {
    "kfac": {"base_lr": 0.41},
    "sgd": {"weight_decay": 1e-4},
    "adamw": {"weight_decay": 0.003},
    "muon": {"base_lr": 0.18},
}


def _variants(values: Mapping[str, Any], arm: str) -> dict[str, Any]:
    small = _FOR_SMALL_TASKS.get(arm, {})
    if values.get("dataset") == "digits":
        return {**small, "max_shift": 1, "epochs": 10}
    return small if values["model"] == "resnet8" else {}


RECIPE = Recipe(
    name="cifar",
    description=__doc__,
    options=CifarOptions,
    build_task=build_task,
    criteria={"cross_entropy": "cross_entropy"},
    defaults={"model": "resnet20", "epochs": 4, "label_smoothing": 0.1, "warmup_fraction": 0.3},
    # From benchmarks/results: the search in cifar-resnet8, then cifar-resnet20-held-out.
    tuned={
        "kfac": {"base_lr": 0.2, "momentum": 0.86, "weight_decay": 7.6e-4, "kfac_step_size": 0.16},
        "sgd": {"base_lr": 0.23, "momentum": 0.89, "weight_decay": 5e-4},
        "adamw": {"base_lr": 0.029, "momentum": 0.82, "weight_decay": 0.03},
        "muon": {
            "base_lr": 0.09,
            "momentum": 0.86,
            "weight_decay": 0.0086,
            "muon_companion_lr": 0.084,
        },
    },
    search={
        "kfac": {
            "base_lr": (0.06, 2),
            "momentum": (0.3, 0.93),
            "weight_decay": (2e-4, 2e-2),
            "kfac_step_size": (0.04, 0.6),
        },
        "sgd": {"base_lr": (0.04, 2), "momentum": (0.5, 0.97), "weight_decay": (1e-4, 1e-2)},
        "adamw": {"base_lr": (0.003, 0.3), "momentum": (0.4, 0.96), "weight_decay": (0.003, 1)},
        "muon": {
            "base_lr": (0.015, 0.5),
            "momentum": (0.3, 0.95),
            "weight_decay": (0.002, 0.3),
            "muon_companion_lr": (0.003, 0.3),
        },
    },
    variants=_variants,
)
