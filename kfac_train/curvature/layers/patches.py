"""Gathers selected convolution patches directly from the input, without unfolding all of it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# This offset marks a kernel position in the zero padding. Any sum that includes it is negative.
_OUTSIDE = -(1 << 56)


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
    sources = (index // math.prod(output_size) * inputs.shape[2:].numel())[:, None]
    for axis, output_length in enumerate(output_size):
        geometry = _Axis(
            inputs.shape[2 + axis],
            output_length,
            conv.kernel_size[axis],
            conv.stride[axis],
            conv.dilation[axis],
            _leading_padding(conv, axis),
            conv.padding_mode,
            conv.transposed,
        )
        table = _offsets(geometry, inputs.shape[3 + axis :].numel(), index.device)
        along = index // math.prod(output_size[axis + 1 :]) % output_length
        sources = (sources[:, :, None] + table.index_select(0, along)[:, None]).flatten(1)
    patches = gather_positions(inputs, sources.clamp_min(0).flatten()).unflatten(0, sources.shape)
    return patches.mul_((sources >= 0)[:, :, None].to(patches.dtype))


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
