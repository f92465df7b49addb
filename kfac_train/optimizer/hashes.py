"""A hash for each example in a batch, which tells when the example comes again."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A larger signal is hashed at about this many evenly spaced values.
HASHED_VALUES = 1024
# An image has at most this many channels, and at least this side. Only its centre is read.
MAX_CHANNELS, MIN_SIDE, CENTRE_SIDE = 4, 8, 24
# A photograph's colours fill at least this many of 64 bins, when they are sorted by their hashes.
MIN_COLOURS = 24
# A batch holds at most this many other variants of one photograph.
MAX_ALIKE = 3


def scrambled(x: Tensor) -> Tensor:
    """SplitMix64's mixing, but for signed shifts. The products wrap around on purpose."""
    x = (x ^ (x >> 30)) * -4658895280553007687
    x = (x ^ (x >> 27)) * -7723592293110705685
    return x ^ (x >> 31)


def as_integers(values: Tensor) -> Tensor:
    if values.is_floating_point() or values.is_complex():
        values = values.real.float().contiguous().view(torch.int32)
    return values.long()


def random_integers(count: int, device: torch.device) -> Tensor:
    """They are odd, and the same in every run."""
    return scrambled(torch.arange(1, count + 1, device=device)) | 1


def hashes_of_values(inputs: Tensor) -> Tensor:
    rows = inputs.reshape(len(inputs), -1)
    if rows.is_floating_point() or rows.is_complex():
        rows = rows[:, :: (rows.shape[1] // HASHED_VALUES) | 1]
    rows = as_integers(rows)
    # Only changes count, so a text has one hash however far it is padded on the right.
    changes = rows.diff(dim=1, prepend=rows.new_full((len(rows), 1), -1))
    return scrambled((changes * random_integers(rows.shape[1], rows.device)).sum(1))


def are_images(inputs: Tensor) -> bool:
    is_shaped = inputs.ndim == 4 and inputs.shape[1] <= MAX_CHANNELS
    return is_shaped and min(inputs.shape[2:]) >= MIN_SIDE and not inputs.is_complex()


def _central_pixels(images: Tensor) -> Tensor:
    """A hash of each one's colour."""
    for axis in (2, 3):
        margin = max(0, images.shape[axis] - CENTRE_SIDE) // 2
        images = images.narrow(axis, margin, images.shape[axis] - 2 * margin)
    weights = random_integers(images.shape[1], images.device)[:, None, None]
    return scrambled((as_integers(images) * weights).sum(1))


def _fill_bins(pixels: Tensor) -> Tensor:
    bins = pixels.new_zeros(len(pixels), 64).scatter_(1, pixels.flatten(1) & 63, 1)
    return bins.sum(1) >= MIN_COLOURS


def has_many_colours(images: Tensor) -> Tensor:
    return _fill_bins(_central_pixels(images))


def _of_patches(images: Tensor) -> tuple[Tensor, Tensor]:
    """A hash that often survives a small shift, and whether it can be trusted.

    It is made of the two smallest hashes of the image's 3 × 3 patches, as in Broder's MinHash
    (1997). Different drawings or game boards share their patches, so it is only for photographs.
    A mirrored image counts as a new one, as it teaches nearly as much.
    """
    pixels = _central_pixels(images)
    rows = pixels[:, :, :-2].add(pixels[:, :, 1:-1], alpha=3).add_(pixels[:, :, 2:], alpha=9)
    patches = rows[:, :-2].add(rows[:, 1:-1], alpha=27).add_(rows[:, 2:], alpha=729)
    inner = pixels[:, 1:-1, 1:-1]
    is_textured = (inner != pixels[:, 1:-1, :-2]) & (inner != pixels[:, 1:-1, 2:])
    is_textured &= (inner != pixels[:, :-2, 1:-1]) & (inner != pixels[:, 2:, 1:-1])
    patches = patches.where(is_textured, torch.iinfo(torch.long).max).flatten(1)
    is_photograph = (2 * is_textured.sum((1, 2)) > patches.shape[1]) & _fill_bins(pixels)
    return scrambled(patches.topk(2, largest=False).values.sum(1)), is_photograph


def _of_tensor(inputs: Tensor) -> Tensor:
    exact = hashes_of_values(inputs)
    if not are_images(inputs):
        return exact
    of_patches, is_photograph = _of_patches(inputs)
    # Frames with one background share their patches too, and then many of a batch are alike.
    alike = ((of_patches[:, None] == of_patches) & (exact[:, None] != exact)).sum(1)
    is_rare = alike < min(MAX_ALIKE + 1, len(inputs) // 2)
    return of_patches.where(is_photograph & is_rare, exact)


def _is_shared(own: Tensor, batch: Tensor) -> bool:
    """Whether it is broadcast, or is a sequence's mask or positions, which follow the padding."""
    is_mask = own.shape == (len(own), len(own))
    is_of_sequence = own.shape[:1] == batch.shape[1:2]
    return len(own) == 1 or (is_of_sequence and (is_mask or not batch.is_floating_point()))


class Hashes(NamedTuple):
    """Each hash is above 0 and up to 1, and there is one for each example."""

    of_all: Tensor
    largest_input: Tensor
    of_largest: Tensor


def _as_share(hashes: Tensor) -> Tensor:
    return ((hashes & (2**62 - 1)) + 1).float() * 2.0**-62


def hashes_of(inputs: Sequence[Tensor]) -> Hashes:
    """From the tensors that a model was given.

    Examples lie along the first axis of the largest. All tensors of that length count, since labels
    or a mask alone would repeat on any data. The largest may be a constant, such as an adjacency
    matrix, so a tensor of another length counts as a whole, unless all examples share it.
    """
    largest = max(inputs, key=Tensor.numel)
    of_largest = _of_tensor(largest.detach())
    total = torch.zeros_like(of_largest)
    for own in inputs:
        if own.device == largest.device and len(own) == len(largest):
            total = total * 3 + (of_largest if own is largest else _of_tensor(own.detach()))
        elif own.device == largest.device and not _is_shared(own, largest):
            total = total * 3 + hashes_of_values(own.detach()).sum()
    return Hashes(_as_share(total), largest.detach(), _as_share(of_largest))
