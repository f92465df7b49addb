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


class Unevenness(NamedTuple):
    """Each is about 1 if all examples count alike."""

    # It is k if one example in k holds all of the gradient.
    concentration: Tensor | float = 1.0
    # The error would fall by this factor if the model learned what all examples share. For a new
    # classifier, that is the concentration that it will have once it has learned the prior.
    offset: Tensor | float = 1.0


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
    return Unevenness(concentration, offset**are_logits)
