"""What follows from a batch whose gradient is not finite. None of it waits for the device."""

import ctypes
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from kfac_train.curvature.caller import warn

SKIPS = "skips"
MAX_SKIPS_IN_A_ROW = 10
# A loss scaler skips as a matter of course, but after this many its scale has fallen by 2^100.
MAX_SCALER_SKIPS_IN_A_ROW = 100
# Larger buffers are masks and tables, and too costly to copy in every step.
MAX_BUFFER_ELEMENTS = 1 << 16


class SkipCounter:
    """Counts skipped steps, warns of the first, and raises after many in a row.

    The state holds three counts: all skips, those in a row, and a loss scaler's in a row.
    They reach the host by a copy that nothing waits for, so the host acts on them a little later.
    """

    def __init__(self) -> None:
        self._host: Tensor | None = None
        self._has_warned = False

    def count(self, counts: Tensor, skip: Tensor, is_expected: bool) -> None:
        """A skip is expected when a loss scaler is in use."""
        skip = skip.to(counts)
        counts[2 if is_expected else slice(2)].add_(skip)
        counts[1:].mul_(skip)
        if counts.is_meta:
            return
        if self._host is None:
            self._host = torch.zeros(
                3, dtype=torch.float32, device="cpu", pin_memory=counts.is_cuda
            )
        self._host.copy_(counts, non_blocking=True)
        # The memory is read as it is, whether or not the copy has arrived.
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
    """Repairs running statistics, such as BatchNorm's, that a bad batch has poisoned.

    Only `eval()` reads them, so training would look healthy without this.
    """

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module._buffers, name, isinstance(module, _NormBase))
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        ]
        self.remember()

    def remember(self) -> None:
        """Take the buffers as they now are for the last good values."""
        self._addresses: list[int | None] = []
        self._batches: list[_BufferBatch] = []
        self._follow_buffers()

    def _follow_buffers(self) -> None:
        """Buffers are replaced when a model is moved or cast. Their good values carry over."""
        buffers: list[Any] = [table.get(name) for table, name, _ in self._places]
        addresses = [b.data_ptr() if _is_plain(b) else None for b in buffers]
        if addresses == self._addresses:
            return
        known = {i: part for batch in self._batches for i, part in zip(batch.places, batch.parts)}
        alike = defaultdict(list)
        for place, buffer in enumerate(buffers):
            if _can_guard(buffer):
                alike[buffer.dtype, buffer.device, self._places[place][2]].append(place)
        self._addresses, self._batches = addresses, []
        for (*_, is_norm), places in alike.items():
            views = [buffers[place].data.view(-1) for place in places]
            good = torch.cat([_last_good(known.get(i), view) for i, view in zip(places, views)])
            parts = list(good.split([len(view) for view in views]))
            self._batches.append(_BufferBatch(places, views, good, parts, is_norm))

    def repair(self, skip: Tensor) -> None:
        """Put back the last step's values in place of those that are not finite."""
        self._follow_buffers()
        for batch in self._batches:
            now = torch.cat(batch.views)
            is_kept = now.isfinite()
            if not batch.is_norm:  # Others may hold infinities on purpose, as observers do.
                is_kept |= skip.to(now.device) == 0
            torch.where(is_kept, now, batch.good, out=batch.good)
            torch._foreach_copy_(batch.views, batch.parts)


class _BufferBatch(NamedTuple):
    """Flat views of buffers of one type and device, and one tensor of their last good values."""

    places: list[int]
    views: list[Tensor]
    good: Tensor
    parts: list[Tensor]  # Views of `good`, one for each buffer.
    is_norm: bool


def _last_good(known: Tensor | None, view: Tensor) -> Tensor:
    if known is None or known.shape != view.shape or known.is_meta:
        return view
    return known.to(view, non_blocking=known.is_cpu)


def _is_plain(buffer: Any) -> bool:
    return type(buffer) is Tensor and buffer.layout == torch.strided


def _can_guard(buffer: Any) -> bool:
    if not (_is_plain(buffer) and buffer.is_floating_point()):
        return False
    is_writable = buffer.is_contiguous() and not buffer.is_inference() and buffer.itemsize > 1
    return bool(is_writable and buffer.numel() <= MAX_BUFFER_ELEMENTS)
