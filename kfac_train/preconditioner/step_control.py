"""Choosing the length of the preconditioned gradient."""

import math

import torch
from torch import Tensor

from kfac_train.preconditioner.kinds import Embedding
from kfac_train.preconditioner.layer import Layer
from kfac_train.preconditioner.settings import Settings
from kfac_train.preconditioner.solver import stack_scalars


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
    size = settings.at("step_size", step)
    scales = {}
    for layer, direction in directions.items():
        if settings.step_control == "graft":
            length = torch.linalg.vector_norm(gradients[layer])
        else:
            length = _fixed_length(layer, gradients[layer])
        norm = torch.linalg.vector_norm(direction)
        scales[layer] = (size * length / norm).nan_to_num(nan=0.0, posinf=0.0)
    return scales


def _fixed_length(layer: Layer, gradient: Tensor) -> Tensor | float:
    if not isinstance(layer.kind, Embedding):
        return math.sqrt(layer.shorter_side)
    # Each token has weights of its own, which would barely move if thousands shared one step.
    tokens = gradient.any(dim=1).sum()
    return tokens.clamp_min(layer.shorter_side).to(gradient.dtype).sqrt()


def _kl_term(
    layer: Layer, gradient: Tensor, direction: Tensor, rates: dict[Tensor, float]
) -> Tensor:
    """lr² v·g, where a bias may be in a parameter group of its own."""
    products = gradient * direction
    if layer.bias is None:
        return rates[layer.weight] ** 2 * products.sum()
    bias_term = rates.get(layer.bias, 0.0) ** 2 * products[:, :, -1].sum()
    return rates[layer.weight] ** 2 * products[:, :, :-1].sum() + bias_term
