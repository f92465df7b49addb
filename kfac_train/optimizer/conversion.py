"""Bringing saved factors into another form: another rank, another width, or an older release's."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from kfac_train.curvature.factors import cosine_basis
from kfac_train.optimizer.factors import DenseFactor, Factor, LowRankFactor, Tensors
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight, Packing

# From (B, size, columns) to a factor's product with it.
Multiply = Callable[[Tensor], Tensor]
SUBSPACE_ROUNDS = 4
COLUMNS_AT_ONCE = 1024


def blank_packed(matrix: MatrixWeight, like: Tensor) -> dict[str, Tensor]:
    return {name: like.new_zeros(matrix.packed_shape(name)) for name in (FACTORS, MOMENTS)}


def _unit_vectors(size: int, start: int, count: int, groups: int, like: Tensor) -> Tensor:
    vectors = like.new_zeros(groups, size, min(count, size - start))
    vectors.diagonal(-start, 1, 2).fill_(1)
    return vectors


def _diagonal(multiply: Multiply, size: int, groups: int, like: Tensor) -> Tensor:
    starts = range(0, size, COLUMNS_AT_ONCE)
    parts = (multiply(_unit_vectors(size, s, COLUMNS_AT_ONCE, groups, like)) for s in starts)
    return torch.cat([part.diagonal(-start, 1, 2) for start, part in zip(starts, parts)], 1)


def fit_factor(factor: Factor, packing: Packing, packed: Tensor, multiply: Multiply) -> None:
    """Write the factor that `multiply` applies into a blank packed tensor, as a refresh would."""
    size, groups = factor.size, packing.groups
    blank: Tensors = packing.read(packed[None])
    if isinstance(factor, DenseFactor):
        sums = multiply(_unit_vectors(size, 0, size, groups, packed))[:, None]
        state = factor.refreshed(blank, sums, None, 0.0, packed.dtype)
    elif isinstance(factor, LowRankFactor):
        # Only the trace of the diagonal is read, and every saved factor's equals its size.
        diagonal = packed.new_ones(groups, 1, size)
        state = {"basis": cosine_basis(size, factor.rank, packed).repeat(groups, 1, 1)}
        for _ in range(SUBSPACE_ROUNDS):
            sums = torch.cat([multiply(state["basis"]).mT, diagonal], 1)[:, None]
            state = factor.refreshed(blank, sums, state["basis"], 0.0, packed.dtype)
    else:
        sums = _diagonal(multiply, size, groups, packed)
        state = factor.refreshed(blank, sums, None, 0.0, packed.dtype)
    was_known = multiply(packed.new_ones(groups, size, 1)).abs().sum((1, 2)) > 0
    packing.write(packed[None], state, was_known & state["factor"].isfinite().flatten(1).all(1))


def convert_rung(
    old: MatrixWeight, new: MatrixWeight, packed: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    result = blank_packed(new, packed[FACTORS])
    for before, after in zip(old.pieces, new.pieces):
        neurons = before.moments.views(packed[MOMENTS][None])["neurons"]
        after.moments.views(result[MOMENTS][None])["neurons"].copy_(neurons)
        for axis in before.factors.keys() & after.factors.keys():
            state = before.factors[axis].read(packed[FACTORS][None])
            multiply = partial(before.rule.factor_on(axis).multiply, state, axis=1)
            fit_factor(after.rule.factor_on(axis), after.factors[axis], result[FACTORS], multiply)
    return result
