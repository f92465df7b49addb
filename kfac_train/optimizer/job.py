"""The ranks over which one model is sharded: what each holds, and how they send each other things.

Weights may lie on different meshes. All traffic goes through the one group that spans them.
"""

import array
import functools
import io
import math
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.ranks import Ranks
from kfac_train.curvature.shards import Region, is_sharded, local, region_at, sharded_axis
from kfac_train.optimizer.tensors import plain

# Any plain values, and the tensor that they describe.
Parcel = tuple[Any, Tensor]


@functools.cache
def _new_group(ranks: tuple[int, ...], backend: str | None, world: object) -> Any:
    """Only its members take part. `world` tells a job from an earlier one in this process."""
    return dist.new_group(list(ranks), backend=backend, use_local_synchronization=True)


def group_of_meshes(meshes: Sequence[Any]) -> Any:
    """The group of the largest mesh's ranks, which is `None` if they are all that there are."""
    largest = max(meshes, key=lambda mesh: mesh.size())
    if largest.size() == dist.get_world_size():
        return None
    if largest.size() in largest.shape:
        return largest.get_group(largest.shape.index(largest.size()))
    return _new_group(tuple(sorted(largest.mesh.flatten().tolist())), None, dist.group.WORLD)


def shard_count(parameter: Any) -> int:
    """Into how many parts it is cut."""
    if not is_sharded(parameter):
        return 1
    axes = zip(parameter.placements, parameter.device_mesh.shape)
    return math.prod(size for own, size in axes if sharded_axis(own, parameter.ndim) is not None)


class Job(Ranks):
    """`coordinates` has each rank's place in each mesh. A mesh may repeat over the ranks."""

    def __init__(
        self, group: Any, device: torch.device, coordinates: Mapping[Any, Sequence[tuple[int, ...]]]
    ) -> None:
        super().__init__(group, device)
        self._coordinates = coordinates
        self._holders: dict[Any, dict[Region, list[int]]] = {}

    def holders(
        self, parameter: Any, shape: Sequence[int], placements: Sequence[Any]
    ) -> dict[Region, list[int]]:
        """Who holds each region of a tensor that lies on the parameter's mesh."""
        mesh = getattr(parameter, "device_mesh", None)
        if (key := (mesh, tuple(shape), tuple(placements))) not in self._holders:
            holders = self._holders[key] = defaultdict[Region, list[int]](list)
            mesh_shape = () if mesh is None else tuple(mesh.shape)
            for rank, place in enumerate(self._coordinates.get(mesh, [()] * self.world_size)):
                holders[region_at(*key[1:], mesh_shape, place)].append(rank)
        return self._holders[key]

    def shares_of(self, parameters: Sequence[Tensor], like: Tensor) -> Tensor:
        """With these weights a sum over the ranks counts each entry once, however many hold it."""
        shares = [shard_count(parameter) / self.world_size for parameter in parameters]
        return to_device(shares, like.device, like.dtype)

    def gathered(self, values: Tensor) -> Tensor:
        """Each rank's, stacked."""
        values = values.to(self.device)
        every = values.new_empty(self.world_size, *values.shape)
        dist.all_gather(list(every), values, group=self.group)
        return every

    def all_to_all(
        self, what: str, outgoing: Sequence[Sequence[Tensor]], coming: Sequence[int], like: Tensor
    ) -> Tensor:
        """Send each rank its tensors, and get `coming` entries from each, in one flat buffer."""
        going = [sum(map(Tensor.numel, own)) for own in outgoing]
        sending = torch.cat([like.new_empty(0), *(t.flatten() for own in outgoing for t in own)])
        buffer = like.new_empty(sum(coming))
        dist.all_to_all_single(buffer, sending, list(coming), going, group=self.group)
        self.payload_bytes[what] += (len(sending) - going[self.rank]) * like.itemsize
        return buffer

    @functools.cached_property
    def _host_group(self) -> Any:
        """Sizes go from host to host, so that reading them never waits for a card."""
        if "cpu" in dist.get_backend_config(self.group):
            return self.group
        ranks = tuple(map(self.global_rank, range(self.world_size)))
        return _new_group(ranks, "gloo", dist.group.WORLD)

    def _swap_plain_values(self, outgoing: Sequence[Any]) -> list[Any]:
        texts, group = list(map(pickle.dumps, outgoing)), self._host_group
        going, coming = (array.array("q", map(len, texts)) for _ in range(2))
        numbers = functools.partial(torch.frombuffer, dtype=torch.int64)
        dist.all_to_all_single(numbers(coming), numbers(going), group=group)
        received, sent = bytearray(sum(coming)), bytearray().join(texts)
        target, source = (torch.frombuffer(own, dtype=torch.uint8) for own in (received, sent))
        dist.all_to_all_single(target, source, list(coming), list(going), group=group)
        stream = io.BytesIO(received)
        return [pickle.load(stream) for _ in coming]

    def swap(self, outgoing: Sequence[Sequence[Parcel]]) -> list[Parcel]:
        """Give each rank its parcels, whose number and sizes it need not know."""
        rank, ranks = self.rank, range(self.world_size)
        kept, outgoing = outgoing[rank], [() if r == rank else outgoing[r] for r in ranks]
        forms = self._swap_plain_values(
            [[(label, tensor.shape, tensor.dtype) for label, tensor in own] for own in outgoing]
        )
        like = torch.empty(0, dtype=torch.uint8, device=self.device)
        sent = [[_bytes_of(tensor.to(self.device)) for _, tensor in own] for own in outgoing]
        sizes = [[shape.numel() * dtype.itemsize for _, shape, dtype in own] for own in forms]
        buffer = self.all_to_all("samples", sent, list(map(sum, sizes)), like)
        parts = iter(buffer.split([size for own in sizes for size in own]))
        # A copy starts at an address that suits any type.
        found = [
            [(label, next(parts).clone().view(dtype).view(shape)) for label, shape, dtype in own]
            for own in forms
        ]
        return [parcel for r in ranks for parcel in (kept if r == rank else found[r])]

    def gradients_of(self, parameters: Sequence[Any]) -> list[Tensor | None]:
        """This rank's part of each gradient, laid out as its parameter is.

        Under sequence parallelism a norm's gradient is a partial sum on each rank. DTensor would
        add those up with a collective for each, and we use one for all.
        """
        gradients: list[Any] = []
        partial: dict[tuple[Any, int, torch.dtype], list[int]] = defaultdict(list)
        for index, parameter in enumerate(parameters):
            gradient = parameter.grad
            if is_sharded(gradient) and gradient.placements != parameter.placements:
                pairs = list(enumerate(zip(gradient.placements, parameter.placements)))
                sums = [axis for axis, (a, b) in pairs if a.is_partial("sum") and b.is_replicate()]
                if any(a != b and axis not in sums for axis, (a, b) in pairs):
                    gradient, sums = gradient.redistribute(placements=parameter.placements), []
                for axis in sums:
                    partial[parameter.device_mesh, axis, gradient.dtype].append(index)
            gradients.append(None if gradient is None else _arrived(local(gradient)))
        for (mesh, axis, _), indices in partial.items():
            flat = torch.cat([gradients[index].flatten() for index in indices])
            dist.all_reduce(flat, group=mesh.get_group(axis))
            for index, part in zip(indices, flat.split([gradients[i].numel() for i in indices])):
                gradients[index] = part.view(gradients[index].shape)
        return [None if gradient is None else plain(gradient) for gradient in gradients]


def _arrived(tensor: Any) -> Tensor:
    """DTensor's collectives return a wrapper that must be waited for."""
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor


def _bytes_of(tensor: Tensor) -> Tensor:
    return _arrived(tensor).contiguous().view(-1).view(torch.uint8)
