"""Helpers for tensors that may be sharded or oddly laid out, and for many that share a buffer."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kfac_train.curvature.batching import COPIES_WITHOUT_WAITING, to_device
from kfac_train.curvature.shards import is_sharded, local, own_region, sharded_axis

Tensors = dict[str, Tensor]
# Squares underflow below about 1e-19, so a norm that is computed as less than this proves nothing.
SMALLEST_NORM = 1e-15


def ramp(x: Tensor, zero_at: float, one_at: float) -> Tensor:
    """From 0 to 1, linearly between the two places. Either may be the higher."""
    return ((x - zero_at) / (one_at - zero_at)).clamp(0, 1)


def plain(tensor: Tensor) -> Tensor:
    """This rank's part of it, dense and as real numbers."""
    tensor = local(tensor).to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def whole(tensor: Any) -> Tensor:
    """Gather a tensor if it is sharded. Every rank must then call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def row_placements(parameter: Any, rows: int) -> tuple[Any, ...]:
    """For state that is sharded along its first axis, over the ranks that shard the parameter.

    Where whole experts are dealt out evenly, each one's rows then lie with it.
    """
    from torch.distributed.tensor import Replicate, Shard

    axes = [sharded_axis(own, parameter.ndim) for own in parameter.placements]
    count = math.prod(size for axis, size in zip(axes, parameter.device_mesh.shape) if axis == 0)
    if parameter.ndim == 3 and not (any(axes) or len(parameter) % count or rows % count):
        return tuple(parameter.placements)
    return tuple(Replicate() if axis is None else Shard(0) for axis in axes)


def own_part(whole: Tensor, mesh: Any, placements: Sequence[Any]) -> Tensor:
    """This rank's shard of a tensor that it has all of."""
    for axis, runs in enumerate(own_region(whole.shape, placements, mesh)):
        parts = [whole.narrow(axis, run.start, len(run)) for run in runs or [range(0)]]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, axis)
    return whole


def as_sharded(part: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """The `DTensor` of this shape of which this rank holds `part`."""
    from torch.distributed.tensor import DTensor

    form = torch.empty(tuple(shape), device="meta")
    return DTensor.from_local(part, mesh, placements, shape=form.shape, stride=form.stride())


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_bfloat16_card(device: torch.device) -> bool:
    """The meta device counts as one, since its counts of operations stand for a card's."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "meta"


def to_unit_norm(x: Tensor) -> Tensor:
    """In place, for each of a stack of matrices. One whose squares underflow stays below 1."""
    return x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).add_(SMALLEST_NORM))


def dense_like(tensor: Tensor) -> Tensor:
    """A meta tensor of the same shape, with the same order of strides and no gaps."""
    if tensor.is_contiguous():
        return torch.empty(tensor.shape, device="meta")
    return torch.empty_like(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"))


class HostCopy:
    """A few numbers that reach the host by a copy that nothing waits for. They start as zeros."""

    def __init__(self, count: int, is_of_cuda: bool) -> None:
        with torch.inference_mode(False):
            self._host = torch.zeros(
                count, dtype=torch.float32, device="cpu", pin_memory=is_of_cuda
            )
        # The memory is read as it is, whether or not the latest copy has arrived.
        self.numbers = (ctypes.c_float * count).from_address(self._host.data_ptr())

    def send(self, values: Tensor) -> None:
        if not values.is_meta:
            self._host.copy_(values, non_blocking=values.device.type in COPIES_WITHOUT_WAITING)


class Packing:
    """Where some tensors lie in a flat buffer, one after another and each in its own layout."""

    def __init__(self, forms: Sequence[Tensor]) -> None:
        """The forms are dense, and may be meta tensors."""
        self.sizes = [form.numel() for form in forms]
        *self.starts, self.size = itertools.accumulate(self.sizes, initial=0)
        self._places = [(f.shape, f.stride(), start) for f, start in zip(forms, self.starts)]
        self._memory_orders = {
            index: sorted(range(form.ndim), key=form.stride, reverse=True)
            for index, form in enumerate(forms)
            if not form.is_contiguous()
        }

    def views(self, flat: Tensor) -> list[Tensor]:
        offset = flat.storage_offset()
        return [flat.as_strided(size, strides, offset + at) for size, strides, at in self._places]

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new flat buffer, or for a lone tensor perhaps a view of it."""
        tensors = list(tensors)
        for index, order in self._memory_orders.items():
            tensors[index] = tensors[index].permute(order)
        return torch._utils._flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


class Segments:
    """A vector that is cut into stretches, so that one operation serves them all."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self._total = to_device(sizes, device, torch.long), sum(sizes)
        self._offsets = to_device([0, *itertools.accumulate(sizes)], device, torch.long)

    def index(self) -> Tensor:
        """For each entry of the vector, the number of its stretch."""
        return torch.repeat_interleave(self.sizes, output_size=self._total)

    def means(self, values: Tensor, start: float = 0.0) -> Tensor:
        """Along the first axis, from sums that begin at `start`.

        On CUDA `index_add_` would sum in an order that varies.
        """
        if values.is_mps:  # It has no segment_reduce.
            sums = values.new_full((len(self.sizes), *values.shape[1:]), start)
            return (sums.index_add_(0, self.index(), values).t() / self.sizes).t()
        return torch.segment_reduce(
            values, "mean", offsets=self._offsets, unsafe=True, initial=start
        )
