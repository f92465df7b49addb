"""What `KFACOptimizer` learns from its first batch, and what it tells the user then."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kfac_train.curvature.batching import to_device
from kfac_train.curvature.caller import warn
from kfac_train.curvature.capture.statistics import Statistics
from kfac_train.curvature.layers.layer import Layer
from kfac_train.curvature.ranks import Ranks
from kfac_train.optimizer import effort
from kfac_train.optimizer.shards import is_distributed, refuse_other_parallelism


class Batch(NamedTuple):
    """Summed over ranks, so that all choose alike."""

    rows: Mapping[Layer, float]
    in_bfloat16: bool


def measure(statistics: Collection[Statistics], ranks: Ranks) -> Batch:
    counts = [sum(own.saw_bfloat16 for own in statistics), *(s.rows_offered for s in statistics)]
    if ranks.world_size > 1:
        counts = ranks.sum_numbers(to_device(counts, ranks.device, torch.float64)).tolist()
    return Batch({own.layer: rows for own, rows in zip(statistics, counts[1:])}, bool(counts[0]))


def leave_to_adam(batch: Batch, parameters: Collection[Tensor]) -> set[Tensor]:
    """The matrices that have too few rows to be worth their step, with a warning if any have."""
    # A sharded state is loaded into a blank one, so its form must follow from shapes alone.
    if any(map(is_distributed, parameters)):
        return set()
    if weights := effort.with_few_rows(batch.rows):
        share = sum(w.numel() for w in weights) / sum(p.numel() for p in parameters)
        warn(
            f"with a batch this small, K-FAC would more than double the work on {share:.0%} of "
            "the weights, so they take AdamW's step. To precondition them, start with a larger "
            "batch, or give adam_for_few_rows=False (--no-adam-for-few-rows)"
        )
    return weights


def check_parameters(model: nn.Module, parameters: Collection[Tensor]) -> None:
    """A framework may have wrapped the model, or replaced parameters, since the optimizer came."""
    refuse_other_parallelism(model)
    own = set(model.parameters())
    trained = {p for p in own if p.grad is not None}
    if own.isdisjoint(parameters) or (trained and trained.isdisjoint(parameters)):
        warn(
            "none of KFACOptimizer's parameters is one that the model trains: make the "
            "optimizer after adding adapters or assigning new weights. Wrappers that flatten "
            "parameters, such as DeepSpeed's, are not supported"
        )
