"""What ends a run early: a signal, or divergence."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from kfac_train.data.examples import STOP_SIGNALS
from kfac_train.preconditioner.curvature.batching import are_finite

# One bad batch is skipped. This many in a row, or a few at the very end, is divergence.
BAD_STEPS_TO_STOP = 10
BAD_STEPS_TO_DISTRUST = 3
EXPLOSION_FACTOR = 100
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

    def record(self, loss: float, *, applied: bool, overflow_expected: bool) -> None:
        if self.first_loss is None and math.isfinite(loss):
            self.first_loss = loss
        sane = loss < EXPLOSION_FACTOR * max(1.0, abs(self.first_loss or 0.0))
        good = sane and (applied or overflow_expected)
        self.bad_steps_in_a_row = 0 if good else self.bad_steps_in_a_row + 1
        self.skipped_steps += not applied


def all_finite(tensors: Iterable[Tensor | None]) -> bool:
    """With one host synchronisation."""
    return bool(are_finite([t for t in tensors if t is not None and t.is_floating_point()]).all())
