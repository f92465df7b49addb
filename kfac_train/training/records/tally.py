"""Turning a criterion's results into metrics over all ranks."""

from kfac_train.criteria import Criterion, LossTerm
from kfac_train.runtime.metrics import MetricBag

_COUNTER = "counter:"


class Tally:
    def __init__(self, criterion: Criterion) -> None:
        self._criterion = criterion
        self._bag = MetricBag()

    def add(self, term: LossTerm) -> None:
        self._bag.add("loss", term.loss.sum(), term.count)
        for name, summand in term.summands.items():
            self._bag.add(name, *(summand if isinstance(summand, tuple) else (summand, term.count)))
        counters = {self._criterion.throughput_metric_name: term.count, **term.counters}
        for name, total in counters.items():
            self._bag.add(_COUNTER + name, total, 1)

    def read(self, seconds: float | None = None) -> dict[str, float]:
        """The metrics since the last reading, with throughput if `seconds` is given."""
        sums = self._bag.sums()
        self._bag.reset()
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
        return metrics | self._criterion.derived_metrics(metrics)
