"""Turning a criterion's results into metrics over all ranks. Adding never reads the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfac_train.criteria import Criterion, LossTerm
from kfac_train.runtime.metrics import MetricBag, Number

_COUNTER = "counter:"
TOKENS = "num_target_elements"


def as_vector(numbers: Sequence[Number], device: torch.device) -> Tensor:
    """Numbers and scalar tensors, side by side on the device in its widest type."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    scalars = [
        number.detach().reshape(()).to(device, dtype)
        if isinstance(number, Tensor)
        else torch.full((), float(number), dtype=dtype, device=device)
        for number in numbers
    ]
    return torch.stack(scalars)


class Tally:
    def __init__(self, criterion: Criterion, device: torch.device) -> None:
        self._criterion = criterion
        self._device = device
        # For each set of names that a batch has had: total, count, total, count...
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._counts_tokens = False

    def add(self, term: LossTerm, wanted: Tensor | None = None) -> None:
        pairs: dict[str, tuple[Number, Number]] = {"loss": (term.loss.sum(), term.count)}
        for name, summand in term.summands.items():
            pairs[name] = summand if isinstance(summand, tuple) else (summand, term.count)
        counters = {self._criterion.throughput_metric_name: term.count, **term.counters}
        pairs |= {_COUNTER + name: (total, 1) for name, total in counters.items()}
        self._counts_tokens |= TOKENS in term.counters
        vector = as_vector([number for pair in pairs.values() for number in pair], self._device)
        if wanted is not None:
            vector = torch.where(wanted, vector, 0.0)
        names = tuple(pairs)
        self._sums[names] = self._sums[names] + vector if names in self._sums else vector

    def read(self, seconds: float | None = None) -> dict[str, float]:
        """The metrics since the last reading, with throughput if `seconds` is given."""
        bag = MetricBag()
        for names, vector in self._sums.items():
            for name, (total, count) in zip(names, vector.view(-1, 2).tolist()):
                bag.add(name, total, count)
        self._sums.clear()
        sums = bag.sums()
        metrics = {
            name.removeprefix(_COUNTER): total if name.startswith(_COUNTER) else total / count
            for name, (total, count) in sums.items()
            if count
        }
        if "loss" not in metrics:
            return metrics
        if self._criterion.config.reduction == "sum":
            metrics["loss_sum"] = sums["loss"][0]
        if seconds:
            name = self._criterion.throughput_metric_name
            metrics[f"{name}_per_second"] = metrics[name] / seconds
            if self._counts_tokens:
                metrics["tokens_per_second"] = metrics[TOKENS] / seconds
        return metrics | self._criterion.derived_metrics(metrics)
