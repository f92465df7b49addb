"""Parameter groups, split by whether they decay."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.optimizers.options import OptimizerOptions
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.shards import local_part


def parameter_groups(
    model: nn.Module, options: OptimizerOptions, apart: Container[Tensor] = frozenset()
) -> list[dict[str, Any]]:
    """The trainable parameters, with those of `apart` in groups of their own."""
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            decayed = options.decay_all or parameter.ndim > 1
            empty = {"params": [], "weight_decay": options.weight_decay * decayed}
            groups.setdefault((decayed, parameter in apart), empty)["params"].append(parameter)
    if not groups:
        raise UsageError("--model has no trainable parameters")
    return list(groups.values())


def suits_fused_kernels(weight: Tensor) -> bool:
    """They walk a weight's memory, which must be real numbers without gaps."""
    dense = torch.empty_like(local_part(weight), device="meta")
    return weight.is_floating_point() and dense.stride() == local_part(weight).stride()
