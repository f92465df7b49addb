"""A refresh, in which a batch's statistics go into the factors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kfac_train.curvature.capture.statistics import Statistics
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.stacks import stacked_sums
from kfac_train.optimizer.factors import Tensors
from kfac_train.optimizer.matrices import Piece
from kfac_train.optimizer.rules.matrix import to_unit_norm
from kfac_train.optimizer.stacks import WeightStack

FACTOR_DECAY = 0.5


def hand_out_probes(
    stack: WeightStack, factors: Tensor, statistics: Mapping[Layer, Statistics]
) -> None:
    """Give the hooks what they need to sketch the low-rank factors of the coming batch."""
    for number, piece in enumerate(stack.pieces):
        own = [statistics[member.layers[number]] for member in stack.members]
        for side, axis in enumerate(piece.axes):
            probe = piece.rule.factor_on(axis).probe(piece.factors[axis].read(factors))
            for target, part in zip(own, () if probe is None else probe.chunk(len(own))):
                target.probes[side] = part


def refresh_factors(
    piece: Piece,
    statistics: Sequence[Statistics],
    factors: Tensor,
    gradient: Tensor,
    is_active: Tensor,
    is_head: Tensor,
) -> Tensor:
    """Updates `factors` in place. Returns tr(A) · tr(G) for each matrix, or 0 without samples.

    `is_head` is 1 for each weight that gives the model's output.

    A matrix that no hook has seen takes its factors from its own gradient, as in Shampoo (Gupta et
    al., 2018).
    """
    if not piece.factors:
        return factors.new_zeros(len(gradient))
    layer, rule = statistics[0].layer, piece.rule
    is_seen = all(own.packed is not None and own.samples_offered for own in statistics)
    *sums, samples = (part.to(factors.device) for part in stacked_sums(statistics))
    traces = torch.stack([side.traces(own) for side, own in zip(layer.sides, sums)])
    has_samples = ((traces > torch.finfo(traces.dtype).tiny) & traces.isfinite()).all(0)
    for index, axis in enumerate(piece.axes):
        factor, packing, batch = rule.factor_on(axis), piece.factors[axis], sums[index]
        probe = None
        if statistics[0].probes[index] is not None:
            probe = torch.cat([own.probes[index] for own in statistics]).to(factors.device)  # type: ignore[misc]
        if not is_seen:
            vectors = to_unit_norm(gradient.to(factors.dtype, copy=True))
            of_gradient = torch.zeros_like(batch)
            layer.sides[index].add_outer_products(
                of_gradient, vectors if axis == 2 else vectors.mT, probe=probe
            )
            batch = torch.where(has_samples.view(-1, 1, 1, 1), batch, of_gradient)
        new = factor.refreshed(packing.read(factors), batch, probe, FACTOR_DECAY, gradient.dtype)
        if axis == piece.axes[1] and "root" in new and not layer.is_embedding:
            # A head's G is the covariance of the model's errors. Whitening by it would turn the
            # step away from the largest errors.
            new["root"] = new["root"] * (1 - is_head).repeat_interleave(layer.groups).view(-1, 1, 1)
        is_sound = sum(value.sum((1, 2), keepdim=True) for value in new.values()).isfinite()  # type: ignore[union-attr]
        packing.write(factors, new, is_active & is_sound)
    return torch.where(has_samples, traces[0] / samples.clamp_min(1e-30) * traces[1], 0)


def alignment(piece: Piece, states: dict[int, Tensors], direction: Tensor) -> Tensor:
    """tr(Uᵀ G U A) for factors with a mean eigenvalue of 1, over that of a random direction."""
    rows, columns = (piece.rule.factor_on(a).multiply(states[a], direction, a) for a in (1, 2))
    products = rows.mul_(columns).sum(2).to(states[1]["factor"].dtype)
    return products.sum(1).clamp_min(0) / direction[0].numel()
