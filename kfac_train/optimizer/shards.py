"""Weights under `fully_shard`. Each matrix has an owner, who sees it whole and keeps its state."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfac_train.curvature.ranks import Ranks
from kfac_train.curvature.wrappers import class_names

WHAT_WORKS = (
    "KFACOptimizer works with fully_shard (FSDP2), on a 1-D mesh or one that replicates and "
    "shards, and with DistributedDataParallel"
)


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's shard, or the tensor itself."""
    return tensor._local_tensor if is_distributed(tensor) else tensor


def refuse_other_parallelism(model: nn.Module) -> None:
    names = {name for module in model.modules() for name in class_names(module)}
    if "FullyShardedDataParallel" in names:
        raise ValueError(f"FSDP1 flattens weights, so it is not supported. {WHAT_WORKS}.")
    for name, parameter in model.named_parameters():
        if is_distributed(parameter):
            *outer, last = parameter.placements  # type: ignore[attr-defined]
            is_plain = type(last).__name__ == "Shard" and all(p.is_replicate() for p in outer)
            if "FSDPModule" not in names or not is_plain or len(outer) > 1:
                raise ValueError(
                    f"{name!r} is tensor-parallel, which is not supported. {WHAT_WORKS}."
                )


def ranks_of(parameters: Sequence[Any], group: Any) -> Ranks:
    """Unless a group is given, those of the parameters' mesh, or else the whole job."""
    mesh = next((p.device_mesh for p in parameters if is_distributed(p)), None)
    if group is None and mesh is not None and mesh.size() < dist.get_world_size():
        if mesh.ndim > 1:
            raise ValueError("the model's mesh is part of the job: give its process_group")
        group = mesh.get_group()
    return Ranks(group, parameters[0].device if parameters else torch.device("cpu"))


class Parcel(NamedTuple):
    """A tensor that is cut along `axis` as `torch.chunk` cuts it, and is whole at `owner`."""

    shape: tuple[int, ...]
    axis: int
    owner: int


class Shards:
    """Moves parcels of one type to their owners and back, in one all-to-all for all of them."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self._group = mesh.get_group(mesh.ndim - 1)
        self.rank, self.size = dist.get_rank(self._group), dist.get_world_size(self._group)

    def _span(self, parcel: Parcel, rank: int) -> tuple[int, int]:
        length = parcel.shape[parcel.axis]
        chunk = math.ceil(length / self.size)
        start = min(length, rank * chunk)
        return start, min(chunk, length - start)

    def _shard_shape(self, parcel: Parcel, rank: int) -> list[int]:
        shape = list(parcel.shape)
        shape[parcel.axis] = self._span(parcel, rank)[1]
        return shape

    def _cut(
        self, parcels: Sequence[Parcel], wholes: Sequence[Tensor | None]
    ) -> list[list[Tensor]]:
        """For each rank, its parts of the parcels that this rank owns."""
        owned = [(parcel, whole) for parcel, whole in zip(parcels, wholes) if whole is not None]
        return [
            [whole.narrow(parcel.axis, *self._span(parcel, rank)) for parcel, whole in owned]
            for rank in range(self.size)
        ]

    def _by_owner(self, parcels: Sequence[Parcel], shards: Sequence[Tensor]) -> list[list[Tensor]]:
        pairs = list(zip(parcels, shards))
        return [[shard for p, shard in pairs if p.owner == rank] for rank in range(self.size)]

    def _exchange(
        self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]], like: Tensor
    ) -> None:
        sent, got = ([sum(t.numel() for t in part) for part in s] for s in (outgoing, incoming))
        sending = torch.cat([like.new_empty(0), *(t.flatten() for p in outgoing for t in p)])
        buffer = like.new_empty(sum(got))
        dist.all_to_all_single(buffer, sending, got, sent, group=self._group)
        if targets := [tensor for part in incoming for tensor in part]:
            pieces = buffer.split([target.numel() for target in targets])
            torch._foreach_copy_(targets, [p.view(t.shape) for p, t in zip(pieces, targets)])

    def collect(self, parcels: Sequence[Parcel], shards: Sequence[Tensor]) -> list[Tensor | None]:
        """From this rank's shard of each parcel, the whole of those that it owns."""
        like = shards[0]
        wholes = [like.new_empty(p.shape) if p.owner == self.rank else None for p in parcels]
        self._exchange(self._by_owner(parcels, shards), self._cut(parcels, wholes), like)
        return wholes

    def spread(
        self, parcels: Sequence[Parcel], wholes: Sequence[Tensor | None], like: Tensor
    ) -> list[Tensor]:
        """The reverse of `collect`."""
        shards = [like.new_empty(self._shard_shape(parcel, self.rank)) for parcel in parcels]
        self._exchange(self._cut(parcels, wholes), self._by_owner(parcels, shards), like)
        return shards

    def as_distributed(self, parcel: Parcel, shard: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [*[Replicate()] * (self.mesh.ndim - 1), Shard(parcel.axis)]
        whole = torch.empty(parcel.shape, device="meta")
        return DTensor.from_local(
            shard, self.mesh, placements, shape=whole.shape, stride=whole.stride()
        )
