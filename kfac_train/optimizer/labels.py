"""Each example's label, read from the gradient at a classifier's output.

A copy of an example has its label. A like input with another label is another example, so such
*conflicts* tell a scarce data set from fresh data whose inputs resemble each other.

A label is a whole number. A class is positive, and 0 stands for none. A negative label is only the
pattern of the gradient's signs. That is fixed under a sigmoid for each output, but may be noise
under other losses, so patterns can agree but never conflict.
"""

import torch
from torch import Tensor

from kfac_train.curvature.capture.logits import CANCELLED, IMBALANCE

# A pattern has the signs of at most this many outputs, so that a float holds it exactly.
PATTERN_SIGNS = 22


def labels_of(grad: Tensor, examples: int, chosen: Tensor) -> Tensor:
    """Of the `chosen` examples.

    Under a softmax or a hinge, a row sums to zero and only its class is negative. A lone logit's
    sign gives its class, unless the rows cancel each other, as under a ranking loss.
    """
    if grad.shape[:-1] != (examples,) or not grad.numel() or grad.device != chosen.device:
        return torch.zeros_like(chosen)
    rows = grad.detach()[chosen].float()
    are_negative = rows < 0
    if grad.shape[1] == 1:
        whole = grad.detach().float()
        is_class = whole.sum().abs() > CANCELLED * torch.linalg.vector_norm(whole)
        return ((1 + are_negative) * (rows != 0) * is_class)[:, 0]
    lowest, classes = rows.min(1)
    is_class = (are_negative.sum(1) == 1) & (rows.sum(1).abs() < -IMBALANCE * lowest)
    signs = are_negative[:, :PATTERN_SIGNS].long()
    patterns = (signs << torch.arange(signs.shape[1], device=signs.device)).sum(1)
    return (1 + classes).where(is_class, -1 - patterns) * rows.any(1)


def agreements(rows: Tensor, columns: Tensor) -> Tensor:
    """For each pair of labels, 1 if they agree, −1 if they conflict, and otherwise 0."""
    conflicts = torch.outer(rows.clamp_min(0), columns.clamp_min(0)).sign_().neg_()
    return torch.where(rows[:, None] == columns, columns.abs().sign_(), conflicts)
