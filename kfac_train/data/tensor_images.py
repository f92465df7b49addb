"""Small images kept as uint8 on the device, and augmented a batch at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kfac_train.curvature.batching import sent_to
from kfac_train.data.examples import Examples, Request
from kfac_train.data.identity import fingerprint, key_of


class LabelledImages(NamedTuple):
    pixels: Tensor  # uint8, (count, height, width, 3)
    labels: Tensor


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


class TensorImages(Examples):
    """Batches are (float images in `channels_last`, labels)."""

    def __init__(
        self,
        images: LabelledImages,
        normalisation: Normalisation,
        device: torch.device,
        *,
        max_shift: int = 0,
        flip: bool = False,
    ) -> None:
        self.pixels, self.labels = (tensor.to(device) for tensor in images)
        self.mean, self.std = (255 * torch.tensor(v, device=device) for v in normalisation)
        self.max_shift = max_shift
        self.flip = flip
        self._draws: tuple[int, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def keys(self) -> np.ndarray:
        return np.fromiter(map(key_of, self.pixels.cpu().numpy()), np.uint64, len(self))

    def identities(self) -> list[np.ndarray]:
        return [self.keys()]

    def fingerprint(self) -> str:
        return fingerprint(len(self), "images", self.pixels, self.labels)

    def load(self, request: Request) -> tuple[Tensor, Tensor]:
        indices = torch.tensor(request.indices, pin_memory=self.pixels.is_cuda)
        indices = sent_to(indices, self.pixels.device)
        if request.seed is None:
            pixels = self.pixels[indices]
        else:
            pixels = self._augmented(indices, request.seed)
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2), self.labels[indices]

    def _augmented(self, indices: Tensor, seed: int) -> Tensor:
        """Shift, with edge pixels repeated, and flip, in one gather."""
        device = self.pixels.device
        if self._draws is None or self._draws[0] != seed:
            # Drawn for every example at once, so that no split of a batch changes them.
            generator = torch.Generator().manual_seed(seed)
            reach = self.max_shift
            shifts = torch.randint(-reach, reach + 1, (len(self), 2), generator=generator)
            flips = torch.randint(1 + self.flip, (len(self), 1), generator=generator)
            self._draws = seed, torch.cat([shifts, flips], 1).to(device)
        down, right, flipped = self._draws[1][indices].split(1, dim=1)
        _, height, width, _ = self.pixels.shape
        rows = (torch.arange(height, device=device) + down).clamp(0, height - 1)
        columns = (torch.arange(width, device=device) + right).clamp(0, width - 1)
        columns = torch.where(flipped.bool(), width - 1 - columns, columns)
        return self.pixels[indices[:, None, None], rows[:, :, None], columns[:, None]]
