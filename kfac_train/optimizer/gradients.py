"""Looking at the whole gradient before a step, with no wait for the device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.curvature.batching import norms_of
from kfac_train.curvature.caller import warn
from kfac_train.optimizer.attachment import Groups
from kfac_train.optimizer.binding import Binding
from kfac_train.optimizer.tensors import local


def is_empty_step(binding: Binding, groups: Groups) -> bool:
    """Whether a first step has no gradients, or only serves to build the state.

    `torch.distributed.checkpoint` builds a state by a step with no batch, at a rate of 0.
    """
    attachment, trained = binding.attachment, binding.layout.group_of
    if any(parameter.grad is not None for parameter in trained):
        has_batch = any(own.samples_offered for own in attachment.statistics.values())
        return not has_batch and not any(group["lr"] for group in groups)
    if trained and any(parameter.grad is not None for parameter in attachment.model.parameters()):
        warn(
            "none of KFACOptimizer's parameters is one that the model trains: make the "
            "optimizer after adding adapters or assigning new weights. Wrappers that flatten "
            "parameters, such as DeepSpeed's, are not supported."
        )
    return True


def screen_gradients(
    binding: Binding, process_group: object, scale: Tensor | None, found_inf: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return whether to skip the step, as 0 or 1, and the gradient's root mean square.

    `scale` and `found_inf` come from a `GradScaler`. The gradients are divided by `scale` in place.
    """
    layout = binding.layout
    grads = [local(grad) for parameter in layout.group_of if (grad := parameter.grad) is not None]
    if scale is not None:
        _unscale(grads, scale)
    squares = norms_of(grads).to(layout.device, layout.dtype).square().sum()
    if not binding.knows_ranks:
        binding.meet_ranks(process_group, squares)
    if layout.is_sharded and (ranks := binding.ranks):  # Each rank has seen only its own shards.
        mesh = next(p.device_mesh for p in layout.group_of if hasattr(p, "device_mesh"))
        squares = ranks.sum_numbers(squares) * (mesh.size(-1) / ranks.world_size)
    is_bad = ~squares.isfinite()
    if found_inf is not None:
        is_bad |= found_inf.to(layout.device).view(()) > 0
    return is_bad.float(), (squares / layout.weight_count).sqrt()


def _unscale(grads: Sequence[Tensor], scale: Tensor) -> None:
    alike = defaultdict(list)
    for grad in grads:
        alike[grad.dtype, grad.device].append(grad._values() if grad.is_sparse else grad)
    for (_, device), members in alike.items():
        torch._foreach_div_(members, scale.to(device).view(()))
