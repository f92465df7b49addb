"""The CIFAR ResNets' float32 arithmetic in less time on one CPU core, for long experiments.

Results differ from torch's by rounding alone. No time is ever measured with these kernels.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from kfac_train.models import resnet

_ONE_SIDE = torch.tensor(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], dtype=torch.float64
)
FILTER_TRANSFORM = torch.kron(_ONE_SIDE / 24, _ONE_SIDE / 24).float()


@functools.cache
def _library() -> ctypes.CDLL:
    sources = sorted(Path(__file__).parent.glob("*.c"))
    flags = ["-O3", "-march=native", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["gcc", *flags, *sources, "-lm", "-o", f"{folder}/kernels.so"], check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


def _call(name: str, *arguments: Tensor | int | None) -> None:
    for_c = (ctypes.c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments)
    getattr(_library(), name)(*for_c)


def _nhwc(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _no_sums(width: int) -> Tensor:
    return torch.zeros(2, width, dtype=torch.float64)


def _statistics(norm: Any, x: Tensor, sums: Tensor | None) -> tuple[Tensor, Tensor]:
    """The batch's mean and inverse deviation. It updates the norm's running ones."""
    width = x.shape[1]
    rows = x.numel() // width
    if sums is None:
        _call("moments", sums := _no_sums(width), x, rows, width)
    mean, square = sums / rows
    mean, variance = mean.float(), (square - mean * mean).clamp_(min=0).float()
    norm.running_mean.lerp_(mean, norm.momentum)
    norm.running_var.lerp_(variance * (rows / (rows - 1)), norm.momentum)
    norm.num_batches_tracked += 1
    return mean, (variance + norm.eps).rsqrt()


class _ActivateAndConvolve(torch.autograd.Function):
    """y = relu(norm(x) + shortcut), and with filters also y's convolution and its moments."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shortcut: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        filters: Tensor | None,
        mean: Tensor,
        inverse_std: Tensor,
    ) -> tuple[Tensor | None, ...]:
        images, width, side, _ = x.shape
        scale = weight * inverse_std
        inputs = x, shortcut, scale, bias - mean * scale
        y, z, sums, planes = torch.empty_like(x), None, None, None
        if filters is None:
            _call("activate", y, *inputs, images * side * side, width)
        else:
            planes = FILTER_TRANSFORM @ filters.permute(2, 3, 1, 0).reshape(9, -1)
            z, sums = torch.empty_like(x), _no_sums(width)
            _call("convolve", y, z, sums, *inputs, planes, images, side, width)
            ctx.mark_non_differentiable(sums)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(y, x, mean, inverse_std, scale, planes)
        return y, z, sums

    @staticmethod
    def backward(ctx: Any, dy: Any, dz: Any, _: None) -> tuple[Tensor | None, ...]:
        y, x, mean, inverse_std, scale, planes = ctx.saved_tensors
        images, width, side, _ = x.shape
        rows = images * side * side
        g, sums, d_filters = torch.empty_like(x), _no_sums(width), None
        inputs = None if dy is None else _nhwc(dy), y, x, mean
        if planes is None:
            _call("activate_backward", g, sums, *inputs, rows, width)
        else:
            transposed = planes.view(36, width, width).mT.contiguous()
            outputs = g, (d_planes := torch.zeros_like(planes)), sums
            shape = images, side, width
            _call("convolve_backward", *outputs, _nhwc(dz), *inputs, transposed, *shape)
            d_filters = (FILTER_TRANSFORM.T @ d_planes).view(3, 3, width, -1).permute(3, 2, 0, 1)
        d_bias, d_weight = sums[0].float(), sums[1].float() * inverse_std
        slope = scale * d_weight * inverse_std / -rows
        shift = scale * d_bias / -rows - slope * mean
        dx, d_shortcut = (torch.empty_like(x), g) if ctx.needs_input_grad[1] else (g, None)
        _call("normalise_backward", dx, g, x, scale, slope, shift, rows, width)
        return dx, d_shortcut, d_weight, d_bias, d_filters, None, None


class _Downsample(torch.autograd.Function):
    """A strided convolution and the shortcut beside it, whose gradients share one tensor."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(y, filters)
        shortcut = F.pad(y.permute(0, 2, 3, 1)[:, ::2, ::2], (y.shape[1] // 2,) * 2)
        return _nhwc(F.conv2d(y, filters, None, 2, 1)), shortcut.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, dz: Tensor, d_shortcut: Tensor) -> tuple[Tensor, Tensor]:
        y, filters = ctx.saved_tensors
        images, width, side, _ = y.shape
        taps = filters.permute(2, 3, 0, 1).contiguous()
        dy, d_taps = torch.empty_like(y), torch.zeros(3, 3, width, 2 * width)
        inputs = _nhwc(dz), _nhwc(d_shortcut), y, taps
        _call("downsample_backward", dy, d_taps, *inputs, images, side, width)
        return dy, d_taps.permute(3, 2, 0, 1)


def _through_hooks(convolution: Any, y: Tensor, z: Tensor) -> Tensor:
    """Calls the module with its result given, so that K-FAC sees its input and output."""
    convolution.forward = lambda _: z
    try:
        return convolution(y)
    finally:
        del convolution.forward


def _network(self: Any, images: Tensor) -> Tensor:
    plain = images.is_cpu and images.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (self.training and plain and images.shape[2:] == (32, 32)):
        return _stock_network(self, images)

    def advance(norm: Any, x: Tensor, sums: Any, shortcut: Any, filters: Any) -> Any:
        statistics = _statistics(norm, x, sums)
        return _ActivateAndConvolve.apply(x, shortcut, norm.weight, norm.bias, filters, *statistics)

    # A block's last activation is left to the convolution that follows it.
    pending: tuple[Any, Tensor, Any, Any] = self.bn1, _nhwc(self.conv1(images)), None, None
    for block in (*self.layer1, *self.layer2, *self.layer3):
        y, z, sums = advance(*pending, None if block.padding else block.conv1.weight)
        z, shortcut = _Downsample.apply(y, block.conv1.weight) if block.padding else (z, y)
        z = _through_hooks(block.conv1, y, z)
        y, z, sums = advance(block.bn1, z, sums, None, block.conv2.weight)
        pending = block.bn2, _through_hooks(block.conv2, y, z), sums, shortcut
    y, _, _ = advance(*pending, None)
    return self.linear(y.permute(0, 2, 3, 1).mean((1, 2)))


_stock_network = resnet.CifarResNet.forward


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Training uses the kernels inside this block. Scoring is always left to torch."""
    with mock.patch.object(resnet.CifarResNet, "forward", _network):
        yield
