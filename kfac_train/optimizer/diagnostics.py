"""The angles, conditions and lengths of a step, for `KFACOptimizer.diagnostics()`."""

from torch import Tensor

from kfac_train.curvature.diagnostics import measure_layer
from kfac_train.optimizer.factors import DAMPING, Tensors
from kfac_train.optimizer.matrices import FACTORS
from kfac_train.optimizer.stacks import WeightStack


def diagnose(
    stack: WeightStack, tensors: Tensors, directions: Tensor, lengths: Tensor
) -> dict[str, float]:
    """For a stack of whole weights. A low-rank factor's condition is that within its basis."""
    found: dict[str, float] = {}
    for index, member in enumerate(stack.members):
        own = slice(index, index + 1)
        for layer, piece in zip(member.layers, stack.pieces):
            gradient, direction = piece.read(tensors["gradient"][own]), piece.read(directions[own])
            factors = []
            for axis in piece.axes if piece.factors else ():
                factor = piece.factors[axis].read(tensors[FACTORS][own])["factor"]
                is_diagonal = factor.shape[1] != factor.shape[2]
                factors.append(factor.mT[..., None] if is_diagonal else factor[:, None])
            shifts = [factor.new_full((len(factor),), DAMPING) for factor in factors]
            if gradient.isfinite().all():
                found |= measure_layer(
                    layer.name, gradient, direction, lengths[index], factors, shifts
                )
    return found
