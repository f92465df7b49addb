"""Whether inputs come again only because few are possible.

Rows of a few categories, a few bits and the states of a small game recur in data of any size. New
data will hold the same inputs, so learning them by heart does no harm. A *hybrid* is spliced from
two examples of a batch. It is new to a scarce data set, but if the data covers all possible inputs,
hybrids recur as often as examples do. A second sketch of `repeats.py` counts them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.curvature import batching
from kfac_train.optimizer.hashes import HASHED_VALUES, as_integers, hashes_of
from kfac_train.optimizer.tensors import ramp

# The first parameter's state keeps that sketch.
HYBRIDS = "hybrids_seen"
# Repeats count fully while hybrids recur up to the first share as often, and not from the second.
BY_CHANCE = 0.7, 0.9


def spliced(rows: Tensor, others: Tensor) -> Tensor:
    """Each row takes from the other the first half of the values in which they differ."""
    places = (rows != others).cumsum(1)
    cuts = places[:, -1:] // 2
    parts = rows, others, others.where(places <= cuts, rows)
    own, of_others, of_hybrids = (part.count_nonzero(1)[:, None] for part in parts)
    # A cut inside a one-hot code would make an impossible input, so it moves back by one place.
    is_inside_code = (own == of_others) & (of_hybrids != own)
    return others.where(places <= cuts - is_inside_code.long(), rows)


def hashes_of_hybrids(inputs: Sequence[Tensor], hashes: Tensor, step: int) -> Tensor:
    """They are 0 unless two of the examples, which have these `hashes`, are equal.

    Inputs that recur by chance also meet within a batch, which distinct ones in epochs never do.
    """
    parts = [own for own in inputs if len(own) == len(hashes) and own.device == hashes.device]
    if len(hashes) == 1 or sum(own[0].numel() for own in parts) > HASHED_VALUES:
        return torch.zeros_like(hashes)
    have_met = (hashes.sort().values.diff() == 0).any()
    if batching.is_on_host(hashes) and not have_met:
        return torch.zeros_like(hashes)
    rows = torch.cat([as_integers(own.detach()).reshape(len(own), -1) for own in parts], 1)
    # The partners change, or a batch that comes again would give the same hybrids.
    hybrids = spliced(rows, rows.roll(1 + step % (len(rows) - 1), 0))
    # A copy of its parent shows nothing, unless an input is one category and so has no parts.
    is_one_hot = ((rows.count_nonzero(1) == 1) & (rows.sum(1) == rows[0].sum())).all()
    is_category = is_one_hot | (rows.shape[1] == 1 and not parts[0].is_floating_point())
    return hashes_of([hybrids]).of_all * (have_met & ((hybrids != rows).any(1) | is_category))


def beyond_chance(of_examples: Tensor, of_hybrids: Tensor) -> Tensor:
    """How far repeats count, from 0 to 1. Each argument is one item's share of its set."""
    return 1 - ramp((of_hybrids / of_examples).nan_to_num(0, 0), *BY_CHANCE)
