"""How well a run uses its machine: time in the update, memory, and a card's arithmetic."""

import contextlib
import re
import sys
import time
from collections.abc import Iterator

import torch

# Dense bfloat16 FLOP/s. A card has the first entry whose words are all in its name.
PEAK_FLOPS = {
    "A100": 312e12,
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "B200": 2250e12,
    "GB200": 2500e12,
    "L40S": 362e12,
}


def peak_flops(device: torch.device) -> float | None:
    """The card's peak. It is `None` for a CPU, an unknown card, or a share of a card."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    words = set(re.split(r"[\s-]+", name))
    # A MIG slice is named like "A100-SXM4-40GB MIG 1g.5gb", and a virtual GPU like "A100-4C".
    if "MIG" in words or re.search(r"-\d+[ABCQ]$", name):
        return None
    return next((peak for card, peak in PEAK_FLOPS.items() if set(card.split()) <= words), None)


def peak_memory_bytes(device: torch.device) -> dict[str, float]:
    """The peak of this rank's tensors on a card, or of the whole process on a CPU."""
    if device.type == "cuda":
        return {"peak_memory_bytes": torch.cuda.max_memory_allocated(device)}
    if sys.platform == "win32":
        return {}
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return {"peak_memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}


class _HostEvent:
    """A CPU does its work at once, so its clock serves as a card's event does."""

    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._seconds - self._seconds)


class Stopwatch:
    """Adds up spans of the device's time, and waits for it only when read."""

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        self._spans: list[tuple[_HostEvent, _HostEvent]] = []

    def _mark(self) -> _HostEvent:
        event = torch.cuda.Event(enable_timing=True) if self._on_card else _HostEvent()
        event.record()
        return event  # type: ignore[return-value]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start = self._mark()
        yield
        self._spans.append((start, self._mark()))

    def read_seconds(self) -> float:
        spans, self._spans = self._spans, []
        if spans:
            spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / 1000
