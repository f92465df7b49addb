"""Decomposes stacks of damped factors, and applies the result to stacks of gradients.

A stack's first axis runs over its layers' groups. The decomposition of A or G is a list of tensors:

- "inverse": the inverse of each damped factor.
- "eigen": the eigenvectors and eigenvalues of each factor.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.curvature import batching
from kfac_train.curvature.factors import (
    Side,
    multiply_left,
    multiply_right,
    pad_matrices,
)
from kfac_train.preconditioner.settings import Method

# A factor whose mean eigenvalue is below this has seen only zeros, and is damped as if it were 1.
NEGLIGIBLE = 1e-24
# A nearly dead group would take over its layer's step if it were damped by its own scale alone.
GROUP_SCALE_FLOOR = 0.01


def decomposition_shapes(sides: Sequence[Side], method: Method) -> list[tuple[int, ...]]:
    """The shapes of one layer's decomposition: those for A, and then those for G."""
    if method == "inverse":
        return [side.shape for side in sides]
    return [shape for side in sides for shape in (side.shape, side.shape[:-1])]


def diagonal_shifts(
    sides: Sequence[Side],
    factors: Sequence[Tensor],
    damping: Tensor,
    relative: bool,
    method: Method,
) -> list[Tensor]:
    """What each layer's damping adds to the diagonal of A and of G, for each group."""
    scales = []
    for side, factor in zip(sides, factors):
        means = side.mean_eigenvalues(factor).view(-1, side.groups)
        if side.groups > 1:
            means = means.maximum(means.mean(1, keepdim=True) * GROUP_SCALE_FLOOR)
        scales.append(torch.where(means > NEGLIGIBLE, means, 1.0))
    if relative:
        shifts = [damping[:, None] * scale for scale in scales]
    elif method == "eigen":  # λ joins the products of eigenvalues in `precondition`.
        shifts = [torch.zeros_like(scale) for scale in scales]
    else:
        root, balance = damping[:, None].sqrt(), scales[0].sqrt() / scales[1].sqrt()
        shifts = [root * balance, root / balance]
    return [shift.flatten() for shift in shifts]


def decompose(factor: Tensor, shift: Tensor, method: Method) -> list[Tensor]:
    """Decompose a stack's A or G. A matrix that cannot be decomposed gives `nan`."""
    shift = shift[:, None, None]
    try:
        with batching.true_float32():
            return _invert(factor, shift) if method == "inverse" else _eigen(factor, shift)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        shapes = [factor.shape] if method == "inverse" else [factor.shape, factor.shape[:-1]]
        return [factor.new_full(shape, math.nan) for shape in shapes]


def decompose_in_float64(factor: Tensor, shift: Tensor, method: Method) -> list[Tensor]:
    """Decompose in float64, after `decompose` has failed."""
    if method == "inverse":
        # Rounding can leave a factor indefinite by about this much, which float64 cannot undo.
        rounding = factor.diagonal(dim1=-2, dim2=-1).sum((1, 2)) * torch.finfo(factor.dtype).eps
        shift = shift.maximum(rounding)
    return [part.to(factor.dtype) for part in decompose(factor.double(), shift.double(), method)]


def are_solved(parts: Sequence[Tensor], layers: int) -> Tensor:
    """For each layer, whether one side's decomposition is finite."""
    return torch.stack([part.reshape(layers, -1).sum(1) for part in parts]).isfinite().all(0)


def _invert(factor: Tensor, shift: Tensor) -> list[Tensor]:
    damped = factor.clone()
    damped.diagonal(dim1=-2, dim2=-1).add_(shift)
    size = factor.shape[-1]
    if size == 1:
        return [damped.reciprocal_()]
    root, info = torch.linalg.cholesky_ex(damped)
    root.diagonal(dim1=-2, dim2=-1).masked_fill_((info != 0)[..., None], math.nan)
    if batching.is_on_host(root):  # This is three times faster, but would wait for a GPU.
        # The result is symmetric and column-major, so `.mT` is contiguous.
        return [torch.cholesky_inverse(root).mT]
    identity = torch.eye(size, dtype=factor.dtype, device=factor.device)
    half = torch.linalg.solve_triangular(root, identity, upper=False)
    inverse = half.mT @ half
    # Only a triangle is sent to other ranks, and a product need not be symmetric to the last bit.
    return [inverse.add(inverse.mT).mul_(0.5).contiguous()]


def _eigen(factor: Tensor, shift: Tensor) -> list[Tensor]:
    if factor.shape[-1] == 1:
        return [torch.ones_like(factor), factor[..., 0] + shift]
    values, vectors = torch.linalg.eigh(factor)
    return [vectors.contiguous(), values.clamp_min(0) + shift]


def precondition(
    gradients: Tensor, decomposition: Sequence[Tensor], damping: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """G⁻¹ g A⁻¹ for gradients shaped (groups, outputs, inputs), with products in `dtype`.

    `damping` is the absolute λ that "eigen" adds to the products of eigenvalues, if any.
    """
    half = len(decomposition) // 2
    inputs, outputs = decomposition[0].to(dtype), decomposition[half].to(dtype)
    _, height, width = gradients.shape
    padded = pad_matrices(gradients.to(dtype), inputs, outputs)
    if half == 1:
        result = multiply_left(outputs, multiply_right(padded, inputs))
    else:
        curvature = decomposition[3].flatten(1)[:, :, None] * decomposition[1].flatten(1)[:, None]
        if damping is not None:
            curvature += damping
        rotated = multiply_left(outputs.mT, multiply_right(padded, inputs)) / curvature
        result = multiply_left(outputs, multiply_right(rotated, inputs.mT))
    return result[:, :height, :width].to(gradients.dtype)
