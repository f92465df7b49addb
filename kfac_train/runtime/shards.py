"""Tensors that may be split over ranks, as `fully_shard` splits weights."""

from typing import TypeGuard

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def is_sharded(tensor: object) -> TypeGuard[DTensor]:
    return isinstance(tensor, DTensor)


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of it. Writing to the part writes to the tensor."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def split_like(whole: Tensor, model: Tensor) -> Tensor:
    """`whole`, which every rank has, laid over the ranks as `model` is. It sends nothing."""
    if not is_sharded(model) or is_sharded(whole):
        return whole
    return distribute_tensor(whole, model.device_mesh, model.placements, src_data_rank=None)
