"""What ends a run early: a signal, or divergence."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kfac_train.curvature.batching import are_finite
from kfac_train.data.examples import STOP_SIGNALS
from kfac_train.runtime import distributed
from kfac_train.runtime.shards import is_sharded, local_part

# One bad batch is skipped. This many in a row, or a few at the very end, is divergence.
BAD_STEPS_TO_STOP = 10
BAD_STEPS_TO_DISTRUST = 3
EXPLOSION_FACTOR = 100
FAR_ABOVE_FACTOR = 2
RECENT_STEPS = 5
INSIST_AFTER_SECONDS = 2


class StopRequest:
    """Remembers SIGTERM, SIGUSR1 or Ctrl-C, for the trainer to act on between steps."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._first_at = math.inf

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._remember) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _remember(self, number: int, frame: object) -> None:
        # A launcher may pass on the same Ctrl-C at once. A later one is a person insisting.
        if number == signal.SIGINT and time.monotonic() - self._first_at > INSIST_AFTER_SECONDS:
            raise KeyboardInterrupt
        self._first_at = min(self._first_at, time.monotonic())
        self.signal_number = number


@dataclass
class Health:
    """Judges steps by their loss over all ranks, so that all ranks reach the same verdict."""

    first_loss: float | None = None
    bad_steps_in_a_row: int = 0
    skipped_steps: int = 0
    recent_losses: list[float] = field(default_factory=list)

    def record(self, loss: float, *, applied: bool, overflow_expected: bool) -> None:
        if math.isfinite(loss):
            self.first_loss = loss if self.first_loss is None else self.first_loss
            self.recent_losses = [*self.recent_losses, loss][-RECENT_STEPS:]
        sane = loss < EXPLOSION_FACTOR * self._yardstick
        good = sane and (applied or overflow_expected)
        self.bad_steps_in_a_row = 0 if good else self.bad_steps_in_a_row + 1
        self.skipped_steps += not applied

    @property
    def _yardstick(self) -> float:
        return max(1.0, abs(self.first_loss or 0.0))

    def far_above_first_loss(self) -> str | None:
        """In words, if the last few losses all are."""
        if min(self.recent_losses, default=0.0) <= FAR_ABOVE_FACTOR * self._yardstick:
            return None
        return f"the loss began at {self.first_loss:.3g} and ends at {self.recent_losses[-1]:.3g}"


def all_finite(tensors: Iterable[Tensor | None], device: torch.device) -> Tensor:
    """The answer stays on the device. Of sharded tensors, every rank must ask."""
    floating = [t for t in tensors if t is not None and t.is_floating_point()]
    finite = are_finite([local_part(t) for t in floating]).all().to(device)
    return distributed.summed((~finite).int()) == 0 if any(map(is_sharded, floating)) else finite
