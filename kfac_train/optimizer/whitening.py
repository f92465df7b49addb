"""`KFACOptimizer`'s rule, on stacks shaped (groups, outputs, inputs).

With L = (G + δ)^(-1/4) and R = (A + δ)^(-1/4), for factors with a mean eigenvalue of 1:

    U = L · polar(L · momentum · R) · R

Each neuron's row of U is then divided by its running root mean square, as in NorMuon
(arXiv 2510.05491), which leaves entries of about 1. An embedding's neurons are its tokens. It
skips the polar step, which made it learn more slowly.
"""

import torch
from torch import Tensor

from kfac_train.curvature.factors import (
    Factors,
    Side,
    multiply_left,
    multiply_right,
    pad_matrices,
)
from kfac_train.optimizer.polar import orthogonalise

# A row this far below the matrix's usual size is not raised any further.
ROW_FLOOR = 1e-3


def _norms(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)


def _unit(stack: Tensor) -> Tensor:
    return stack / _norms(stack).clamp_min(torch.finfo(stack.dtype).tiny)


def are_active(gradients: Tensor, is_finite: Tensor) -> Tensor:
    """An idle matrix, such as an expert that no token chose, keeps its state and takes no step."""
    return (_norms(gradients) > 0) & is_finite


def advance_momentum(momentum: Tensor, gradients: Tensor, active: Tensor, beta: Tensor) -> Tensor:
    """In place. Returns Nesterov's look ahead."""
    gradients = torch.where(active, gradients, momentum)
    return gradients.lerp_(momentum.lerp_(gradients, 1 - beta), beta)


def whitened_step(
    momentum: Tensor,
    row_moments: Tensor,
    roots: Factors | None,
    active: Tensor,
    beta: Tensor,
    dtype: torch.dtype,
    is_embedding: bool,
) -> tuple[Tensor, Tensor]:
    """U, and the rows' new moments. Products are taken in `dtype`."""
    update = _unit(momentum).to(dtype)
    if roots is not None:
        right, left = roots.inputs.to(dtype), roots.outputs.to(dtype)
        update = multiply_left(left, multiply_right(pad_matrices(update, right, left), right))
    if not is_embedding:
        update = orthogonalise(update, dtype)
    if roots is not None:
        update = multiply_left(left, multiply_right(update, right))
    update = update[:, : momentum.shape[1], : momentum.shape[2]].to(momentum.dtype)

    axis, tiny = 1 if is_embedding else 2, torch.finfo(update.dtype).tiny
    # A row whose gradient is masked stays frozen, though whitening has mixed others into it.
    is_live = torch.linalg.vector_norm(momentum, dim=axis, keepdim=True) > 0
    squares = (
        is_live
        * torch.linalg.vector_norm(update, dim=axis, keepdim=True).square()
        / update.shape[axis]
    )
    mean = squares.mean((1, 2), keepdim=True).clamp_min(tiny)
    row_moments = row_moments.lerp(squares / mean, (1 - beta) * active)
    # Each step adds moments with a mean of 1, so their mean is Adam's bias correction.
    corrected = row_moments / row_moments.mean((1, 2), keepdim=True).clamp_min(tiny)
    return update * (
        (active & is_live) * mean.rsqrt() / (corrected.sqrt() + ROW_FLOOR)
    ), row_moments


def blend_factors(
    sides: tuple[Side, Side],
    factors: Factors,
    sums: Factors,
    gradients: Tensor,
    active: Tensor,
    decay: float,
) -> None:
    """Fold one batch into the running factors, each scaled to a mean eigenvalue of 1.

    So no scale of the loss reaches them. A matrix that has no rows takes its factors from its
    own gradient, as Shampoo does (Gupta et al., 2018).
    """
    means = [side.mean_eigenvalues(factor) for side, factor in zip(sides, sums)]
    tiny = torch.finfo(gradients.dtype).tiny
    stacked = torch.stack(means)
    has_rows = ((stacked > tiny) & stacked.isfinite()).all(0).view(-1, 1, 1, 1)
    active, gradients = active[..., None], _unit(gradients)
    for side, factor, of_rows, rows in zip(sides, factors, sums, (gradients, gradients.mT)):
        fresh = torch.zeros_like(factor)
        side.add_outer_products(fresh, rows)
        fresh = torch.where(has_rows, of_rows, fresh)
        fresh /= side.mean_eigenvalues(fresh).view(-1, 1, 1, 1)
        is_first = side.mean_eigenvalues(factor).view(-1, 1, 1, 1) == 0
        torch.where(
            active, fresh.lerp_(factor, (~is_first).to(factor.dtype) * decay), factor, out=factor
        )
