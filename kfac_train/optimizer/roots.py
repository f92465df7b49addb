"""Inverse fourth roots of the damped factors.

A CPU takes them from the eigenvalues. On a GPU that would make the host wait, so a coupled Newton
iteration is used, which needs only products.

With M = A / s and X = s^(-1/4), each round takes T = c^(1/4) (5 - c M) / 4, X ← X T and M ← T⁴ M.
M tends to 1, and so X to A^(-1/4), as in Shampoo's solver. The stretch c, above 1 in the early
rounds, lifts small eigenvalues several times faster than the plain iteration does.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.curvature import batching

# Above 3.5, the largest eigenvalue would come so near zero that rounding could ruin it.
_STRETCHES = [1 + 2.5 * 0.8**power for power in range(60)]
# In this many last rounds, no eigenvalue is below 0.01.
WELL_CONDITIONED_ROUNDS = 4


def _after_round(eigenvalue: float) -> float:
    return eigenvalue * ((5 - eigenvalue) / 4) ** 4


@functools.cache
def stretches(lowest: float, tolerance: float) -> tuple[float, ...]:
    """One for each round that eigenvalues from `lowest` to 1 need to come within tolerance of 1."""
    chosen = []
    while lowest < 1 - tolerance:
        lowest, best = max((min(_after_round(c * lowest), _after_round(c)), c) for c in _STRETCHES)
        chosen.append(best)
    return tuple(chosen)


def rounds_for(dim: int, damping: float, dtype: torch.dtype) -> tuple[float, ...]:
    """A factor over `dim` features with a mean eigenvalue of 1 has none much above `dim`."""
    return stretches(damping / (dim + damping), 3 * torch.finfo(dtype).eps ** 0.5)


def inverse_fourth_root(
    factors: Tensor, damping: float, rounds: tuple[float, ...], dtype: torch.dtype
) -> Tensor:
    """(factors + damping)^(-1/4), for positive semi-definite matrices in the last two axes.

    Products are taken in `dtype` once rounding to it can no longer turn an eigenvalue negative.
    """
    size = factors.shape[-1]
    if size == 1:
        return (factors + damping).pow(-0.25)
    identity = torch.eye(size, dtype=factors.dtype, device=factors.device)
    bound = torch.linalg.matrix_norm(factors, keepdim=True) + damping
    rest, root = torch.add(factors, identity, alpha=damping).div_(bound), None
    for number, stretch in enumerate(rounds, 1):
        change = torch.add(identity * (1.25 * stretch**0.25), rest, alpha=-(stretch**1.25) / 4)
        if number > len(rounds) - WELL_CONDITIONED_ROUNDS:
            change, rest = change.to(dtype), rest.to(dtype)
        root = change.to(dtype) if root is None else root @ change.to(dtype)
        if number < len(rounds):
            square = change @ change
            rest = square @ rest @ square
    assert root is not None
    return root * bound.pow(-0.25)


def _by_eigenvalues(factors: Tensor, damping: float) -> Tensor | None:
    """It is `None` if LAPACK fails, as it can where many eigenvalues are equal."""
    try:
        values, vectors = torch.linalg.eigh(factors)
    except torch.linalg.LinAlgError:
        return None
    roots = (vectors * values.clamp_min_(0).add_(damping).pow_(-0.25)[:, None]).bmm(vectors.mT)
    return roots if math.isfinite(roots.sum()) else None


def roots_of(
    damped: Sequence[tuple[Tensor, float]], dims: Sequence[int], dtype: torch.dtype
) -> list[Tensor]:
    """The roots of stacks of factors, each with its damping. Like stacks share their operations.

    Each stack's eigenvalues are at most about its entry of `dims`. A root that the iteration has
    spoilt is replaced by the identity, so every root is bounded.
    """
    factors, alike = [stack for stack, _ in damped], defaultdict(list)
    for index, ((stack, damping), dim) in enumerate(zip(damped, dims)):
        alike[stack.shape[1], damping, rounds_for(dim, damping, stack.dtype)].append(index)
    found: dict[int, Tensor] = {}
    for (size, damping, rounds), members in alike.items():
        joined = torch.cat([factors[index] for index in members])
        roots = _by_eigenvalues(joined, damping) if batching.is_on_host(joined) else None
        if roots is None:
            roots = inverse_fourth_root(joined, damping, rounds, dtype)
            is_sound = roots.abs().amax((1, 2), keepdim=True) <= 2 * damping**-0.25
            roots = roots.where(is_sound, torch.eye(size, dtype=roots.dtype, device=roots.device))
        found.update(zip(members, roots.split([len(factors[index]) for index in members])))
    return [found[index] for index in range(len(factors))]
