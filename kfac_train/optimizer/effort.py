"""How much work each matrix is worth: from shapes and rows, never from a clock."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from torch import Tensor

from kfac_train.curvature.layers.layer import Layer
from kfac_train.optimizer.polar import NEWTON_SCHULZ_STEPS
from kfac_train.optimizer.roots import rounds_for
from kfac_train.optimizer.stack import DAMPINGS

PERIODS = (10, 20, 40, 80)
FACTOR_DECAY = 0.8
MAX_REFRESH_SHARE = 0.05
# Factors and roots may take this many numbers for each weight. With momentum, that is at most
# twice AdamW's state. A small model may take a fixed number instead.
NUMBERS_PER_WEIGHT = 2.9
NUMBERS_ALWAYS_ALLOWED = 1 << 23
# A refresh may cost as much as this many of the matrices' steps, or a fixed amount.
STEPS_PER_REFRESH = 100
REFRESH_FLOPS_ALWAYS_ALLOWED = 3e10
# A model whose step is smaller keeps all its matrices, whatever the batch.
STEP_FLOPS_ALWAYS_ALLOWED = 1e11
# How much wider than a matrix's other side a block may be, in the order tried.
BLOCK_RATIOS = (float("inf"), 32, 8, 4, 2, 1, 0.5)


def fit_sides(layers: Sequence[Layer], max_factor_dim: int) -> None:
    """The fullest factors that fit. Thin matrices, such as LoRA's, are the first to give way."""
    weights = sum(layer.view_shape.numel() for layer in layers)
    for ratio in BLOCK_RATIOS:
        for layer in layers:
            limits = (min(max_factor_dim, ratio * n) for n in (layer.outputs, layer.inputs))
            layer.fit_sides(*(max(1, int(limit)) for limit in limits))
        numbers = 2 * sum(side.numel for layer in layers for side in layer.sides)
        refresh, step = sum(map(refresh_flops, layers)), sum(map(step_flops, layers))
        fits_memory = numbers <= max(NUMBERS_ALWAYS_ALLOWED, NUMBERS_PER_WEIGHT * weights)
        if fits_memory and refresh <= max(REFRESH_FLOPS_ALWAYS_ALLOWED, STEPS_PER_REFRESH * step):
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


def passes_flops(layer: Layer, rows: float) -> float:
    """Of the forward and the backward pass, were the layer a product."""
    return 6 * rows * layer.view_shape.numel()


def model_flops(rows: Mapping[Layer, float]) -> float:
    """A lookup multiplies nothing."""
    return sum(passes_flops(layer, n) for layer, n in rows.items() if not layer.is_embedding)


def with_few_rows(rows: Mapping[Layer, float]) -> set[Tensor]:
    """The weights whose step costs more than their passes, if the whole model's does.

    Such a step more than doubles the time, which fewer steps do not win back.
    """
    seen = [count for count in rows.values() if count]
    if not seen:
        return set()
    usual = statistics.median(seen)
    rows = {layer: count or usual for layer, count in rows.items()}
    if sum(map(step_flops, rows)) <= max(STEP_FLOPS_ALWAYS_ALLOWED, model_flops(rows)):
        return set()
    excess: dict[Tensor, float] = defaultdict(float)
    for layer, count in rows.items():
        excess[layer.weight] += step_flops(layer) - passes_flops(layer, count)
    return {weight for weight, flops in excess.items() if flops > 0}


def choose_period(layers: Sequence[Layer], rows: Mapping[Layer, float]) -> int:
    """The shortest at which refreshing is a small part of all the work."""
    refresh = sum(map(refresh_flops, layers))
    step = model_flops(rows) + sum(map(step_flops, layers))
    return next((p for p in PERIODS if refresh <= MAX_REFRESH_SHARE * p * step), PERIODS[-1])


def factor_decay(period: int) -> float:
    """The weight of the past in a refresh, so that a long period does not keep old batches."""
    return float(FACTOR_DECAY ** max(1, period / PERIODS[0]))


def is_due(step: int, period: int) -> bool:
    """Curvature changes fastest at the start, so steps 1, 2, 4, ... of the first period count."""
    return step % period == 0 or (step < period and step.bit_count() == 1)
