"""Whether a model predicts a variance beside its mean, as a Gaussian or an affine flow does."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _correlations(x: Tensor, y: Tensor, is_used: Tensor) -> Tensor:
    """Along the last axis, over the entries where `is_used` is true."""
    x, y = (own.where(is_used, 0) for own in (x, y))
    x, y = ((own - own.sum(-1, keepdim=True) / is_used.sum()) * is_used for own in (x, y))
    return (x * y).sum(-1) * (x.square().sum(-1) * y.square().sum(-1)).rsqrt()


def has_loose_vectors(model: nn.Module) -> bool:
    """Whether it trains a number or a vector that is no layer's own, as a learned scale is."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_vector = parameter.numel() == max(parameter.shape, default=1)
            if is_vector and parameter.requires_grad and not name.startswith(("weight", "bias")):
                return True
    return False


def evidence_of_variances(gradients: Sequence[Tensor]) -> Tensor | float:
    """From samples of the gradients at a pass's heads. It is about 0.5 if so, or else near 0.

    The means and the variances come from two heads, or are the halves of one. The gradient of a
    variance or a precision changes its sign where the mean's is large, whatever the sign of that.
    """
    if len(gradients) == 1 and len(gradients[0]) > 1:
        gradients = gradients[0].chunk(2, 1)
    if len(gradients) != 2 or gradients[0].shape != gradients[1].shape:
        return 0.0
    both = torch.stack([own.flatten().float() for own in gradients])
    signs, is_reached = both.sign(), (both != 0).all(0)
    of_sizes = _correlations(signs, both.abs().log().flip(0), is_reached).abs().amax()
    return (of_sizes - _correlations(signs[0], signs[1], is_reached).abs()).nan_to_num(0)
