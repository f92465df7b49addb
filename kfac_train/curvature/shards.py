"""Which entries of a `DTensor` each rank holds. It follows from the placements alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

# The indices that a rank holds along one axis, in the order in which it stores them.
Runs = tuple[range, ...]
# The same for each axis of a tensor.
Region = tuple[Runs, ...]


def is_sharded(tensor: Any) -> bool:
    """Whether it is a `DTensor`, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's shard, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def sharded_axis(placement: Any, ndim: int) -> int | None:
    return placement.dim % ndim if hasattr(placement, "dim") else None


def length_of(runs: Runs) -> int:
    return sum(map(len, runs))


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(map(length_of, region))


def overlaps(runs: Runs, wanted: range) -> list[tuple[slice, slice]]:
    """Each stretch that both have, as its place among `runs` and its place in `wanted`."""
    found, before = [], 0
    for run in runs:
        start, stop = max(run.start, wanted.start), min(run.stop, wanted.stop)
        if start < stop:
            shifts = run.start - before, wanted.start
            held, asked = (slice(start - shift, stop - shift) for shift in shifts)
            found.append((held, asked))
        before += len(run)
    return found


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts, so the last chunks may be short or empty."""
    size = math.ceil(length_of(runs) / count)
    start, stop, chunk = index * size, (index + 1) * size, []
    for run in runs:
        chunk.append(run[max(0, start) : max(0, stop)])
        start, stop = start - len(run), stop - len(run)
    return tuple(filter(None, chunk))


def _cut(runs: Runs, cuts: Sequence[tuple[int, int, int]]) -> Runs:
    """Each cut is a mesh axis's size, this rank's place on it, and a strided shard's factor."""
    if not cuts:
        return runs
    (count, index, pieces), *later = cuts
    if pieces > 1 and pieces == math.prod(size for size, _, _ in later):
        return _chunk(_cut(runs, later), count, index)  # FSDP2 shards what was sharded already.
    chunks = [_chunk(_chunk(runs, pieces, piece), count, index) for piece in range(pieces)]
    return _cut(sum(chunks, ()), later)


@functools.lru_cache(maxsize=4096)
def region_at(
    shape: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> Region:
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for placement, count, index in zip(placements, mesh_shape, coordinate):
        if (axis := sharded_axis(placement, len(shape))) is not None:
            cuts[axis].append((count, index, getattr(placement, "split_factor", 1)))
    return tuple(_cut((range(size),), own) for size, own in zip(shape, cuts))


def own_region(shape: Sequence[int], placements: Sequence[Any], mesh: Any) -> Region:
    coordinate = tuple(mesh.get_coordinate())
    return region_at(tuple(shape), tuple(placements), tuple(mesh.shape), coordinate)
