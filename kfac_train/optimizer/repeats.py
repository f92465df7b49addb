"""How large the data set is, judged by how often the examples seen at refreshes come again.

Each example gets a hash between 0 and 1, and the smallest hashes so far are kept. They are a fair
sample of the distinct examples, whatever the order or the split over ranks. A *sketch* holds them
in rising order, negated if seen more than once, with zeros in unused places.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

# The first parameter's state keeps the sketch.
SKETCH, SKETCH_SIZE = "examples_seen", 128
# A larger image or signal is hashed at about this many evenly spaced values.
HASHED_VALUES = 1024


def _scrambled(x: Tensor) -> Tensor:
    """SplitMix64's mixing, but for signed shifts. The products wrap around on purpose."""
    x = (x ^ (x >> 30)) * -4658895280553007687
    x = (x ^ (x >> 27)) * -7723592293110705685
    return x ^ (x >> 31)


def _mixed(inputs: Tensor) -> Tensor:
    rows = inputs.detach().reshape(len(inputs), -1)
    if rows.is_floating_point() or rows.is_complex():
        rows = rows[:, :: (rows.shape[1] // HASHED_VALUES) | 1].real.float().contiguous()
        rows = rows.view(torch.int32)
    rows = rows.long()
    # Only changes count, so a text has one hash however far it is padded on the right.
    changes = rows.diff(dim=1, prepend=rows.new_full((len(rows), 1), -1))
    weights = _scrambled(torch.arange(1, rows.shape[1] + 1, device=rows.device)) | 1
    return _scrambled((changes * weights).sum(1))


def hashes_of(inputs: Sequence[Tensor]) -> Tensor:
    """A number above 0 and up to 1 for each example, from the tensors that a model was given.

    Examples lie along the first axis of the largest. All tensors of that length count, since labels
    or a mask alone would repeat on any data.
    """
    largest = max(inputs, key=Tensor.numel)
    total = torch.zeros(len(largest), dtype=torch.long, device=largest.device)
    for own in inputs:
        if len(own) == len(largest) and own.device == largest.device:
            total = total * 3 + _mixed(own)
    return ((total & (2**62 - 1)) + 1).float() * 2.0**-62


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
    """The count of all ranks' examples, and their sketches, from the sum of `for_sum`.

    Ranks that were given the same batch, as under tensor parallelism, count once.
    """
    rows = sums.view(-1, 1 + SKETCH_SIZE)
    if len(rows) > 1:
        keys = rows[:, 1:].sum(1)
        rows = rows.masked_fill((keys[:, None] == keys).tril(-1).any(1, keepdim=True), 0)
    return rows[:, 0].sum(), rows[:, 1:].float()
