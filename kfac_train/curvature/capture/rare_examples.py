"""How far the gradient at a model's output hangs on a few examples, such as those of a rare class.

The last two axes of a sample count vectors and their values. Each vector is an example, and a lone
vector holds one value of each. Examples that the loss does not reach are left out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.capture.logits import CANCELLED

# A small batch may have one label by chance, so this many more examples are taken to differ.
ADDED_EXAMPLES = 4
# Fewer examples than this too often have one class by chance.
MIN_CLASSMATES = 8


class Unevenness(NamedTuple):
    """The defaults are those of examples that count alike, and have several classes."""

    # It is k if one example in k holds all of the gradient.
    concentration: Tensor | float = 1.0
    # The error would fall by this factor if the model learned what all examples share. For a new
    # classifier, that is the concentration that it will have once it has learned the prior.
    offset: Tensor | float = 1.0
    # If all examples have one class, these are 1, that class counted from 1, and its square.
    has_one_class: Tensor | float = 0.0
    sole_class: Tensor | float = 0.0
    squared_class: Tensor | float = 0.0


def _sole_class(grad: Tensor, count: Tensor) -> Tensor:
    """The gradient is negative only at an example's class. A lone logit stands for two classes."""
    grad = grad if grad.shape[-1] > 1 else torch.cat([-grad, grad], -1)
    members = (grad < 0).sum(-2)
    most, number = members.max(-1)
    return (number + 1) * ((most == members.sum(-1)) & (most == count) & (count >= MIN_CLASSMATES))


def unevenness_of(grad: Tensor, are_logits: Tensor) -> Unevenness:
    """A regression's offset says nothing about its examples, so only that of logits counts."""
    grad = grad / grad.abs().sum((-2, -1), keepdim=True)
    if grad.shape[-2] == 1:  # Values that cancel are the classes of a single example.
        grad = grad.where(grad.sum(-1, keepdim=True).abs() > CANCELLED, 0).mT
    sizes = torch.linalg.vector_norm(grad, 1, -1, keepdim=True)
    is_reached = sizes.sign()
    count = is_reached.sum(-2, keepdim=True)
    differences = grad.addcmul(is_reached, grad.sum(-2, keepdim=True) / count, value=-1)
    offset = 1 / (differences.abs().sum((-2, -1)) + ADDED_EXAMPLES / count[..., 0, 0])
    concentration = (sizes.square() * count).sum((-2, -1))
    concentration, offset = (own.nan_to_num(1).clamp_min(1) for own in (concentration, offset))
    sole_class = _sole_class(grad, count[..., 0, 0])
    return Unevenness(
        concentration, offset**are_logits, sole_class.sign(), sole_class, sole_class**2
    )


def confirmed(sample: Unevenness, grad: Tensor, magnitude: Tensor) -> Unevenness:
    """A sample may lie within one sequence, so its class must hold for the whole gradient too."""
    sums = grad[None].sum(tuple(range(grad.ndim)), dtype=magnitude.dtype)
    # Either all of the negative part is in one column, or a lone logit has none.
    negative = (magnitude - sums.sum()) / 2
    holds = negative + sums.amin().clamp_max(0) < CANCELLED * magnitude
    return Unevenness(*sample[:2], *(own * holds for own in sample[2:]))
