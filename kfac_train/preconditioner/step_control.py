"""Scales for preconditioned gradients, which are shaped (layers, groups, outputs, inputs)."""

import math

import torch
from torch import Tensor


def _norms(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack, dim=(1, 2, 3))


def _ratios(wanted: Tensor | float, directions: Tensor) -> Tensor:
    """The scale that gives each layer the wanted norm. It is zero for an all-zero direction."""
    return (wanted / _norms(directions)).nan_to_num(nan=0.0, posinf=0.0)


def fixed_scales(directions: Tensor, shorter_side: int) -> Tensor:
    """Scale each layer to the norm of an orthogonal matrix of its shape."""
    return _ratios(math.sqrt(shorter_side), directions)


def embedding_scales(gradients: Tensor, directions: Tensor, shorter_side: int) -> Tensor:
    """Like `fixed_scales`, but the norm grows with the number of distinct tokens in the batch.

    Each token has its own weights, which would barely move if thousands shared a fixed norm.
    """
    tokens = gradients.any(dim=2).sum((1, 2)).to(directions.dtype)
    return _ratios(tokens.clamp_min(shorter_side).sqrt(), directions)


def graft_scales(gradients: Tensor, directions: Tensor) -> Tensor:
    """Scale each layer to the norm of its raw gradient."""
    return _ratios(_norms(gradients), directions)


def kl_change(
    gradients: Tensor, directions: Tensor, weight_rates: Tensor, bias_rates: Tensor | None
) -> Tensor:
    """Return Σ lr² v·g. If the last column is a bias, it uses its own learning rates."""
    columns = (gradients * directions).sum((1, 2))
    if bias_rates is None:
        return columns.sum(1) @ weight_rates.square()
    return columns[:, :-1].sum(1) @ weight_rates.square() + columns[:, -1] @ bias_rates.square()
