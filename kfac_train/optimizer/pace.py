"""The share of their step that matrices take, which follows the recent norms of the gradient.

A direction ignores the gradient's size, so many quiet batches would outvote the few that hold a
rare class. Steps therefore shrink after a *jump* of the norm, as Adam's do. A norm that only falls
has no jump, and slows nothing, unless the gradient is known to hang on rare examples.
"""

import torch
from torch import Tensor

# The mean gives this weight to each norm, as the default momentum does to each gradient.
FRESH_NORM = 0.2
# A jump fades by this share in each step.
JUMP_FADING = 0.01
# The first row is for most runs, and the second for those with rare examples. A jump is what a norm
# has beyond the first number of means. Matrices take their whole step unless the momentum is below
# the jump by more than the second factor. The third number is their least share.
USUAL, RARE = (2.0, 3.0, 1 / 8), (0.0, 1.5, 1 / 32)


def pacing_of(rarity: Tensor) -> Tensor:
    """Between those rows, for a rarity from 0 to 1."""
    return torch.stack([rarity * (rare - usual) + usual for usual, rare in zip(USUAL, RARE)])


def note_norm(
    mean: Tensor, jump: Tensor, norm: Tensor, weight: Tensor, is_sound: Tensor, pacing: Tensor
) -> Tensor:
    """Bring `mean` and `jump` up to date, and return the share, which may be above 1 or NaN."""
    usual_means, quiet, least = pacing.unbind()
    beyond = norm.addcmul(mean.lerp_(norm, weight), usual_means, value=-1)
    jump.addcmul_(jump, is_sound, value=-JUMP_FADING).clamp_min_(beyond)
    momentum = mean.lerp(norm, weight)  # It looks ahead, as Nesterov's does.
    return least.addcdiv(momentum.mul_(quiet), jump)
