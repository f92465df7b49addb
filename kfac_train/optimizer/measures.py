"""What a refresh measures of a stack of matrices, from their weights, gradients and momentum."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature import batching
from kfac_train.curvature.factors import cosine_basis
from kfac_train.optimizer.tensors import to_unit_norm, working_dtype

POWER_ITERATIONS = 4
# The rank of a matrix is judged by at most this many of its rows. A squared singular value under
# this share of the mean adds no rank.
RANK_ROWS, NEGLIGIBLE = 512, 1e-4
# The first gradients of any run agree, which says nothing about the length of the steps.
FIRST_STEPS = 20
# A larger matrix's persistence is measured on evenly spaced rows with about this many entries.
PERSISTENCE_ENTRIES = 1 << 18
# A scale is free if the gradient's part along the neurons is under this share of what is usual.
RADIAL_SHARE = 1e-3
# With fewer neurons than this, a matrix could pass that test by chance.
MIN_TESTED_NEURONS = 4


def _has_low_rank(matrices: Tensor) -> Tensor:
    """Whether over a third of the singular values are negligible."""
    wide = matrices if matrices.shape[1] <= matrices.shape[2] else matrices.mT
    rows = wide[:, :RANK_ROWS, :: math.ceil(wide.shape[2] / (4 * RANK_ROWS))]
    rows = F.normalize(rows.to(working_dtype(rows.dtype)), dim=2)
    with batching.true_float32():
        cosines = rows.bmm(rows.mT)
        # A row of zeros, as pruning leaves, counts as a row of its own.
        cosines.diagonal(dim1=1, dim2=2).fill_(1 + NEGLIGIBLE)
        identity = torch.eye(cosines.shape[1], dtype=rows.dtype, device=rows.device)
        lower = torch.linalg.cholesky_ex(cosines).L
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    # This is the mean of NEGLIGIBLE / (NEGLIGIBLE + λ) over the eigenvalues λ of the cosines.
    return ~(NEGLIGIBLE * inverse.square().sum(2).mean(1) < 1 / 3)


def mean_squares(matrices: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(matrices, dim=2).to(working_dtype(matrices.dtype))
    return norms.square().mean(1) / matrices.shape[2]  # type: ignore[no-any-return]


def spectral_sizes(matrices: Tensor, squares: Tensor) -> Tensor:
    """They are found by power iteration. `squares` has the matrices' mean squares.

    The spectral size shows training, which adds a few large singular values to a full spectrum.
    An offset of all entries and a low rank have other causes, so neither counts.
    """
    count, rows, columns = matrices.shape
    sizes = squares.sqrt().clamp_min(1e-30)
    has_low_rank = _has_low_rank(matrices := matrices / sizes.view(-1, 1, 1).to(matrices.dtype))
    matrices -= matrices.mean((1, 2), keepdim=True)
    vectors = cosine_basis(columns, min(columns, 16), squares).T.to(matrices.dtype)
    vectors = vectors.repeat(count, 1, 1)
    for _ in range(POWER_ITERATIONS):
        vectors = matrices.bmm(vectors.mT).mT.bmm(matrices)
        norms = torch.linalg.vector_norm(vectors, dim=2, keepdim=True).clamp_min(1e-30)
        vectors = vectors / norms
    peaks = norms.amax((1, 2)).to(squares.dtype).sqrt() / (math.sqrt(rows) + math.sqrt(columns))
    return sizes * peaks.masked_fill(has_low_rank, 1)


def are_scale_free(weights: Tensor, gradient: Tensor, neuron_axis: int) -> Tensor:
    """If the loss does not depend on a neuron's norm, its gradient is at right angles to it."""
    if weights.shape[neuron_axis] < MIN_TESTED_NEURONS:
        return weights.new_zeros(len(weights), dtype=torch.bool)
    dtype, across = working_dtype(weights.dtype), 3 - neuron_axis
    weights, gradient = (to_unit_norm(x.to(dtype, copy=True)) for x in (weights, gradient))
    radial = torch.linalg.vecdot(weights, gradient, dim=across).square().sum(1)
    by_chance = (weights.square_().sum(across) * gradient.square_().mean(across)).sum(1)
    return radial < RADIAL_SHARE * by_chance


def radial_shares(weights: Tensor, gradient: Tensor, norms: Tensor) -> Tensor:
    """`norms` has the products of the two's root mean squares."""
    slopes = torch.linalg.vecdot(weights, gradient).to(norms.dtype).sum(1)
    return (slopes / norms).square().nan_to_num(0, 0) / weights[0].numel()


def persistence_of(look_ahead: Tensor, gradient: Tensor, beta: Tensor, step: int) -> Tensor:
    """Nesterov's look-ahead is (1 − β²) times the gradient, and β² times the earlier momentum."""
    if step < FIRST_STEPS:
        return gradient.new_zeros(len(gradient), dtype=working_dtype(gradient.dtype))
    stride = math.ceil(gradient[0].numel() / PERSISTENCE_ENTRIES) | 1
    look_ahead, gradient = look_ahead[:, ::stride], gradient[:, ::stride]
    earlier = to_unit_norm(look_ahead.addcmul(gradient, beta.square() - 1))
    products = earlier.mul_(to_unit_norm(gradient.clone())).sum(2)
    return products.to(working_dtype(products.dtype)).sum(1)
