"""Batches of images from class folders, decoded when they are needed."""

import sys
from typing import Any, Literal

import torch
from torch import Tensor
from torchvision.transforms import v2

from kfac_train.data.examples import DatasetExamples, Request
from kfac_train.data.image_files import Listing, UnreadableImageError, open_image
from kfac_train.data.tensor_images import Normalisation
from kfac_train.runtime.scores import IGNORE_INDEX

Augmentation = Literal["crop", "trivial", "flip", "none"]
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# Random crops enlarge what they show, so the centre crop that is scored does too.
CENTRE_SHARE = 0.875


def image_transform(
    size: int, normalisation: Normalisation, augmentation: Augmentation, *, training: bool = False
) -> v2.Compose:
    cropped = augmentation in ("crop", "trivial")
    steps: list[Any]
    if training and cropped:
        steps = [v2.RandomResizedCrop(size)]
    else:
        steps = [v2.Resize(round(size / CENTRE_SHARE) if cropped else size), v2.CenterCrop(size)]
    if training and augmentation != "none":
        steps.append(v2.RandomHorizontalFlip())
    if training and augmentation == "trivial":
        steps.append(v2.TrivialAugmentWide())
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*normalisation)]
    return v2.Compose(steps)


class FolderImages(DatasetExamples):
    """An image that turns out unreadable is named, and becomes a blank with an ignored label."""

    def __init__(
        self,
        listing: Listing,
        size: int,
        normalisation: Normalisation,
        augmentation: Augmentation,
        workers: int,
    ) -> None:
        super().__init__(listing.labels, workers)
        self.listing = listing
        self.size = size
        self.transforms = {
            training: image_transform(size, normalisation, augmentation, training=training)
            for training in (False, True)
        }
        self._named: set[int] = set()

    def item(self, index: int, training: bool) -> tuple[Tensor, int]:
        try:
            image = open_image(self.listing.path(index))
        except UnreadableImageError as error:
            if index not in self._named:  # Only this rank or worker knows, so it speaks.
                self._named.add(index)
                print(f"warning: {error}; it is skipped", file=sys.stderr, flush=True)
            return torch.zeros(3, self.size, self.size), IGNORE_INDEX
        return self.transforms[training](image), int(self.listing.labels[index])

    def load(self, request: Request) -> tuple[Tensor, Tensor]:
        images, labels = super().load(request)
        return images.contiguous(memory_format=torch.channels_last), labels
