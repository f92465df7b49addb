"""Whether a model predicts its own variance beside its mean, as under a Gaussian likelihood."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _correlations(x: Tensor, y: Tensor) -> Tensor:
    x, y = (own - own.mean(-1, keepdim=True) for own in (x, y))
    return (x * y).sum(-1) * (x.square().sum(-1) * y.square().sum(-1)).rsqrt()


def evidence_of_variances(gradients: Sequence[Tensor]) -> Tensor | None:
    """From samples of the gradients at a pass's heads. It is about 0.5 if so, or else near 0.

    The means and the variances come from two heads, or are the halves of one. A variance's gradient
    is negative just where the mean's is large, whatever the sign of that one.
    """
    if len(gradients) == 1 and len(gradients[0]) > 1:
        gradients = gradients[0].chunk(2, 1)
    if len(gradients) != 2 or gradients[0].shape != gradients[1].shape:
        return None
    both = torch.stack([own.flatten().float() for own in gradients])
    signs = both.sign()
    of_sizes = _correlations(signs, both.abs().log().flip(0)).amin()
    return (-of_sizes - _correlations(*signs).abs()).nan_to_num(0)
