"""How far matrices slow down after a large gradient. `guard.py` applies it in each step.

A direction ignores the gradient's size, so many quiet batches would outvote the few that hold a
rare class. Steps therefore shrink after a *jump* of the norm, as Adam's do. A norm that only falls
has no jump, and slows nothing, unless the gradient is known to hang on rare examples.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The mean gives this weight to each norm, as the default momentum does to each gradient.
FRESH_NORM = 0.2
# A jump fades by this share in each step.
JUMP_FADING = 0.01
# The share is the least one, and this many times a batch's size over the jump.
SIZE_WEIGHT = 0.6


class Pacing(NamedTuple):
    """A batch's jump and its size are each its norm and some number of means."""

    means_in_jump: float
    means_in_size: float
    least_share: float


USUAL, RARE = Pacing(-2.0, 4.0, 1 / 8), Pacing(0.0, 0.0, 1 / 32)


def pacing_of(rarity: Tensor) -> Tensor:
    """The fields of `Pacing` as one vector, for a rarity from 0 to 1."""
    return torch.stack([rarity * (rare - usual) + usual for usual, rare in zip(USUAL, RARE)])
