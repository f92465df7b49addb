"""The engine's collectives. Their order depends only on what all ranks have agreed."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfac_train.preconditioner.curvature.solver import decomposition_shapes
from kfac_train.preconditioner.layers.layer import Layer
from kfac_train.preconditioner.parallel.placement import Placement
from kfac_train.preconditioner.settings import Method, Settings
from kfac_train.preconditioner.wrappers import wrapper_chain

BUCKET_ELEMENTS = 1 << 23


class _Group(NamedTuple):
    ranks: list[int]  # As numbered in the model's process group.
    handle: Any


@functools.lru_cache(maxsize=32)
def _triangle_maps(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Flat indices from a symmetric matrix to its lower triangle, and back."""
    rows, columns = torch.tril_indices(size, size, device=device)
    back = torch.empty(size, size, dtype=torch.int32, device=device)
    places = torch.arange(len(rows), dtype=torch.int32, device=device)
    back[rows, columns] = back[columns, rows] = places
    return (rows * size + columns).int(), back.flatten()


def packed_numel(shape: Sequence[int], symmetric: bool) -> int:
    numel = torch.Size(shape).numel()
    return numel * (shape[-1] + 1) // (2 * shape[-1]) if symmetric else numel


def _pack(tensor: Tensor, symmetric: bool) -> Tensor:
    if not symmetric:
        return tensor.flatten()
    triangle, _ = _triangle_maps(tensor.shape[-1], tensor.device)
    # A lone matrix is squeezed because index_select is much faster on a vector.
    matrices = tensor.reshape(-1, tensor.shape[-1] ** 2).squeeze(0)
    return matrices.index_select(-1, triangle).flatten()


def _unpack(flat: Tensor, tensor: Tensor, symmetric: bool) -> None:
    if symmetric:
        _, back = _triangle_maps(tensor.shape[-1], tensor.device)
        flat = flat.view(tensor.shape[:-2].numel(), -1).squeeze(0).index_select(-1, back)
    tensor.copy_(flat.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    by_dtype: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    for alike in by_dtype.values():
        bucket: list[Tensor] = []
        size = 0
        for tensor in alike:
            if bucket and size + tensor.numel() > BUCKET_ELEMENTS:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.numel()
        yield bucket


def _timeout_of(group: Any) -> timedelta | None:
    """A new group would otherwise wait its backend's default. torch has no public way to ask."""
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


class Exchange:
    """Moves factors, decompositions and directions between ranks. Alone, it does nothing."""

    def __init__(self, model: nn.Module, layers: Sequence[Layer], settings: Settings) -> None:
        self.rank, self.world_size = 0, 1
        group = None
        if dist.is_available() and dist.is_initialized():
            for wrapper in wrapper_chain(model):
                if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                    group = wrapper.process_group
            self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
        self.placement = Placement(layers, self.world_size, settings)
        self._everyone = _Group(list(range(self.world_size)), group)
        self._team = self._join(self.placement.teams())
        self._neighbourhood = self._join(self.placement.neighbourhoods())
        self._anchor = layers[0].weight
        # The payload of the collectives that this rank took part in, by what they carried.
        self.payload_bytes: dict[str, int] = defaultdict(int)

    def _global_rank(self, rank: int) -> int:
        group = self._everyone.handle
        return rank if group is None else dist.get_global_rank(group, rank)

    def _join(self, partition: list[list[int]]) -> _Group:
        """This rank's part of a partition of the ranks, as a process group."""
        if len(partition) == 1:
            return self._everyone
        mine = _Group([self.rank], None)
        # Only its members can be asked to make a group if the model spans part of the job.
        members_only = self.world_size != dist.get_world_size()
        for ranks in partition:
            if len(ranks) > 1 and (self.rank in ranks or not members_only):
                handle = dist.new_group(
                    [self._global_rank(rank) for rank in ranks],
                    timeout=_timeout_of(self._everyone.handle or dist.group.WORLD),
                    use_local_synchronization=members_only,
                )
                if self.rank in ranks:
                    mine = _Group(ranks, handle)
        return mine

    def sum_numbers(self, numbers: Sequence[float], on_device: Tensor | None = None) -> list[float]:
        """Sum over ranks, with one host synchronisation. A device scalar goes last."""
        if self.world_size == 1:
            return [*numbers] if on_device is None else [*numbers, on_device.item()]
        vector = torch.tensor(numbers, dtype=torch.float64)
        vector = vector.to(self._anchor.device, non_blocking=True)
        if on_device is not None:
            vector = torch.cat([vector, on_device.to(vector).view(1)])
        dist.all_reduce(vector, group=self._everyone.handle)
        self.payload_bytes["status"] += vector.nbytes
        return vector.tolist()

    def sum_factors(self, factors: Sequence[Tensor]) -> None:
        if self.world_size > 1:
            reduce = functools.partial(dist.all_reduce, group=self._everyone.handle)
            self._transfer("factors", factors, reduce, symmetric=True, send=True, receive=True)

    def share_decompositions(self, layers: Sequence[Layer], method: Method) -> None:
        """Send each layer's new decomposition from its solver to the rest of its team."""
        for source in self._team.ranks if len(self._team.ranks) > 1 else ():
            tensors = []
            for layer in layers:
                if self.placement.solver_rank[layer] == source:
                    if source != self.rank:
                        shapes = decomposition_shapes(layer, method)
                        layer.decomposition = [layer.empty(shape) for shape in shapes]
                    tensors += layer.decomposition or []
            self._broadcast("decompositions", tensors, source, self._team, method == "inverse")

    def share_directions(self, directions: dict[Layer, Tensor]) -> None:
        """Fill in the directions that other teams computed."""
        if self.placement.team_count == 1:
            return
        for team, source in enumerate(self._neighbourhood.ranks[: self.placement.team_count]):
            tensors = [
                v for layer, v in directions.items() if self.placement.team_of(layer) == team
            ]
            self._broadcast("directions", tensors, source, self._neighbourhood, symmetric=False)

    def _broadcast(
        self, what: str, tensors: Sequence[Tensor], source: int, group: _Group, symmetric: bool
    ) -> None:
        send = source == self.rank
        run = functools.partial(dist.broadcast, src=self._global_rank(source), group=group.handle)
        self._transfer(what, tensors, run, symmetric=symmetric, send=send, receive=not send)

    def _transfer(
        self,
        what: str,
        tensors: Sequence[Tensor],
        collective: Callable[[Tensor], object],
        *,
        symmetric: bool,
        send: bool,
        receive: bool,
    ) -> None:
        """Run a collective over tensors packed into a few buffers, as triangles if symmetric."""
        device = self._anchor.device
        for bucket in _buckets(tensors):
            sizes = [packed_numel(tensor.shape, symmetric) for tensor in bucket]
            if send:
                buffer = torch.cat([_pack(tensor, symmetric).to(device) for tensor in bucket])
            else:
                buffer = torch.empty(sum(sizes), dtype=bucket[0].dtype, device=device)
            collective(buffer)
            self.payload_bytes[what] += buffer.nbytes
            if receive:
                for tensor, flat in zip(bucket, buffer.split(sizes)):
                    _unpack(flat.to(tensor.device), tensor, symmetric)
