"""Measurements that show whether K-FAC is doing anything. They are taken only on request."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_UNTIMED = contextlib.nullcontext()


class PhaseTimer:
    """Times the phases of a step. While it is disabled, it never synchronises with a GPU."""

    def __init__(self) -> None:
        self.enabled = self.with_layers = False
        self.seconds: dict[str, float] = defaultdict(float)

    def start(self, *, with_layers: bool = True) -> None:
        """Time the next step. `with_layers` adds per-layer measures, which are much slower."""
        self.enabled, self.with_layers = True, with_layers
        self.seconds.clear()

    @property
    def measures_layers(self) -> bool:
        return self.enabled and self.with_layers

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self._timed(name) if self.enabled else _UNTIMED

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = self.now()
        yield
        self.seconds[name] += self.now() - start

    @contextlib.contextmanager
    def pause(self, name: str) -> Iterator[None]:
        """Leave a block out of the time of the enclosing phase `name`."""
        start = self.now()
        yield
        self.seconds[name] -= self.now() - start

    @staticmethod
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()


def measure_layer(
    name: str,
    gradient: Tensor,
    direction: Tensor,
    scale: Tensor,
    factors: Sequence[Tensor],
    shifts: Sequence[Tensor],
) -> dict[str, float]:
    """One layer's diagnostics, keyed `<measure>/<layer>`."""
    raw, solved = gradient.double().flatten(), direction.double().flatten()
    measures = {"scale": scale.item()}
    if lengths := (raw.norm() * solved.norm()).item():
        cosine = min(1.0, max(-1.0, raw.dot(solved).item() / lengths))
        measures["angle_degrees"] = math.degrees(math.acos(cosine))
    for side, factor, shift in zip(("input", "output"), factors, shifts):
        with contextlib.suppress(torch.linalg.LinAlgError):
            measures[f"{side}_condition"] = _condition(factor, shift)
    return {f"{measure}/{name or 'model'}": value for measure, value in measures.items()}


def _condition(factor: Tensor, shift: Tensor) -> float:
    """The condition number of the damped factor, in the group where it is largest."""
    values = factor if factor.shape[-1] == 1 else torch.linalg.eigvalsh(factor)
    values = values.flatten(1).clamp_min(0) + shift[:, None]
    return (values.amax(1) / values.amin(1)).max().item()
