"""The few numbers about each matrix from which its step is sized.

They are measured at refreshes, and are used from the next step on. So no direction has to be kept
while the others are computed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kfac_train.curvature import batching
from kfac_train.curvature.factors import cosine_basis
from kfac_train.optimizer.outputs import Output
from kfac_train.optimizer.tensors import to_unit_norm, working_dtype

SCALES = "scales"
POWER_ITERATIONS = 4
# The weights of the past in three running averages.
SENSITIVITY_DECAY, PERSISTENCE_DECAY, TARGETS_DECAY = 0.3, 0.6, 0.6
# The first gradients of any run agree, which says nothing about the length of the steps.
PERSISTENCE_START = 20
# A larger matrix's persistence is measured on evenly spaced rows with about this many entries.
PERSISTENCE_ENTRIES = 1 << 18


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
    # 1 if the layer gives the model's output, and otherwise 0.
    is_head: Tensor
    # The last two are the same for all weights. One is the variance of the model's output.
    output_variance: Tensor
    # The other is how many of the output's values the loss reaches in a step.
    targets: Tensor


class Batch(NamedTuple):
    """What a refresh has measured of the whole model."""

    output: Output
    # The samples that the median layer saw. They stand for the targets if the output is unknown.
    samples: Tensor
    # One for each of the optimizer's matrices.
    is_head: Tensor


class Measured(NamedTuple):
    """What a refresh has measured of each weight. The first is a sum over its matrices."""

    # tr(Uᵀ G U A), for its direction U.
    movement: Tensor
    persistence: Tensor
    # These two are zero where `may_lack_sizes` has said that they are not needed.
    mean_square: Tensor
    spectral_size: Tensor


SCALE_COUNT = len(Scales._fields)


def may_lack_sizes(scales: Tensor) -> bool:
    """Only a CPU can tell without a wait. On a card the sizes are measured again, and not used."""
    sizes = Scales(*scales.unbind(1)).spectral_size
    return not (batching.is_on_host(sizes) and bool((sizes > 0).all()))


def sizes_of(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The mean square of each matrix, and its spectral size, by power iteration."""
    count, rows, columns = matrices.shape
    norms = torch.linalg.vector_norm(matrices, dim=2).to(working_dtype(matrices.dtype))
    squares = norms.square().mean(1) / columns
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
    stride = math.ceil(gradient[0].numel() / PERSISTENCE_ENTRIES) | 1
    look_ahead, gradient = look_ahead[:, ::stride], gradient[:, ::stride]
    earlier = to_unit_norm(look_ahead.sub(gradient, alpha=1 - beta**2))
    products = earlier.mul_(to_unit_norm(gradient.clone())).sum(2)
    return products.to(working_dtype(products.dtype)).sum(1)


def _with_sizes(before: Scales, measured: Measured) -> Scales:
    """A weight keeps the first sizes that were measured."""
    is_kept = before.spectral_size > 0
    return before._replace(
        first_rms=before.first_rms.where(is_kept, measured.mean_square.sqrt()),
        # Even a matrix of zeros must count as measured.
        spectral_size=before.spectral_size.where(is_kept, measured.spectral_size.clamp_min(1e-30)),
    )


def updated(old: Tensor, measured: Measured, batch: Batch, is_skipped: Tensor) -> Tensor:
    """The scales of all weights after a refresh, shaped (weights, SCALE_COUNT) as `old` is.

    `is_skipped` is true for each weight that had no gradient, and for all in a skipped step.
    """
    before = _with_sizes(Scales(*old.unbind(1)), measured)
    energy, weighted_variance, magnitude = (own.to(old) for own in batch.output)
    # G is divided by the squared gradient at the output, so the scale of the loss cancels.
    sensitivity = (measured.movement / energy).where(energy > 0, 0)
    # If the gradient were ±c at n values and zero at the rest, this would be n.
    targets = (magnitude / energy.sqrt()).square().where(energy > 0, batch.samples.to(old))

    def averaged(past: Tensor, fresh: Tensor, decay: float) -> Tensor:
        return fresh.lerp(past, decay).where(past > 0, fresh)

    new = before._replace(
        sensitivity=averaged(before.sensitivity, sensitivity, SENSITIVITY_DECAY),
        persistence=measured.persistence.lerp(before.persistence, PERSISTENCE_DECAY),
        is_head=batch.is_head.to(old),
        output_variance=(weighted_variance / energy).where(energy > 0, 0).expand(len(old)),
        targets=averaged(before.targets, targets, TARGETS_DECAY),
    )
    stacked = torch.stack(list(new), 1)
    return stacked.where(stacked.isfinite().all(1, keepdim=True) & ~is_skipped[:, None], old)


def from_version_3(saved: Tensor) -> Tensor:
    """A weight's scales, from those in a state of that version."""
    return saved
