"""Train or fine-tune an image classifier, by default with SGD and the KFAC preconditioner."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from kfac_train.data import stored_splits
from kfac_train.data.examples import Examples, Subset, copies_in, hold_out, must_leave_out, only
from kfac_train.data.folder_images import IMAGENET, Augmentation, FolderImages
from kfac_train.data.image_files import GreyRanges
from kfac_train.data.image_folders import split_folders
from kfac_train.data.image_listing import Listing, list_images
from kfac_train.data.splits import LeftOut, is_named_as_test
from kfac_train.models import vision
from kfac_train.models.factories import fit_to_images
from kfac_train.recipes.data_record import DataRecord
from kfac_train.recipes.recipe import Recipe, RecipeOptions, Task
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import NON_NEGATIVE, OPEN_FRACTION, POSITIVE, option
from kfac_train.training import Callback, Trainer
from kfac_train.training.checkpoints.file import load_weights

STANDARD_SIZE = 224


@dataclass(kw_only=True)
class ImageOptions(RecipeOptions):
    """model and images"""

    model: str = option(
        "", "a torchvision classifier, a CIFAR ResNet or package.module:factory", on_resume="refuse"
    )
    train_dir: str | None = option(
        None,
        "a folder with one folder of images for each class, or one with train and val",
        once=True,
    )
    val_dir: str | None = option(
        None,
        "the validation images, in one folder for each class; without it, a share is held out",
        goes_with="train_dir",
        once=True,
    )
    val_share: float = option(
        0.1,
        "share of --train-dir to hold out if there is no validation folder",
        OPEN_FRACTION,
        on_resume="refuse",
    )
    image_size: int | None = option(
        None,
        f"side of the square that the model sees; by default the weights' own, or {STANDARD_SIZE}",
        POSITIVE,
    )
    eval_transform: Literal["weights", "standard"] = option(
        "weights",
        "resize and crop as --weights were scored, where that is known, or in the standard way",
    )
    augmentation: Augmentation = option(
        "crop", "crop: random resized crop and flip; trivial: that and TrivialAugment"
    )
    workers: int = option(2, "processes that decode images", NON_NEGATIVE, on_resume="ignore")
    weights: str | None = option(
        None,
        "start from a torchvision name (DEFAULT), a .pt or .safetensors file, or a timm "
        "repository on Hugging Face, with a new head",
        once=True,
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
            names = console.some(sorted(changed))
            raise UsageError(f"--train-dir's classes differ from its own in {names}")


def _load_pretrained(model: nn.Module, pretrained: vision.Pretrained, classes: list[str]) -> None:
    unwanted = ["aux1.", "aux2.", "AuxLogits."]
    fresh = [] if pretrained.classes == classes else [f"{vision.head_name(model)}."]
    try:
        load_weights(model, pretrained.weights, leave=(*unwanted, *fresh))
    except UsageError as error:
        raise UsageError(f"--weights: {error}. Check --model") from None


def _listings(options: ImageOptions, left_out: LeftOut) -> list[Listing]:
    """The training images and, if they have a folder, the validation images."""
    if not options.train_dir:
        raise UsageError("--train-dir is required: give a folder with one folder for each class")
    root = Path(options.train_dir).expanduser()
    given = Path(options.val_dir).expanduser() if options.val_dir else None
    if options.split_version > 1:
        train_dir, val_dir, apart = split_folders(root, given, left_out)
    else:
        (train_dir, val_dir), apart = stored_splits.image_folders(root), []
    train = list_images(train_dir, "--train-dir", left_out, apart=apart)
    if len(train.classes) < 2:
        raise UsageError(
            f"--train-dir {train_dir} has one class, {train.classes[0]!r}, and needs two"
        )
    if (val_dir := given or val_dir) is None:
        return [train]
    title = "--val-dir" if given else "the validation folder"
    return [train, list_images(val_dir, title, left_out, train.classes)]


def _hold_out(images: FolderImages, options: ImageOptions) -> list[Examples]:
    train, valid = hold_out(images, options.val_share, options.split)
    assert isinstance(valid, Subset)
    held, labels = np.isin(np.arange(len(images)), valid.indices), images.listing.labels
    # A class that is held out whole could never be learned.
    scored = held & np.isin(labels, labels[~held])
    if options.split_version == 1 or not scored.any() or (scored == held).all():
        return [train, valid]
    return [only(images, ~scored), only(images, scored)]


def _without_copies(
    valid: Examples, train: Examples, listing: Listing, split_version: int, left_out: LeftOut
) -> Examples:
    copies = copies_in(valid, train)
    found = "validation images are copies of training images"
    remedy = (
        "Give --val-dir other images, or give --train-dir the training folder alone, so that a "
        "share is held out"
    )
    if not must_leave_out(copies, found, remedy, split_version):
        return valid
    paths = map(listing.path, only(valid, copies).indices.tolist())
    left_out.add("they are validation images that are copies of training images", *paths)
    return only(valid, ~copies)


def _understood(listings: list[Listing], splits: list[Examples], seen_as: dict[str, Any]) -> str:
    train, first, labels = listings[0], 0, listings[0].labels
    if isinstance(splits[0], Subset):
        first, labels = int(splits[0].indices[0]), labels[splits[0].indices.numpy()]
    counts = np.bincount(labels, minlength=len(train.classes))
    if unseen := [name for name, count in zip(train.classes, counts) if not count]:
        console.warn(f"these classes have no image to train on: {console.some(unseen)}")
    source = f"from {listings[1].root}" if len(listings) > 1 else "held out"
    classes = [f"{name} ({count:,})" for name, count in zip(train.classes, counts)]
    size, crop = seen_as["size"], seen_as["crop"]
    lines = [
        f"classes in {train.root}: {console.some(classes)}",
        f"validation: {len(splits[1]):,} images {source}",
        f"example: {train.path(first)} is {train.classes[labels[0]]!r}, seen as {size} x {size} "
        f"RGB with mean {list(seen_as['mean'])} and deviation {list(seen_as['std'])}",
    ]
    if crop:
        lines.append(f"scored on the weights' own centre crop: {crop[0]:.3g} of a side, {crop[1]}")
    for kind, (low, high) in (seen_as["grey_ranges"] or {}).items():
        lines.append(f"grey images with deep {kind} pixels are scaled from {low:g} to {high:g}")
    return "".join(f"\n  {line}" for line in lines)


def build_task(options: ImageOptions, device: torch.device) -> Task:
    left_out = LeftOut()
    listings = _listings(options, left_out)
    classes = listings[0].classes
    pretrained = None
    if options.weights:
        pretrained = vision.read_pretrained(options.weights, options.model, options.download)
    normalisation = (pretrained and pretrained.normalisation) or IMAGENET
    followed = pretrained if options.eval_transform == "weights" else None
    size = options.image_size or (followed and followed.size) or STANDARD_SIZE
    crop = followed.crop if followed else None
    # A stored run's model has learned from images that were each scaled by their own range.
    ranges: GreyRanges | None = None
    if options.split_version > 1:
        ranges = listings[-1].grey_ranges | listings[0].grey_ranges
    folders = [
        FolderImages(
            listing, size, normalisation, options.augmentation, options.workers, crop, ranges
        )
        for listing in listings
    ]
    fingerprints = {
        name: folder.fingerprint() for name, folder in zip(("--train-dir", "--val-dir"), folders)
    }
    splits: list[Examples] = [*folders] if len(folders) > 1 else _hold_out(folders[0], options)
    splits[1] = _without_copies(splits[1], splits[0], listings[-1], options.split_version, left_out)
    left_out.report()
    record = DataRecord(
        left_out,
        training_folder=str(listings[0].root),
        validation_folder=str(listings[1].root) if len(listings) > 1 else None,
        training_images=len(splits[0]),
        validation_images=len(splits[1]),
    )
    is_test = options.split_version > 1 and is_named_as_test(Path(options.val_dir or ""))

    def make_model() -> nn.Module:
        model = vision.build_classifier(options.model, len(classes), size)
        if pretrained:
            _load_pretrained(model, pretrained, classes)
        sample = torch.zeros(1, 3, size, size, device=device)
        channels_last = options.kfac_backend == "native"
        fit_to_images(model, options.model, sample, len(classes), channels_last=channels_last)
        vision.freeze(model, options.freeze)
        return model

    seen_as = {"name": options.model, "size": size, "augmentation": options.augmentation}
    seen_as |= normalisation._asdict() | {"crop": crop and list(crop), "grey_ranges": ranges}
    return Task(
        f"{options.model} on {len(splits[0]):,} images in {len(classes):,} classes"
        + _understood(listings, splits, seen_as),
        make_model,
        splits[0],
        splits[1],
        callbacks=[ImageState(classes, seen_as), record],
        scored_on="test" if is_test else "validation",
        may_idle=":" in options.model,
        fingerprints=fingerprints,
        resolved={"image_size": size, **({"val_share": None} if len(listings) > 1 else {})},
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
