"""How large the data set is, judged by how often the examples seen at refreshes come again.

Each example gets a hash between 0 and 1, and the smallest hashes so far are kept. They are a fair
sample of the distinct examples, whatever the order or the split over ranks. A *sketch* holds them
in rising order, negated if seen more than once, with zeros in unused places.
"""

import torch
from torch import Tensor

# The first parameter's state keeps the sketch.
SKETCH, SKETCH_SIZE = "examples_seen", 512
# Fewer examples than this that have come again prove nothing.
MIN_REPEATS = 3


def merged(*parts: Tensor) -> Tensor:
    """The sketch of all the examples in some sketches or vectors of hashes."""
    signed = torch.cat([part.flatten() for part in parts] + [parts[0].new_zeros(SKETCH_SIZE)])
    # An unused place sorts last. Among equal hashes the order does not matter.
    hashes, order = signed.abs().where(signed != 0, 2).sort()
    is_like_next = hashes == hashes.roll(-1)
    is_repeated = (signed[order] < 0) | (hashes == hashes.roll(1))
    kept, order = hashes.where(~is_like_next, 2).topk(SKETCH_SIZE, largest=False)
    return kept.where(~is_repeated[order], -kept).where(kept < 2, 0)


def shares_of_data(sketch: Tensor) -> tuple[Tensor, Tensor]:
    """One example's share of the data set, and the highest that it could be.

    The first is 0 while too few have come again to tell, and is then equal to the second.
    """
    kept, repeated = (sketch != 0).sum(), (sketch < 0).sum()
    again = repeated.clamp_min(MIN_REPEATS)
    seen = (kept / sketch[-1].abs()).where(sketch[-1] != 0, kept)
    # Chao's estimate (1984) of the examples not yet seen. A few very common ones cannot sway it.
    unseen = (kept - again) ** 2 / (2 * again * kept).clamp_min(1)
    highest = 1 / (seen * (1 + unseen))
    return highest.where(repeated >= MIN_REPEATS, 0), highest
