"""Parameter groups, split by their rate and by whether they decay."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.arms.options import OptimizerOptions
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.shards import local_part

CONVOLUTIONS = nn.Conv1d | nn.Conv2d | nn.Conv3d


def parameter_groups(
    model: nn.Module, options: OptimizerOptions, apart: Mapping[Tensor, float] | None = None
) -> list[dict[str, Any]]:
    """The trainable parameters. Those in `apart` have the rate given there, and their own groups.

    The logged rate is the first group's, so the groups that have the peak rate come first. A rate
    or a weight decay that is left to the optimizer is left out of the groups.
    """
    apart = apart or {}
    scaled = _input_weights(model) if options.input_lr_scale != 1 else set()
    groups: dict[tuple[bool, bool, bool], dict[str, Any]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            decayed = options.decay_all or parameter.ndim > 1
            scale = options.input_lr_scale if parameter in scaled else 1
            rate = apart.get(parameter, options.lr)
            empty: dict[str, Any] = {"params": []}
            if rate is not None:
                empty["lr"] = float(rate) * scale
            if options.weight_decay is not None or not decayed:
                empty["weight_decay"] = options.weight_decay if decayed else 0.0
            key = parameter in apart, parameter in scaled, decayed
            groups.setdefault(key, empty)["params"].append(parameter)
    if not groups:
        raise UsageError("--model has no trainable parameters")
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def first_convolution(model: nn.Module) -> nn.Module | None:
    """The model's first layer with a matrix, if it is a convolution."""
    layers = (m for m in model.modules() if isinstance(m, CONVOLUTIONS | nn.Linear | nn.Embedding))
    return first if isinstance(first := next(layers, None), CONVOLUTIONS) else None


def _input_weights(model: nn.Module) -> set[Tensor]:
    """An embedding that is tied to the head is no input layer alone."""
    first = first_convolution(model)
    inputs, others = set[Tensor](), set[Tensor]()
    for module in model.modules():
        is_input = module is first or isinstance(module, nn.Embedding)
        (inputs if is_input else others).update(module.parameters(recurse=False))
    return {weight for weight in inputs - others if weight.ndim > 1}


def suits_fused_kernels(weight: Tensor) -> bool:
    """They walk a weight's memory, which must be real numbers without gaps."""
    dense = torch.empty_like(local_part(weight), device="meta")
    return weight.is_floating_point() and dense.stride() == local_part(weight).stride()
