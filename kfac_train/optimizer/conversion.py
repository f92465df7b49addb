"""Bringing saved factors into another form: another rank, another width, or an older release's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.curvature.factors import cosine_basis
from kfac_train.optimizer.factors import DenseFactor, Factor, LowRankFactor, Tensors
from kfac_train.optimizer.matrices import FACTORS, MOMENTS, MatrixWeight, Packing
from kfac_train.optimizer.tensors import is_sharded, local

# From (B, size, columns) to a factor's product with it.
Multiply = Callable[[Tensor], Tensor]
SUBSPACE_ROUNDS = 16
COLUMNS_AT_ONCE = 1024


def blank_packed(matrix: MatrixWeight, like: Tensor) -> dict[str, Tensor]:
    return {name: like.new_zeros(matrix.packed_shape(name)) for name in (FACTORS, MOMENTS)}


def with_columns(packed: Any, columns: int) -> Tensor:
    """Cut, or padded with zeros. They are sharded by rows, so this needs no other rank."""
    part = F.pad(local(packed), (0, columns - packed.shape[1]))
    if not is_sharded(packed):
        return part
    shape, mesh = torch.Size([len(packed), columns]), packed.device_mesh
    return type(packed).from_local(part, mesh, packed.placements, shape=shape, stride=(columns, 1))


def unpadded(saved: Any, columns: int) -> Any:
    """A packed tensor without the zeros that `saving.exported` may have added."""
    is_wider = isinstance(saved, Tensor) and saved.ndim == 2 and saved.shape[1] > columns
    return (
        with_columns(saved, columns) if is_wider and not local(saved)[:, columns:].any() else saved
    )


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
    # A factor of zeros was never measured. A low-rank one's sums end in the row of ones.
    measured = sums[:, :, :-1] if isinstance(factor, LowRankFactor) else sums
    was_known = measured.flatten(1).any(1)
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
