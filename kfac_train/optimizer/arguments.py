"""Checks of what `KFACOptimizer` is given."""

import math
from numbers import Integral
from typing import Any

from torch import Tensor, nn


def split_model_and_parameters(first: Any, params: Any) -> tuple[nn.Module | None, Any]:
    """The first argument is a model or parameters. Frameworks may pass only `params=`."""
    if isinstance(first, nn.Module):
        return first, first.parameters() if params is None else params
    if (first is None) == (params is None):
        raise TypeError("KFACOptimizer takes a model, or parameters, or a model and params=")
    return None, params if first is None else first


def check_counts(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
            raise ValueError(f"{name} must be an integer from 1 up, not {value!r}")


def check_group(group: dict[str, Any]) -> None:
    for option in ("maximize", "amsgrad", "differentiable"):
        if group.get(option):
            raise ValueError(f"KFACOptimizer has no {option} option, so it must be False")
    for name in ("lr", "weight_decay", "eps", "step_scale"):
        value = group[name]
        if isinstance(value, Tensor) or (value is None and name == "weight_decay"):
            continue
        # YAML reads 3e-4 as text.
        if value is None or isinstance(value, str) or not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a number from 0 up, not {value!r}")
    if len(betas := group["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers, each at least 0 and below 1, not {betas!r}")
