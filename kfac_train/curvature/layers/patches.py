"""Gathers selected convolution patches directly from the input, without unfolding all of it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# This offset marks a kernel position in the zero padding. Any sum that includes it is negative.
_OUTSIDE = -(1 << 56)
# Up to this size, the sources of all patches are worked out once and kept.
MAX_TABLE_ELEMENTS = 1 << 15


class _Axis(NamedTuple):
    length: int
    output_length: int
    kernel_size: int
    stride: int
    dilation: int
    padding: int
    padding_mode: str
    transposed: bool


def gather_positions(images: Tensor, index: Tensor) -> Tensor:
    """Channel vectors of (batch, channels, *space) at flat (batch, *space) positions."""
    channels_last = images.movedim(1, -1)
    if channels_last.is_contiguous():
        return channels_last.flatten(0, -2).index_select(0, index)
    area = images.shape[2:].numel()
    return images.flatten(2)[index // area, :, index % area]


def gather_patches(conv: Any, inputs: Tensor, output_size: Sequence[int], index: Tensor) -> Tensor:
    """The patches at flat (batch, *output space) positions, as (samples, kernel, channels)."""
    axes = tuple(
        _Axis(
            inputs.shape[2 + axis],
            output_length,
            conv.kernel_size[axis],
            conv.stride[axis],
            conv.dilation[axis],
            _leading_padding(conv, axis),
            conv.padding_mode,
            conv.transposed,
        )
        for axis, output_length in enumerate(output_size)
    )
    positions = math.prod(output_size)
    if positions * math.prod(conv.kernel_size) <= MAX_TABLE_ELEMENTS:
        sources = _all_sources(axes, index.device).index_select(0, index % positions)
    else:
        sources = _sources(axes, index)
    sources.add_((index // positions)[:, None], alpha=inputs.shape[2:].numel())
    patches = gather_positions(inputs, sources.clamp_min(0).flatten()).unflatten(0, sources.shape)
    return patches.mul_((sources >= 0)[:, :, None].to(patches.dtype))


def _sources(axes: tuple[_Axis, ...], index: Tensor) -> Tensor:
    """For these output positions, the flat positions in one input that the kernel reads."""
    sources = index.new_zeros(len(index), 1)
    for number, axis in enumerate(axes):
        later = axes[number + 1 :]
        table = _offsets(axis, math.prod(other.length for other in later), index.device)
        along = index // math.prod(other.output_length for other in later) % axis.output_length
        sources = (sources[:, :, None] + table.index_select(0, along)[:, None]).flatten(1)
    return sources


@functools.lru_cache(maxsize=32)
def _all_sources(axes: tuple[_Axis, ...], device: torch.device) -> Tensor:
    positions = math.prod(axis.output_length for axis in axes)
    return _sources(axes, torch.arange(positions, device=device))


@functools.lru_cache(maxsize=256)
def _offsets(axis: _Axis, spacing: int, device: torch.device) -> Tensor:
    """One axis's share of the flat input position, for each (output, kernel) position."""
    kernel = torch.arange(axis.kernel_size, device=device) * axis.dilation
    outputs = torch.arange(axis.output_length, device=device)[:, None]
    if axis.transposed:
        spread = outputs + axis.padding - kernel
        source = spread // axis.stride
        valid = spread % axis.stride == 0
    else:
        source = outputs * axis.stride + kernel - axis.padding
        valid = torch.ones_like(source, dtype=torch.bool)
    last = axis.length - 1
    if axis.padding_mode == "zeros":
        valid &= (source >= 0) & (source <= last)
    elif axis.padding_mode == "circular":
        source %= axis.length
    elif axis.padding_mode == "reflect":
        source = last - (last - source.abs()).abs()
    # Clamping also implements replicate padding.
    return torch.where(valid, source.clamp(0, last) * spacing, _OUTSIDE)


def _leading_padding(conv: Any, axis: int) -> int:
    if conv.padding == "valid":
        return 0
    if conv.padding == "same":  # torch puts the odd element at the far end.
        return int(conv.dilation[axis] * (conv.kernel_size[axis] - 1) // 2)
    return int(conv.padding[axis])
