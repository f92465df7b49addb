"""Small helpers for tensors that may be sharded, sparse, of 16 bits or oddly laid out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's shard, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def laid_out_like(tensors: Sequence[Tensor], templates: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors, with copies of those whose type or strides differ from their template's.

    Fused kernels walk the memory of their operands side by side, whatever the strides.
    """
    result, sources, copies = list(tensors), [], []
    for index, (tensor, template) in enumerate(zip(tensors, templates)):
        is_alike = not tensor.is_sparse and tensor.dtype == template.dtype
        if not (is_alike and tensor.stride() == template.stride()):
            result[index] = torch.empty_like(template)
            sources.append(tensor.to_dense())
            copies.append(result[index])
    if copies:
        torch._foreach_copy_(copies, sources)
    return result


def descend(
    values: list[Tensor],
    steps: list[Tensor],
    rate: float | Tensor,
    decay: float,
    skip: Tensor,
    *,
    ascend: bool = False,
) -> None:
    """value −= rate · (step + decay · value), in one pass, unless `skip` is 1.

    This is torch's fused SGD kernel, the one that can skip without asking the host.
    """
    if values[0].is_meta:  # It has no meta kernel, and counts of operations are taken on meta.
        torch._foreach_sub_(values, steps)
        return
    torch._fused_sgd_(
        values,
        steps,
        [],
        weight_decay=decay,
        momentum=0.0,
        lr=rate,  # type: ignore[arg-type]
        dampening=0.0,
        nesterov=False,
        maximize=ascend,
        is_first_step=False,
        found_inf=skip,
    )


def shard_like(whole: Tensor, parameter: Any, axis: int) -> Tensor:
    """A tensor that every rank has whole, sharded along an axis over the parameter's mesh."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [*[Replicate()] * (parameter.device_mesh.ndim - 1), Shard(axis)]
    whole = whole.to(parameter.device)
    return distribute_tensor(whole, parameter.device_mesh, placements, src_data_rank=None)


def whole(tensor: Any) -> Tensor:
    """Gather a tensor if it is sharded. Every rank must then call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor
