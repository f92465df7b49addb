"""The length of preconditioned gradients. Stacks are shaped (layers, groups, outputs, inputs)."""

import math

import torch
from torch import Tensor


def _norms(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack, dim=(1, 2, 3))


def _ratios(wanted: Tensor | float, directions: Tensor) -> Tensor:
    """A direction of zeros stays zeros."""
    return (wanted / _norms(directions)).nan_to_num(nan=0.0, posinf=0.0)


def fixed_scales(directions: Tensor, shorter_side: int) -> Tensor:
    """To the norm of an orthogonal matrix."""
    return _ratios(math.sqrt(shorter_side), directions)


def embedding_scales(gradients: Tensor, directions: Tensor, shorter_side: int) -> Tensor:
    """Each token has weights of its own, which would barely move if thousands shared a step."""
    tokens = gradients.any(dim=2).sum((1, 2)).to(directions.dtype)
    return _ratios(tokens.clamp_min(shorter_side).sqrt(), directions)


def graft_scales(gradients: Tensor, directions: Tensor) -> Tensor:
    """To the norm of the raw gradient."""
    return _ratios(_norms(gradients), directions)


def kl_change(
    gradients: Tensor, directions: Tensor, weight_rates: Tensor, bias_rates: Tensor | None
) -> Tensor:
    """Σ lr² v·g, where the last column may be a bias, in a parameter group of its own."""
    columns = (gradients * directions).sum((1, 2))
    if bias_rates is None:
        return columns.sum(1) @ weight_rates.square()
    return columns[:, :-1].sum(1) @ weight_rates.square() + columns[:, -1] @ bias_rates.square()
