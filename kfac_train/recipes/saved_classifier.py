"""An image run's model, class names and evaluation transform, rebuilt from its checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from kfac_train.data import digits
from kfac_train.data.cifar import CIFARS
from kfac_train.data.class_names import CLASS_NAMES
from kfac_train.data.folder_images import CentreCrop, decoded_side, image_transform
from kfac_train.data.image_files import open_image
from kfac_train.data.tensor_images import Normalisation
from kfac_train.models.factories import Logits, call_factory, fit_to_images
from kfac_train.models.vision import build_classifier
from kfac_train.recipes.saved_runs import is_image_run, needs_factory, no_recipe_wrote
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints.file import load_weights


@dataclass
class SavedClassifier:
    """`model` gives one logit for each class. `seen_as` is a checkpoint's `image_model`."""

    model: nn.Module
    classes: list[str]
    seen_as: Mapping[str, Any]

    @cached_property
    def transform(self) -> v2.Compose:
        seen_as = self.seen_as
        normalisation = Normalisation(seen_as["mean"], seen_as["std"])
        crop = CentreCrop(*seen_as["crop"]) if seen_as.get("crop") else None
        return image_transform(seen_as["size"], normalisation, seen_as["augmentation"], crop=crop)

    def read(self, path: Path) -> Tensor:
        """The file as the run's validation would have given it to the model."""
        side, grey_ranges = decoded_side(self.seen_as["size"]), self.seen_as.get("grey_ranges")
        image = open_image(path, side=side, grey_ranges=grey_ranges)
        return self.transform(image.convert("L").convert("RGB") if self.is_grey else image)

    @property
    def is_grey(self) -> bool:
        return self.seen_as.get("grey", False)


def _description(checkpoint: Mapping[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The imagenet recipe records its classes and transform. For cifar, the data set fixes both."""
    if "image_model" in checkpoint:
        return checkpoint["classes"], checkpoint["image_model"]
    settings = checkpoint["settings"]
    dataset = settings["dataset"]
    seen_as = {"name": settings["model"], "augmentation": "none"}
    if dataset == "digits":
        seen_as |= {"size": 8, "grey": True, **digits.NORMALISATION._asdict()}
    else:
        seen_as |= {"size": 32, **CIFARS[dataset].normalisation._asdict()}
    return CLASS_NAMES[dataset], seen_as


def restore_classifier(
    checkpoint: Mapping[str, Any], path: Path, factory: str | None = None
) -> SavedClassifier:
    """The model is on the CPU and in evaluation mode."""
    if "language_model" in checkpoint:
        raise UsageError(f"{path} holds a language model: use `python -m kfac_train.sample`")
    if not is_image_run(checkpoint):
        raise no_recipe_wrote(path)
    classes, seen_as = _description(checkpoint)
    name, size = seen_as["name"], seen_as["size"]
    if ":" not in name:
        if factory not in (None, name):
            raise UsageError(f"{path} holds a {name}, which needs no factory: drop --model")
        model = build_classifier(name, len(classes), size)
    elif factory:
        model = call_factory(factory, num_classes=len(classes))
    else:
        raise needs_factory(path, name)
    # This pass also gives lazy layers their shapes, which loading needs.
    sample = torch.zeros(1, 3, size, size)
    fit_to_images(model, factory or name, sample, len(classes), channels_last=False)
    try:
        load_weights(model, checkpoint["model"])
    except UsageError as error:
        raise UsageError(f"{path}: {error}. The run was trained with --model {name}") from None
    return SavedClassifier(Logits(model, len(classes)).eval(), list(classes), seen_as)
