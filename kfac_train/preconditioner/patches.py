"""Gathering chosen convolution patches straight from the input, without unfolding it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def gather_positions(images: Tensor, index: Tensor) -> Tensor:
    """Channel vectors of (batch, channels, *space) at flat (batch, *space) positions."""
    channels_last = images.movedim(1, -1)
    if channels_last.is_contiguous():
        return channels_last.flatten(0, -2).index_select(0, index)
    area = images.shape[2:].numel()
    return images.flatten(2)[index // area, :, index % area]


def gather_patches(conv: Any, inputs: Tensor, output_size: Sequence[int], index: Tensor) -> Tensor:
    """The patches behind flat (batch, *output space) positions, as (rows, taps, channels)."""
    stride = math.prod(output_size)
    sources = (index // stride)[:, None]
    inside = torch.ones_like(sources, dtype=torch.bool)
    for axis, output_length in enumerate(output_size):
        stride //= output_length
        length = inputs.shape[2 + axis]
        table, valid = _axis_table(conv, axis, length, output_length, index.device)
        along = index // stride % output_length
        sources = (sources[:, :, None] * length + table[along][:, None]).flatten(1)
        inside = (inside[:, :, None] & valid[along][:, None]).flatten(1)
    patches = gather_positions(inputs, sources.flatten()).unflatten(0, sources.shape)
    return patches.mul_(inside[:, :, None].to(patches.dtype))


def _axis_table(
    conv: Any, axis: int, length: int, output_length: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each (output position, tap) on one axis: the input position, and whether it counts."""
    taps = torch.arange(conv.kernel_size[axis], device=device) * conv.dilation[axis]
    outputs = torch.arange(output_length, device=device)[:, None]
    stride, padding = conv.stride[axis], _leading_padding(conv, axis)
    if conv.transposed:
        spread = outputs + padding - taps
        source = spread // stride
        valid = spread % stride == 0
    else:
        source = outputs * stride + taps - padding
        valid = torch.ones_like(source, dtype=torch.bool)
    if conv.padding_mode == "zeros":
        valid &= (source >= 0) & (source < length)
    elif conv.padding_mode == "circular":
        source %= length
    elif conv.padding_mode == "reflect":
        source = length - 1 - (length - 1 - source.abs()).abs()
    return source.clamp(0, length - 1), valid  # The clamp is also replicate padding.


def _leading_padding(conv: Any, axis: int) -> int:
    if conv.padding == "valid":
        return 0
    if conv.padding == "same":  # torch puts the odd element at the far end.
        return int(conv.dilation[axis] * (conv.kernel_size[axis] - 1) // 2)
    return int(conv.padding[axis])
