"""Decomposing damped factors, and applying the result to a gradient.

A decomposition is a list of tensors, the input side's first:

- "inverse": the inverse of each damped factor.
- "eigen": the eigenvectors and eigenvalues of each factor.

Failure policy: a solve that raises or gives a non-finite result is retried in float64. If that
fails too, the caller gets `None` and keeps the decomposition that it has.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.preconditioner.curvature.batching import are_finite, batches_of_alike, joined
from kfac_train.preconditioner.curvature.sides import multiply_left, multiply_right
from kfac_train.preconditioner.layers.layer import Factors, Layer
from kfac_train.preconditioner.settings import Damping, Method

# A factor whose mean eigenvalue is below this has seen only zeros, and is damped as if it were 1.
NEGLIGIBLE = 1e-24
# A nearly dead group would take over its layer's step if it were damped by its own scale alone.
GROUP_SCALE_FLOOR = 0.01


class Problem(NamedTuple):
    layer: Layer
    factors: Factors
    damping: Damping


class Solution(NamedTuple):
    decomposition: list[Tensor] | None
    retried: bool


def decomposition_shapes(layer: Layer, method: Method) -> list[tuple[int, ...]]:
    if method == "inverse":
        return [side.shape for side in layer.sides]
    return [shape for side in layer.sides for shape in (side.shape, side.shape[:-1])]


def diagonal_shifts(problem: Problem, method: Method) -> list[Tensor]:
    """What damping adds to the diagonal of A and of G, for each group."""
    scales = []
    for side, factor in zip(problem.layer.sides, problem.factors):
        means = side.mean_eigenvalues(factor)
        if side.groups > 1:
            means = means.maximum(means.mean() * GROUP_SCALE_FLOOR)
        scales.append(torch.where(means > NEGLIGIBLE, means, 1.0))
    value = problem.damping.value
    if problem.damping.relative:
        return [value * scale for scale in scales]
    if method == "eigen":  # λ joins the products of eigenvalues in `precondition`.
        return [torch.zeros_like(scale) for scale in scales]
    balance = scales[0].sqrt() / scales[1].sqrt()
    return [math.sqrt(value) * balance, math.sqrt(value) / balance]


def solve(problems: Sequence[Problem], method: Method) -> list[Solution]:
    """Decompose each problem, with one host synchronisation for all unless some fail."""
    factors = [factor for problem in problems for factor in problem.factors]
    shifts = [shift for problem in problems for shift in diagonal_shifts(problem, method)]
    parts: dict[int, list[Tensor] | None] = {}
    for batch in batches_of_alike(range(len(factors)), lambda i: [factors[i]]):
        results = _attempt([factors[i] for i in batch], [shifts[i] for i in batch], method)
        parts.update(zip(batch, results))
    failed = _failures(parts)
    for i in failed:
        factor = factors[i]
        # Rounding can leave a factor indefinite by about this much, which float64 cannot undo.
        rounding = factor.diagonal(dim1=-2, dim2=-1).sum((1, 2)) * torch.finfo(factor.dtype).eps
        shift = shifts[i].maximum(rounding) if method == "inverse" else shifts[i]
        [result] = _attempt([factor.double()], [shift.double()], method)
        parts[i] = result and [tensor.to(factor.dtype) for tensor in result]
    parts.update(dict.fromkeys(_failures({i: parts[i] for i in failed})))
    solutions = []
    for i in range(0, len(factors), 2):
        inputs, outputs = parts[i], parts[i + 1]
        retried = i in failed or i + 1 in failed
        solutions.append(Solution(inputs + outputs if inputs and outputs else None, retried))
    return solutions


def _failures(parts: dict[int, list[Tensor] | None]) -> list[int]:
    owners = [i for i, part in parts.items() for _ in part or ()]
    finite = are_finite([tensor for part in parts.values() for tensor in part or ()]).tolist()
    spoilt = {i for i, good in zip(owners, finite) if not good}
    return [i for i, part in parts.items() if not part or i in spoilt]


def _attempt(
    factors: list[Tensor], shifts: list[Tensor], method: Method
) -> list[list[Tensor] | None]:
    """Decompose factors of one shape. A matrix that cannot be solved gives `nan`."""
    matrices, shift = torch.stack(factors), torch.stack(shifts)[:, :, None, None]
    try:
        results = _invert(matrices, shift) if method == "inverse" else _eigen(matrices, shift)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return [None] * len(factors)
    return [[result[i].contiguous() for result in results] for i in range(len(factors))]


def _invert(matrices: Tensor, shift: Tensor) -> list[Tensor]:
    matrices.diagonal(dim1=-2, dim2=-1).add_(shift)
    if matrices.shape[-1] == 1:
        return [matrices.reciprocal()]
    root, info = torch.linalg.cholesky_ex(matrices)
    root.diagonal(dim1=-2, dim2=-1).masked_fill_((info != 0)[..., None], math.nan)
    # LAPACK's result is column-major and symmetric, so its transpose needs no copy.
    return [torch.cholesky_inverse(root).mT]


def _eigen(matrices: Tensor, shift: Tensor) -> list[Tensor]:
    if matrices.shape[-1] == 1:
        return [torch.ones_like(matrices), matrices[..., 0] + shift]
    values, vectors = torch.linalg.eigh(matrices)
    return [vectors, values.clamp_min(0) + shift]


def precondition(
    gradients: dict[Layer, Tensor], method: Method, damping: Damping
) -> dict[Layer, Tensor]:
    """(G ⊗ A)⁻¹ g with damping, for gradients of shape (groups, outputs, inputs)."""
    operands = {layer: [gradient, *_decomposition(layer)] for layer, gradient in gradients.items()}
    directions: dict[Layer, Tensor] = {}
    for batch in batches_of_alike(operands, operands.__getitem__):
        # Layers of one shape are to the maths what the groups of one layer are.
        gradient, *decomposition = map(joined, zip(*(operands[layer] for layer in batch)))
        result = _multiply(batch[0], gradient, decomposition, method, damping)
        directions.update(zip(batch, result.contiguous().chunk(len(batch))))
    return directions


def _decomposition(layer: Layer) -> list[Tensor]:
    """The layer's, cut down to the columns that a sparse gradient has."""
    assert layer.decomposition is not None
    if (columns := layer.sparse_columns()) is None:
        return layer.decomposition
    half = len(layer.decomposition) // 2
    inputs, outputs = layer.decomposition[:half], layer.decomposition[half:]
    return [tensor[:, columns] for tensor in inputs] + outputs


def _multiply(
    layer: Layer, gradient: Tensor, decomposition: list[Tensor], method: Method, damping: Damping
) -> Tensor:
    """G⁻¹ g A⁻¹."""
    half = len(decomposition) // 2
    inputs, outputs = decomposition[:half], decomposition[half:]
    _, height, width = gradient.shape
    extra_columns, extra_rows = (side.padded_dim - side.dim for side in layer.sides)
    if extra_columns or extra_rows:
        gradient = F.pad(gradient, (0, extra_columns, 0, extra_rows))
    if method == "inverse":
        result = multiply_left(outputs[0], multiply_right(gradient, inputs[0]))
    else:
        curvature = outputs[1].flatten(1)[:, :, None] * inputs[1].flatten(1)[:, None]
        if not damping.relative:
            curvature += damping.value
        rotated = multiply_left(outputs[0].mT, multiply_right(gradient, inputs[0])) / curvature
        result = multiply_left(outputs[0], multiply_right(rotated, inputs[0].mT))
    return result[:, :height, :width] if extra_columns or extra_rows else result
