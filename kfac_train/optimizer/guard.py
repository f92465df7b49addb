"""Skipping a batch whose gradient is not finite, and telling the user, with no wait for the device."""

import ctypes
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kfac_train.curvature.caller import warn

SKIPS = "skips"
MAX_SKIPS_IN_A_ROW = 10
# A loss scaler skips as a matter of course, but after this many its scale has fallen by 2^100.
MAX_SCALER_SKIPS_IN_A_ROW = 100
# Larger buffers are masks and tables, and too dear to copy in every step.
MAX_BUFFER_ELEMENTS = 1 << 16


class SkipCounter:
    """The counts are a tensor of the state: all skips, those in a row, and a scaler's in a row.

    They reach the host by a copy that nothing waits for, so the host acts on them a little later.
    """

    def __init__(self) -> None:
        self._host: Tensor | None = None
        self._has_warned = False

    def count(self, counts: Tensor, skip: Tensor, is_expected: bool) -> None:
        counts[2 if is_expected else slice(2)].add_(skip)
        counts[1:].mul_(skip)
        if counts.is_meta:
            return
        if self._host is None:
            self._host = torch.zeros(
                3, dtype=torch.float32, device="cpu", pin_memory=counts.is_cuda
            )
        self._host.copy_(counts, non_blocking=True)
        _, in_a_row, by_scaler = (ctypes.c_float * 3).from_address(self._host.data_ptr())
        if in_a_row >= MAX_SKIPS_IN_A_ROW or by_scaler >= MAX_SCALER_SKIPS_IN_A_ROW:
            raise FloatingPointError(
                f"the gradient was not finite in the last {max(in_a_row, by_scaler):.0f} steps, so "
                "KFACOptimizer skipped them all and the model is not learning. Look for NaN in the "
                "data, or find the operation with torch.autograd.set_detect_anomaly(True)."
            )
        if in_a_row and not self._has_warned:
            self._has_warned = True
            warn(
                "KFACOptimizer skipped a step whose gradient was not finite. report() counts such "
                f"steps, and {MAX_SKIPS_IN_A_ROW} in a row raise an error."
            )


class BufferGuard:
    """A bad batch also poisons running statistics such as BatchNorm's, which only `eval()` reads."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self._last_good: dict[Any, Tensor] = {}
        for form, buffers in self._alike().items():
            self._last_good[form] = torch.cat(buffers)

    def _alike(self) -> dict[Any, list[Tensor]]:
        alike = defaultdict(list)
        buffers: Iterable[Any] = (table.get(name) for table, name in self._places)
        for buffer in buffers:
            if _can_guard(buffer):
                alike[buffer.dtype, buffer.device].append(buffer.data.view(-1))
        return alike

    def repair(self, skip: Tensor) -> None:
        """If this step is skipped, values that are not finite go back to the last step's."""
        for form, buffers in self._alike().items():
            now, before = torch.cat(buffers), self._last_good.get(form)
            if before is not None and before.shape == now.shape:
                now = torch.where(now.isfinite() | (skip.to(now.device) == 0), now, before)
                torch._foreach_copy_(buffers, list(now.split([len(b) for b in buffers])))
            self._last_good[form] = now


def _can_guard(buffer: Any) -> bool:
    if type(buffer) is not Tensor or not buffer.is_floating_point() or buffer.is_sparse:
        return False
    is_writable = buffer.is_contiguous() and not buffer.is_inference() and buffer.itemsize > 1
    return is_writable and buffer.numel() <= MAX_BUFFER_ELEMENTS
