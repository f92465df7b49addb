"""How large the data set is, judged by how often the examples seen at refreshes come again.

Each example gets a hash between 0 and 1, and the smallest hashes so far are kept. They are a fair
sample of the distinct examples, whatever the order or the split over ranks. A *sketch* holds them
in rising order, negated if seen more than once, with zeros in unused places.
"""

import torch
from torch import Tensor

from kfac_train.optimizer.tensors import ramp

# The first parameter's state keeps the sketch.
SKETCH, SKETCH_SIZE = "examples_seen", 512
# It also keeps how many distinct examples had been seen before any came again.
FIRST_EPOCH = "examples_before_repeats"
# Repeats count from the first of these numbers of epochs so far, and fully from the second.
FIRST_EPOCHS = 0.5, 1.0


def merged(*parts: Tensor) -> Tensor:
    """The sketch of all the examples in some sketches or vectors of hashes."""
    signed = torch.cat([part.flatten() for part in parts] + [parts[0].new_zeros(SKETCH_SIZE)])
    # An unused place sorts last. Among equal hashes the order does not matter.
    hashes, order = signed.abs().where(signed != 0, 2).sort()
    is_like_next = hashes == hashes.roll(-1)
    is_repeated = (signed[order] < 0) | (hashes == hashes.roll(1))
    kept, order = hashes.where(~is_like_next, 2).topk(SKETCH_SIZE, largest=False)
    return kept.where(~is_repeated[order], -kept).where(kept < 2, 0)


def _distinct(sketch: Tensor) -> Tensor:
    kept = (sketch != 0).sum()
    return (kept / sketch[-1].abs()).where(sketch[-1] != 0, kept)


def first_epoch_of(sketch: Tensor, earlier: Tensor) -> Tensor:
    """The distinct examples that were seen before any came again."""
    return earlier.where((sketch < 0).any(), _distinct(sketch))


def shares_of_data(sketch: Tensor, first_epoch: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """One example's share of the data set, and the highest that it could be.

    The first is 0 while too few have come again to tell, and is then equal to the second.
    """
    kept, repeated, seen = (sketch != 0).sum(), (sketch < 0).sum(), _distinct(sketch)
    # The first repeat only marks the end of the first epoch, and those after it give the rate.
    again = repeated - 1
    # Chao's estimate (1984) of the examples not yet seen. A few very common ones cannot sway it.
    unseen = (kept - repeated) ** 2 / (2 * again.clamp_min(1) * kept).clamp_min(1)
    # It counts the pairs of examples that could have been equal, and those of one epoch could not.
    could_not = (first_epoch * kept / (seen * (kept + repeated))).square().clamp_max(1)
    highest = 1 / (seen * (1 + unseen * (1 - could_not.where(again > 0, 0))))
    return highest.where(again > 0, 0), highest


def beyond_first_epoch(share: Tensor, steps: Tensor) -> Tensor:
    """How far repeats count, from 0 to 1, after some steps that each saw this share of the data.

    Examples that come again before an epoch can have passed are common ones, or have met by chance.
    """
    return ramp(share * steps, *FIRST_EPOCHS)
