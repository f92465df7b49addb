"""How large the data set is, judged by how often the examples seen at refreshes come again.

Each example gets a hash between 0 and 1, and the smallest hashes so far are kept. They are a fair
sample of the distinct examples, whatever the order or the split over ranks. A *sketch* holds them
in rising order, negated if seen more than once, with zeros in unused places.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# The first parameter's state keeps the sketch.
SKETCH, SKETCH_SIZE = "examples_seen", 512


def merged(*parts: Tensor) -> Tensor:
    """The sketch of all the examples in some sketches or vectors of hashes."""
    signed = torch.cat([part.flatten() for part in parts] + [parts[0].new_zeros(SKETCH_SIZE)])
    # An unused place sorts last. Among equal hashes the order does not matter.
    hashes, order = signed.abs().where(signed != 0, 2).sort()
    is_like_next = hashes == hashes.roll(-1)
    is_repeated = (signed[order] < 0) | (hashes == hashes.roll(1))
    kept, order = hashes.where(~is_like_next, 2).topk(SKETCH_SIZE, largest=False)
    return kept.where(~is_repeated[order], -kept).where(kept < 2, 0)


def share_of_data(sketch: Tensor) -> Tensor:
    """One example's share of the data set, or 0 while too few have come again to tell."""
    kept, again = (sketch != 0).sum(), (sketch < 0).sum()
    seen = (kept / sketch[-1].abs()).where(sketch[-1] != 0, kept)
    # Chao's estimate (1984) of the examples not yet seen. A few very common ones cannot sway it.
    unseen = (kept - again) ** 2 / (2 * again * kept).clamp_min(1)
    return (1 / (seen * (1 + unseen))).where(again > 2, 0)


def for_sum(hashes: Sequence[Tensor], rank: int, ranks: int, like: Tensor) -> Tensor:
    """The examples' count and sketch in this rank's place, so that a sum over ranks gathers all."""
    rows = like.new_zeros(ranks, 1 + SKETCH_SIZE)
    if hashes:
        rows[rank, :1].fill_(sum(map(len, hashes)))
        rows[rank, 1:] = merged(*(own.to(like) for own in hashes))
    return rows.flatten()


def gathered(sums: Tensor) -> tuple[Tensor, Tensor]:
    """The count of all ranks' examples, and their sketch, from the sum of `for_sum`.

    Ranks that were given the same batch, as under tensor parallelism, count once. Nor has an
    example come again if it is twice in one step, as two views of it may be.
    """
    rows = sums.view(-1, 1 + SKETCH_SIZE)
    if len(rows) > 1:
        keys = rows[:, 1:].sum(1)
        rows = rows.masked_fill((keys[:, None] == keys).tril(-1).any(1, keepdim=True), 0)
    return rows[:, 0].sum(), merged(rows[:, 1:].float()).abs()
