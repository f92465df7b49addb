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
from torch import Tensor, nn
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


def _call(name: str, *arguments: Tensor | float | None) -> None:
    def for_c(value: Tensor | float | None) -> Any:
        if isinstance(value, Tensor):
            return ctypes.c_void_p(value.data_ptr())
        return ctypes.c_float(value) if isinstance(value, float) else value

    getattr(_library(), name)(*map(for_c, arguments))


def _nhwc(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _suits(x: Tensor) -> bool:
    _, width, height, side = x.shape
    plain = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and width in (16, 32, 64) and height == side and side % 4 == 0


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x, width = _nhwc(x), len(weight)
        planes = (FILTER_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, width, -1)
        y = torch.empty_like(x)
        _call("convolve", y, x, planes, len(x), x.shape[2], width)
        ctx.save_for_backward(x, planes)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, planes = ctx.saved_tensors
        images, width, side, _ = x.shape
        dx, d_planes = torch.empty_like(x), torch.zeros_like(planes)
        transposed = planes.mT.contiguous()
        _call("convolve_backward", dx, d_planes, _nhwc(dy), x, transposed, images, side, width)
        d_weight = FILTER_TRANSFORM.T @ d_planes.flatten(1)
        return dx, d_weight.view(3, 3, width, width).permute(3, 2, 0, 1)


class _NormaliseAddRelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, norm: Any
    ) -> Tensor:
        x, width = _nhwc(x), len(weight)
        shortcut = None if shortcut is None else _nhwc(shortcut)
        rows = x.numel() // width
        y, mean, variance = torch.empty_like(x), torch.empty(width), torch.empty(width)
        _call("normalise", y, mean, variance, x, shortcut, weight, bias, norm.eps, rows, width)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (rows / (rows - 1)), norm.momentum)
        norm.num_batches_tracked += 1
        ctx.save_for_backward(y, x, mean, (variance + norm.eps).rsqrt(), weight)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, width = ctx.saved_tensors, dy.shape[1]
        d_shortcut = torch.empty_like(saved[0]) if ctx.needs_input_grad[1] else None
        grads = torch.empty_like(saved[0]), d_shortcut, torch.empty(width), torch.empty(width)
        _call("normalise_backward", *grads, _nhwc(dy), *saved, dy.numel() // width, width)
        return *grads, None


def _activate(norm: nn.BatchNorm2d, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
    if norm.training and _suits(x):
        return _NormaliseAddRelu.apply(x, shortcut, norm.weight, norm.bias, norm)
    return (norm(x) if shortcut is None else norm(x).add_(shortcut)).relu_()


def _block(self: resnet.Block, x: Tensor) -> Tensor:
    out = self.conv2(_activate(self.bn1, self.conv1(x)))
    if self.padding:
        x = F.pad(x.permute(0, 2, 3, 1)[:, ::2, ::2], (self.padding,) * 2).permute(0, 3, 1, 2)
    return _activate(self.bn2, out, x)


def _network(self: resnet.CifarResNet, x: Tensor) -> Tensor:
    x = self.layer3(self.layer2(self.layer1(_activate(self.bn1, self.conv1(x)))))
    return self.linear(F.adaptive_avg_pool2d(x, 1).flatten(1))


_stock_convolution = nn.Conv2d._conv_forward


def _convolution(self: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    square = weight.shape == (x.shape[1], x.shape[1], 3, 3)
    plain = self.stride == self.padding == self.dilation == (1, 1) and self.padding_mode == "zeros"
    if square and plain and bias is None and self.training and _suits(x):
        return _Winograd.apply(x, weight)
    return _stock_convolution(self, x, weight, bias)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Training uses the kernels inside this block. Scoring is always left to torch."""
    with (
        mock.patch.object(nn.Conv2d, "_conv_forward", _convolution),
        mock.patch.object(resnet.Block, "forward", _block),
        mock.patch.object(resnet.CifarResNet, "forward", _network),
    ):
        yield
