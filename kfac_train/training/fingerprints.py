"""Telling whether a run's data and starting weights are those that it was stored with."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from kfac_train.runtime.shards import is_sharded

WEIGHTS = "the starting weights"
# Machines draw the same random weights only to within rounding.
ROUNDING = 1e-5


def has_whole_weights(model: nn.Module) -> bool:
    return not any(p.is_meta or is_sharded(p) for p in model.parameters())


def weights_fingerprint(model: nn.Module) -> list[float]:
    """The weights' norm, and two weighted sums of them."""
    weights = [p.detach() for p in model.parameters() if p.is_floating_point()]
    squares, sums = 0.0, [0.0, 0.0]
    for number, weight in enumerate(weights):
        weight = weight.flatten().cpu()
        squares += float(torch.linalg.vector_norm(weight.float())) ** 2
        for side in (0, 1):
            part = weight[side::2].sum(dtype=torch.float64)
            sums[side] += math.cos(number) * float(part)
    return [math.sqrt(squares), *sums]


def _same(before: Any, now: Any) -> bool:
    if isinstance(before, str) and isinstance(now, str):
        return now.startswith(before)  # An older run holds only a fingerprint's sampled part.
    if not isinstance(now, list):
        return bool(before == now)
    tolerance = ROUNDING * now[0]
    return not any(a is not None and abs(a - b) > tolerance for a, b in zip(before[1:], now[1:]))


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A few words on each thing that both know, and that differs."""
    return {
        name: f"{name} changed" + (f" from {before[name]} to {value}" if name != WEIGHTS else "")
        for name, value in now.items()
        if name in before and not _same(before[name], value)
    }
