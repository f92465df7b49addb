"""Choosing the length of the preconditioned gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.preconditioner.curvature.batching import stack_scalars
from kfac_train.preconditioner.layers.kinds import Embedding
from kfac_train.preconditioner.layers.layer import Layer
from kfac_train.preconditioner.settings import Settings


def step_scales(
    settings: Settings,
    step: int,
    gradients: dict[Layer, Tensor],
    directions: dict[Layer, Tensor],
    rates: dict[Tensor, float],
) -> dict[Layer, Tensor]:
    """The number to multiply each layer's direction by. All stay on the device."""
    if settings.step_control == "none":
        return {layer: direction.new_ones(()) for layer, direction in directions.items()}
    if settings.step_control == "kl":
        change = stack_scalars(
            [_kl_term(layer, gradients[layer], directions[layer], rates) for layer in directions]
        ).sum()
        scale = (settings.at("kl_clip", step) / change.abs()).sqrt().clamp_max(1)
        return {layer: scale.to(direction.device) for layer, direction in directions.items()}
    if not directions:
        return {}
    norms = torch._foreach_norm(list(directions.values()))
    if settings.step_control == "graft":
        torch._foreach_div_(norms, torch._foreach_norm([gradients[layer] for layer in directions]))
    else:
        _divide_by_fixed_lengths(norms, [(layer, gradients[layer]) for layer in directions])
    scales = (settings.at("step_size", step) / stack_scalars(norms)).nan_to_num(nan=0.0, posinf=0.0)
    return {layer: scale.to(norm) for layer, scale, norm in zip(directions, scales, norms)}


def _divide_by_fixed_lengths(norms: Sequence[Tensor], layers: list[tuple[Layer, Tensor]]) -> None:
    torch._foreach_div_(list(norms), [math.sqrt(layer.shorter_side) for layer, _ in layers])
    for norm, (layer, gradient) in zip(norms, layers):
        if isinstance(layer.kind, Embedding):
            # Each token has weights of its own, which would barely move if thousands shared a step.
            tokens = gradient.any(dim=1).sum().to(norm.dtype)
            norm.div_((tokens / layer.shorter_side).clamp_min(1).sqrt())


def _kl_term(
    layer: Layer, gradient: Tensor, direction: Tensor, rates: dict[Tensor, float]
) -> Tensor:
    """lr² v·g, where a bias may be in a parameter group of its own."""
    products = gradient * direction
    if layer.bias is None:
        return rates[layer.weight] ** 2 * products.sum()
    bias_term = rates.get(layer.bias, 0.0) ** 2 * products[:, :, -1].sum()
    return rates[layer.weight] ** 2 * products[:, :, :-1].sum() + bias_term
