"""Train a CIFAR ResNet, by default with SGD and the KFAC preconditioner."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from kfac_train.arms.arm import TaskKind
from kfac_train.data import digits
from kfac_train.data.cifar import CIFARS, load_cifar
from kfac_train.data.examples import Request
from kfac_train.data.tensor_images import TensorImages
from kfac_train.models.factories import build_small_classifier, fit_to_images
from kfac_train.models.resnet import DEPTHS
from kfac_train.recipes.recipe import Recipe, RecipeOptions, Task
from kfac_train.settings.options import NON_NEGATIVE, option


@dataclass(kw_only=True)
class CifarOptions(RecipeOptions):
    """model and data"""

    model: str = option("", f"{', '.join(DEPTHS)} or package.module:factory", on_resume="refuse")
    dataset: Literal["cifar10", "cifar100", "digits"] = option(
        "cifar10", "digits is scikit-learn's 8x8 set, which needs no network", on_resume="refuse"
    )
    data_dir: str = option(
        "data", "where the data is, or is downloaded to", on_resume="ignore", once=True
    )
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

    test_data = TensorImages(test, normalisation, device)
    task = Task(
        f"{options.model} on {title}",
        make_model,
        train_data,
        test_data,
        scored_on="test",
        may_idle=":" in options.model,
        fingerprints={
            "the training images": train_data.fingerprint(),
            "the test images": test_data.fingerprint(),
        },
    )
    return task if options.holdout else task.without_leaks(options)


def _task_kinds(values: Mapping[str, Any]) -> list[TaskKind]:
    small = values.get("dataset") == "digits" or values["model"] == "resnet8"
    return ["cifar", "cifar-small"] if small else ["cifar"]


def _variants(values: Mapping[str, Any]) -> dict[str, Any]:
    return {"max_shift": 1, "epochs": 10} if values.get("dataset") == "digits" else {}


RECIPE = Recipe(
    name="cifar",
    description=__doc__,
    options=CifarOptions,
    build_task=build_task,
    criteria={"cross_entropy": "cross_entropy"},
    defaults={"model": "resnet20", "epochs": 4, "label_smoothing": 0.1, "warmup_fraction": 0.3},
    task_kinds=_task_kinds,
    variants=_variants,
)
