"""Decomposing damped factors, and applying the result to a gradient.

A decomposition is a list of tensors, the input side's first:

- "inverse": the inverse of each damped factor.
- "eigen": the eigenvectors and eigenvalues of each factor.

Failure policy: a solve that raises or gives a non-finite result is retried in float64. If that
fails too, the caller gets `None` and keeps the decomposition that it has.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.preconditioner.layer import Factors, Layer
from kfac_train.preconditioner.settings import Damping, Method
from kfac_train.preconditioner.sides import multiply_left, multiply_right

# A factor whose mean eigenvalue is below this has seen only zeros, and is damped as if it were 1.
NEGLIGIBLE = 1e-24
# A nearly dead group would take over its layer's step if it were damped by its own scale alone.
GROUP_SCALE_FLOOR = 0.01
MAX_BATCH_ELEMENTS = 1 << 26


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
        means = means.maximum(means.mean() * GROUP_SCALE_FLOOR)
        scales.append(torch.where(means > NEGLIGIBLE, means, 1.0))
    value = problem.damping.value
    if problem.damping.relative:
        return [value * scale for scale in scales]
    if method == "eigen":  # λ joins the products of eigenvalues in `precondition`.
        return [torch.zeros_like(scale) for scale in scales]
    balance = scales[0].sqrt() / scales[1].sqrt()
    return [math.sqrt(value) * balance, math.sqrt(value) / balance]


def solve(problems: Sequence[Problem], method: Method, *, batched: bool) -> list[Solution]:
    """Decompose each problem, with one host synchronisation for all unless some fail.

    `batched` solves equal-sized factors in one call. That pays on a GPU. On a CPU it does not,
    and a result's last bits could depend on its neighbours, which would spoil an exact resume.
    """
    factors = [factor for problem in problems for factor in problem.factors]
    shifts = [shift for problem in problems for shift in diagonal_shifts(problem, method)]
    parts: dict[int, list[Tensor] | None] = {}
    for batch in _batches(factors, batched):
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


def _batches(factors: Sequence[Tensor], batched: bool) -> list[list[int]]:
    alike: dict[object, list[int]] = defaultdict(list)
    for i, factor in enumerate(factors):
        alike[(factor.shape, factor.dtype, factor.device) if batched else i].append(i)
    batches = []
    for members in alike.values():
        size = max(1, MAX_BATCH_ELEMENTS // factors[members[0]].numel())
        batches += [members[start : start + size] for start in range(0, len(members), size)]
    return batches


def _failures(parts: dict[int, list[Tensor] | None]) -> list[int]:
    totals = {i: sum(t.mean() for t in part) for i, part in parts.items() if part}
    finite = dict(zip(totals, stack_scalars(list(totals.values())).isfinite().tolist()))
    return [i for i in parts if not finite.get(i)]


def stack_scalars(scalars: Sequence[Tensor | int]) -> Tensor:
    """Scalars that may lie on several devices, as one vector."""
    tensors = [torch.as_tensor(scalar) for scalar in scalars]
    return torch.stack([t.to(tensors[0].device) for t in tensors]) if tensors else torch.empty(0)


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


def precondition(layer: Layer, gradient: Tensor, method: Method, damping: Damping) -> Tensor:
    """(G ⊗ A)⁻¹ g with damping, as G⁻¹ g A⁻¹ on a gradient of shape (groups, outputs, inputs)."""
    assert layer.decomposition is not None
    half = len(layer.decomposition) // 2
    inputs, outputs = layer.decomposition[:half], layer.decomposition[half:]
    if (columns := layer.sparse_columns()) is not None:
        inputs = [tensor[:, columns] for tensor in inputs]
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
    return result[:, :height, :width]
