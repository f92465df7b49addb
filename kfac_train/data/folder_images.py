"""Batches of images from class folders, decoded when they are needed."""

import math
import sys
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from kfac_train.data.examples import DatasetExamples, Request
from kfac_train.data.identity import extended, fingerprint
from kfac_train.data.image_files import GreyRanges, UnreadableImageError, open_image
from kfac_train.data.image_listing import Listing
from kfac_train.data.tensor_images import Normalisation
from kfac_train.runtime import console
from kfac_train.runtime.scores import IGNORE_INDEX

Augmentation = Literal["crop", "trivial", "flip", "none"]
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# Random crops enlarge what they show, so the centre crop that is scored does too.
CENTRE_SHARE = 0.875
# The smallest random crop spans about a quarter of a side, and should still have every pixel.
DECODED_SIDES = 4
MIN_DECODED_SIDE = 512
MAX_ASPECT = 32


class CentreCrop(NamedTuple):
    """How pretrained weights were scored: resize, and keep `share` of the short side."""

    share: float
    interpolation: str = "bilinear"
    squash: bool = False  # Resize to a square, whatever the image's shape.


def _trim_strip(image: Image.Image) -> Image.Image:
    """Cut off ends that the centre crop would lose: enlarged, they could fill the memory."""
    width, height = v2.functional.get_size(image)[::-1]
    longest = MAX_ASPECT * min(width, height)
    if max(width, height) <= longest:
        return image
    return v2.functional.center_crop(image, [min(height, longest), min(width, longest)])


def _centre_steps(size: int, crop: CentreCrop | None, cropped: bool) -> list[Any]:
    if crop is None:
        resize = v2.Resize(round(size / CENTRE_SHARE) if cropped else size)
    else:
        side = math.floor(size / crop.share + 1e-6)
        resize = v2.Resize((side, side) if crop.squash else side, _interpolation(crop))
    return [*(() if crop and crop.squash else [_trim_strip]), resize, v2.CenterCrop(size)]


def _interpolation(crop: CentreCrop | None) -> v2.InterpolationMode:
    return v2.InterpolationMode(crop.interpolation if crop else "bilinear")


def image_transform(
    size: int,
    normalisation: Normalisation,
    augmentation: Augmentation,
    *,
    training: bool = False,
    crop: CentreCrop | None = None,
) -> v2.Compose:
    cropped = augmentation in ("crop", "trivial")
    steps: list[Any]
    if training and cropped:
        steps = [v2.RandomResizedCrop(size, interpolation=_interpolation(crop))]
    else:
        steps = _centre_steps(size, crop, cropped)
    if training and augmentation != "none":
        steps.append(v2.RandomHorizontalFlip())
    if training and augmentation == "trivial":
        steps.append(v2.TrivialAugmentWide())
    steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(*normalisation)]
    return v2.Compose(steps)


def decoded_side(size: int) -> int:
    return max(DECODED_SIDES * size, MIN_DECODED_SIDE)


class FolderImages(DatasetExamples):
    """An image that turns out unreadable is named, and becomes a blank with an ignored label."""

    def __init__(
        self,
        listing: Listing,
        size: int,
        normalisation: Normalisation,
        augmentation: Augmentation,
        workers: int,
        crop: CentreCrop | None = None,
        grey_ranges: GreyRanges | None = None,
    ) -> None:
        super().__init__(listing.labels, workers)
        self.grey_ranges = grey_ranges
        self.listing = listing
        self.size = size
        self.transforms = {
            training: image_transform(
                size, normalisation, augmentation, training=training, crop=crop
            )
            for training in (False, True)
        }
        self._named: set[int] = set()

    def keys(self) -> np.ndarray:
        return self.listing.keys

    def fingerprint(self) -> str:
        listing = self.listing
        sampled = fingerprint(len(self), "images", listing.keys, listing.labels, listing.classes)
        return extended(sampled, listing.file_keys)

    def identities(self) -> list[np.ndarray]:
        return [self.listing.file_keys, self.listing.pixel_keys]

    def item(self, index: int, training: bool) -> tuple[Tensor, int]:
        try:
            image = open_image(
                self.listing.path(index), side=decoded_side(self.size), grey_ranges=self.grey_ranges
            )
        except UnreadableImageError as error:
            if index not in self._named:  # Only this rank or worker knows, so it speaks.
                self._named.add(index)
                message = console.printable(f"warning: {error}; it is skipped")
                print(message, file=sys.stderr, flush=True)
            return torch.zeros(3, self.size, self.size), IGNORE_INDEX
        return self.transforms[training](image), int(self.listing.labels[index])

    def load(self, request: Request) -> tuple[Tensor, Tensor]:
        images, labels = super().load(request)
        return images.contiguous(memory_format=torch.channels_last), labels
