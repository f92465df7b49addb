"""Leaving out a non-finite batch, decided on the device."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kfac_train.optimizer import KFACOptimizer
from kfac_train.training.guards import all_finite


def takes_found_inf(optimizer: Optimizer) -> bool:
    """Whether it has torch's fused kernels, which do nothing while that attribute is 1."""
    return bool(optimizer.defaults.get("fused")) or hasattr(optimizer, "found_inf")


def step_if_finite(optimizer: Optimizer, device: torch.device) -> Tensor:
    """Step unless a gradient is not finite, and say which. Only a user's optimizer reads it."""
    grads = (p.grad for group in optimizer.param_groups for p in group["params"])
    finite = all_finite(grads, device)
    if takes_found_inf(optimizer) or isinstance(optimizer, KFACOptimizer):
        optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
    elif not finite:
        return finite
    optimizer.step()
    return finite


@contextlib.contextmanager
def leaving_buffers_alone(model: nn.Module) -> Iterator[None]:
    """For a forward pass that must not count towards BatchNorm's statistics."""
    before = [(buffer, buffer.clone()) for buffer in model.buffers() if buffer.is_contiguous()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


class BufferSnapshot:
    """A model's running statistics, joined so that keeping them takes a few operations."""

    def __init__(self, model: nn.Module) -> None:
        self._alike: dict[object, list[Tensor]] = defaultdict(list)
        for buffer in model.buffers():
            if buffer.is_floating_point() and not buffer.is_sparse and buffer.is_contiguous():
                self._alike[buffer.dtype, buffer.device].append(buffer.detach())
        self._before = [_joined(buffers) for buffers in self._alike.values()]

    def restore_unless(self, keep: Tensor) -> None:
        for buffers, before in zip(self._alike.values(), self._before):
            chosen = torch.where(keep.to(before.device), _joined(buffers), before)
            pieces = chosen.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_([buffer.view(-1) for buffer in buffers], list(pieces))


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.view(-1) for tensor in tensors])
