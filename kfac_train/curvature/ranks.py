"""The ranks that train one model, and sums over them. Alone, nothing is sent."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kfac_train.curvature.capture.statistics import Statistics
from kfac_train.curvature.wrappers import wrapper_chain

BUCKET_ELEMENTS = 1 << 25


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


def _unpack(flat: Tensor, shape: torch.Size, symmetric: bool) -> Tensor:
    if symmetric:
        _, back = _triangle_maps(shape[-1], flat.device)
        flat = flat.view(shape[:-2].numel(), -1).squeeze(0).index_select(-1, back)
    return flat.view(shape)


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


def group_of(model: nn.Module) -> Any:
    """The process group of a DDP wrapper, if there is one."""
    wrappers = wrapper_chain(model)
    parallel = (w for w in wrappers if isinstance(w, nn.parallel.DistributedDataParallel))
    return next((wrapper.process_group for wrapper in parallel), None)


class Ranks:
    """A process group; by default, the whole job."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.world_size = 0, 1
        if dist.is_available() and dist.is_initialized():
            self.rank, self.world_size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError("this process is not a member of the given process_group")
        # The payload of the collectives that this rank took part in, by what they carried.
        self.payload_bytes: dict[str, int] = defaultdict(int)

    def global_rank(self, rank: int) -> int:
        return rank if self.group is None else dist.get_global_rank(self.group, rank)

    def sum_numbers(self, vector: Tensor) -> Tensor:
        """A few numbers, which stay on the device."""
        if self.world_size > 1:
            vector = vector.to(self.device)
            dist.all_reduce(vector, group=self.group)
            self.payload_bytes["status"] += vector.nbytes
        return vector

    def sum_statistics(self, sums: Sequence[Sequence[Tensor]]) -> None:
        """In place, for each stack's two symmetric sums and its rows."""
        if self.world_size > 1:
            # A count is a symmetric matrix too.
            tensors = [t for *pair, rows in sums for t in (*pair, rows.view(-1, 1, 1))]
            reduce = functools.partial(dist.all_reduce, group=self.group)
            self.transfer("factors", tensors, reduce, symmetric=True, send=True, receive=True)

    def sum_packed(self, members: Sequence[Statistics]) -> None:
        """In place, for each layer's statistics, whether or not this rank gathered any."""
        if self.world_size > 1:
            tensors = [own.packed_or_zeros(own.layer.weight.device) for own in members]
            reduce = functools.partial(dist.all_reduce, group=self.group)
            self.transfer("factors", tensors, reduce, symmetric=False, send=True, receive=True)

    def transfer(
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
        device = self.device
        for bucket in _buckets(tensors):
            sizes = [packed_numel(tensor.shape, symmetric) for tensor in bucket]
            if send:
                buffer = torch.cat([_pack(tensor, symmetric).to(device) for tensor in bucket])
            else:
                buffer = torch.empty(sum(sizes), dtype=bucket[0].dtype, device=device)
            collective(buffer)
            self.payload_bytes[what] += buffer.nbytes
            if receive:
                parts = zip(buffer.split(sizes), bucket)
                torch._foreach_copy_(bucket, [_unpack(p, t.shape, symmetric) for p, t in parts])
