"""How large the factors are and how often they are refreshed: from shapes, never from a clock."""

from collections.abc import Sequence

from kfac_train.preconditioner.curvature.polar import NEWTON_SCHULZ_STEPS
from kfac_train.preconditioner.curvature.roots import rounds_for
from kfac_train.preconditioner.layers.layer import Layer
from kfac_train.preconditioner.whitened.stack import DAMPINGS

PERIODS = (10, 20, 40, 80)
MAX_REFRESH_SHARE = 0.25
# Factors and roots may take this many numbers for each weight. With momentum, that is at most
# twice AdamW's state. A small model may take a fixed number instead.
NUMBERS_PER_WEIGHT = 2.9
NUMBERS_ALWAYS_ALLOWED = 1 << 23
# How much wider than a matrix's other side a block may be, in the order tried.
BLOCK_RATIOS = (float("inf"), 8, 4, 2, 1, 0.5)


def fit_sides(layers: Sequence[Layer], max_factor_dim: int) -> None:
    """The fullest factors that fit. Thin matrices, such as LoRA's, are the first to give way."""
    weights = sum(layer.view_shape.numel() for layer in layers)
    for ratio in BLOCK_RATIOS:
        for layer in layers:
            limits = (min(max_factor_dim, ratio * n) for n in (layer.outputs, layer.inputs))
            layer.fit_sides(*(max(1, int(limit)) for limit in limits))
        numbers = 2 * sum(side.numel for layer in layers for side in layer.sides)
        if numbers <= max(NUMBERS_ALWAYS_ALLOWED, NUMBERS_PER_WEIGHT * weights):
            return


def step_flops(layer: Layer) -> int:
    """Of the whitening and the orthogonalisation."""
    short = 0 if layer.is_embedding else min(layer.outputs, layer.inputs)
    per_weight = 4 * NEWTON_SCHULZ_STEPS * short + 4 * sum(side.block_size for side in layer.sides)
    return layer.view_shape.numel() * per_weight + 2 * NEWTON_SCHULZ_STEPS * layer.groups * short**3


def refresh_flops(layer: Layer) -> int:
    return sum(
        8 * side.numel * side.block_size * (len(rounds_for(side.dim, damping, layer.dtype)) - 1)
        for side, damping in zip(layer.sides, DAMPINGS)
    )


def model_flops(layer: Layer, rows: float) -> float:
    """Of both passes. A lookup multiplies nothing."""
    return 0 if layer.is_embedding else 6 * rows * layer.view_shape.numel()


def choose_period(layers: Sequence[Layer], passes_flops: float) -> int:
    """The shortest at which refreshing is a small part of all the work."""
    refresh, step = sum(map(refresh_flops, layers)), passes_flops + sum(map(step_flops, layers))
    return next((p for p in PERIODS if refresh <= MAX_REFRESH_SHARE * p * step), PERIODS[-1])


def is_due(step: int, period: int) -> bool:
    """Curvature changes fastest at the start, so steps 1, 2, 4, ... of the first period count."""
    return step % period == 0 or (step < period and step.bit_count() == 1)
