"""The few numbers about each matrix from which its step is sized.

They are measured at refreshes, and are used from the next step on. So no direction has to be kept
while the others are computed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature.factors import cosine_basis
from kfac_train.optimizer.rules.matrix import squares_along, to_unit_norm
from kfac_train.optimizer.tensors import working_dtype

SCALES = "scales"
POWER_ITERATIONS = 4
# The weights of the past in two running averages.
SENSITIVITY_DECAY, PERSISTENCE_DECAY = 0.3, 0.6
# The first gradients of any run agree, which says nothing about the length of the steps.
PERSISTENCE_START = 20


class Scales(NamedTuple):
    """Each has a value for each weight. Zeros mean that nothing has been measured."""

    # The root mean square of the weight when it was first seen.
    first_rms: Tensor
    # The root mean square of a random matrix with the top singular value that it had then.
    spectral_size: Tensor
    # The squared movement of the model's output under a step of length 1.
    sensitivity: Tensor
    # The cosine between the gradient and the momentum of the earlier steps.
    persistence: Tensor
    # The variance of the model's output, which is the same for all weights.
    output_variance: Tensor


SCALE_COUNT = len(Scales._fields)


def sizes_of(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The mean square of each matrix, and its spectral size, by power iteration."""
    count, rows, columns = matrices.shape
    squares = squares_along(matrices, 1).to(working_dtype(matrices.dtype)).mean((1, 2)) / columns
    vectors = cosine_basis(columns, min(columns, 16), squares).T.to(matrices.dtype)
    vectors = vectors.repeat(count, 1, 1)
    for _ in range(POWER_ITERATIONS):
        vectors = matrices.bmm(vectors.mT).mT.bmm(matrices)
        norms = torch.linalg.vector_norm(vectors, dim=2, keepdim=True).clamp_min(1e-30)
        vectors = vectors / norms
    top = norms.amax((1, 2)).to(squares.dtype).sqrt()
    return squares, top / (math.sqrt(rows) + math.sqrt(columns))


def persistence_of(look_ahead: Tensor, gradient: Tensor, beta: float, step: int) -> Tensor:
    """Nesterov's look-ahead is (1 − β²) times the gradient, and β² times the earlier momentum."""
    if step < PERSISTENCE_START:
        return gradient.new_zeros(len(gradient), dtype=working_dtype(gradient.dtype))
    earlier = to_unit_norm(look_ahead.sub(gradient, alpha=1 - beta**2))
    products = earlier.mul_(to_unit_norm(gradient.clone())).sum(2)
    return products.to(working_dtype(products.dtype)).sum(1)


def updated(old: Tensor, measured: Tensor, output: Tensor, skip: Tensor) -> Tensor:
    """The scales of some weights after a refresh, shaped (weights, SCALE_COUNT) as `old` is.

    Args:
        measured: For each weight and each of its matrices, the mean square, the spectral size,
            tr(Uᵀ G U A) and the persistence. It is (weights, matrices, 4).
        output: The squared gradient at the model's output, and that times the output's variance.
    """
    before = Scales(*old.unbind(1))
    squares, spectral_size, _, persistence = measured.mean(1).unbind(1)
    # G is divided by the squared gradient at the output, so the scale of the loss cancels.
    energy, weighted_variance = output
    sensitivity = (measured[..., 2].sum(1) / energy).where(energy > 0, 0)
    is_known = before.spectral_size > 0
    new = Scales(
        before.first_rms.where(is_known, squares.sqrt()),
        before.spectral_size.where(is_known, spectral_size),
        sensitivity.lerp(before.sensitivity, SENSITIVITY_DECAY).where(is_known, sensitivity),
        persistence.lerp(before.persistence, PERSISTENCE_DECAY),
        (weighted_variance / energy).where(energy > 0, 0).expand_as(squares),
    )
    stacked = torch.stack(list(new), 1)
    return stacked.where(stacked.isfinite().all(1, keepdim=True) & (skip == 0), old)
