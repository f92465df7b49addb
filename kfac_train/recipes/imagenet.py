"""Train or fine-tune a classifier on class folders, with K-FAC unless --kfac-update-freq is 0."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kfac_train.data.examples import Examples, hold_out
from kfac_train.data.folder_images import IMAGENET, Augmentation, FolderImages
from kfac_train.data.image_files import list_images
from kfac_train.models import vision
from kfac_train.models.factories import fit_to_images
from kfac_train.recipes.recipe import Recipe, RecipeOptions, Task
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import NON_NEGATIVE, OPEN_FRACTION, POSITIVE, option
from kfac_train.training import Callback, Trainer
from kfac_train.training.checkpoints.file import load_weights


@dataclass(kw_only=True)
class ImageOptions(RecipeOptions):
    """images and fine-tuning"""

    train_dir: str | None = option(None, "a folder with one folder of images for each class")
    val_dir: str | None = option(None, "the same for validation; without it, a share is held out")
    val_share: float = option(0.1, "that share", OPEN_FRACTION)
    image_size: int = option(224, "side of the square that the model sees", POSITIVE)
    augmentation: Augmentation = option(
        "crop", "crop: random resized crop and flip; trivial: that and TrivialAugment"
    )
    workers: int = option(2, "processes that decode images", NON_NEGATIVE, on_resume="ignore")
    weights: str | None = option(
        None,
        "start from a torchvision name (DEFAULT), a .pt or .safetensors file, or a timm "
        "repository on Hugging Face, with a new head",
    )
    freeze: tuple[str, ...] = option(
        (), "regular expressions on the names of parameters to keep fixed", on_resume="refuse"
    )
    download: bool = option(True, "fetch --weights if they are not cached", on_resume="ignore")


class ImageState(Callback):
    """Stores what prediction needs, and keeps frozen norm layers' statistics frozen too."""

    def __init__(self, classes: list[str], description: dict[str, Any]) -> None:
        self.classes = classes
        self.description = description

    def on_train_start(self, trainer: Trainer) -> None:
        for module in trainer.model.modules():
            if isinstance(module, nn.BatchNorm2d) and module.affine:
                module.train(module.weight.requires_grad)

    def on_save_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        checkpoint |= {"classes": self.classes, "image_model": self.description}

    def on_load_checkpoint(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        if changed := set(checkpoint.get("classes", self.classes)) ^ set(self.classes):
            raise UsageError(f"--train-dir's classes differ from its own in {sorted(changed)[:10]}")


def _load_pretrained(model: nn.Module, pretrained: vision.Pretrained, classes: list[str]) -> None:
    unwanted = ["aux1.", "aux2.", "AuxLogits."]
    fresh = [] if pretrained.classes == classes else [f"{vision.head_name(model)}."]
    try:
        load_weights(model, pretrained.weights, leave=(*unwanted, *fresh))
    except UsageError as error:
        raise UsageError(f"--weights: {error}. Check --model") from None


def build_task(options: ImageOptions, device: torch.device) -> Task:
    if not options.train_dir:
        raise UsageError("--train-dir is required: give a folder with one folder for each class")
    train_dir = Path(options.train_dir).expanduser()
    train = list_images(train_dir, "--train-dir")
    classes, size = train.classes, options.image_size
    if len(classes) < 2:
        raise UsageError(f"--train-dir {train_dir} has one class, {classes[0]!r}, and needs two")
    listings = [train]
    if options.val_dir:
        listings.append(list_images(Path(options.val_dir).expanduser(), "--val-dir", classes))
    pretrained = None
    if options.weights:
        pretrained = vision.read_pretrained(options.weights, options.model, options.download)
    normalisation = (pretrained and pretrained.normalisation) or IMAGENET
    splits: list[Examples] = [
        FolderImages(listing, size, normalisation, options.augmentation, options.workers)
        for listing in listings
    ]
    if len(splits) == 1:
        splits = list(hold_out(splits[0], options.val_share))

    def make_model() -> nn.Module:
        model = vision.build_classifier(options.model, len(classes), size)
        if pretrained:
            _load_pretrained(model, pretrained, classes)
        sample = torch.zeros(1, 3, size, size, device=device)
        channels_last = options.kfac_backend == "native"
        fit_to_images(model, options.model, sample, len(classes), channels_last=channels_last)
        vision.freeze(model, options.freeze)
        return model

    description = {"name": options.model, "size": size, "augmentation": options.augmentation}
    return Task(
        f"{options.model} on {len(splits[0]):,} images in {len(classes):,} classes",
        make_model,
        splits[0],
        splits[1],
        callbacks=[ImageState(classes, description | normalisation._asdict())],
        may_idle=":" in options.model,
    )


RECIPE = Recipe(
    name="imagenet",
    description=__doc__,
    options=ImageOptions,
    build_task=build_task,
    criteria={"cross_entropy": "cross_entropy"},
    defaults={"model": "resnet18", "epochs": 10, "batch_size": 32, "label_smoothing": 0.1},
    task_kinds=lambda values: ["image-fine-tuning" if values.get("weights") else "imagenet"],
)
