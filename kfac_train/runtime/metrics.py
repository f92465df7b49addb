"""Metrics that travel as sums with counts, and are divided once."""

import math

import torch
from torch import Tensor

from kfac_train.runtime import distributed

Number = float | Tensor


def accuracy(output: Tensor, target: Tensor) -> Tensor:
    """The share of rows whose largest score is the target."""
    return (output.argmax(-1) == target).float().mean()


def _widened(value: Number) -> Number:
    """A value fit for a long sum. A tensor stays on its device, so that nothing waits for it."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().reshape(()).to(torch.float32 if value.is_mps else torch.float64)


class Metric:
    """A mean over all updates on all ranks, weighted by `n`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.reset()

    def reset(self) -> None:
        self.total: Number = 0.0
        self.count: Number = 0.0

    def update(self, val: Number, n: Number = 1) -> None:
        """Record that `n` items had the mean `val`."""
        total = _widened(val) * _widened(n)
        if isinstance(n, Tensor):  # The mean of nothing is often nan.
            self.add(torch.where(n.reshape(()) > 0, total, 0.0), n)
        elif n:
            self.add(total, n)

    def add(self, total: Number, count: Number) -> None:
        """Record that `count` items had the sum `total`."""
        self.total = self.total + _widened(total)
        self.count = self.count + _widened(count)

    @property
    def avg(self) -> Tensor:
        """The mean, or nan if nothing was recorded. Every rank must read it."""
        total, count = distributed.sum_over_ranks([self.total, self.count])
        return torch.tensor(total / count if count else math.nan)


class MetricBag:
    """Many metrics by name. Ranks need not hold the same names, but every rank must read."""

    def __init__(self) -> None:
        self._metrics: dict[str, Metric] = {}

    def _metric(self, name: str) -> Metric:
        return self._metrics.setdefault(name, Metric(name))

    def update(self, name: str, val: Number, n: Number = 1) -> None:
        self._metric(name).update(val, n)

    def add(self, name: str, total: Number, count: Number) -> None:
        self._metric(name).add(total, count)

    def reset(self) -> None:
        self._metrics.clear()

    def sums(self) -> dict[str, tuple[float, float]]:
        """Each metric's sum and count over all ranks, in one collective."""
        own = {name: (float(m.total), float(m.count)) for name, m in self._metrics.items()}
        merged: dict[str, tuple[float, float]] = {}
        for part in distributed.gather_json(own):
            for name, (total, count) in part.items():
                before = merged.get(name, (0.0, 0.0))
                merged[name] = before[0] + total, before[1] + count
        return merged

    def averages(self) -> dict[str, float]:
        """Each metric's mean over all ranks, in one collective."""
        return {name: total / count for name, (total, count) in self.sums().items() if count}
