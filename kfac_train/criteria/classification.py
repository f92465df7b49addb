"""Cross-entropy with label smoothing."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kfac_train.criteria.base import Criterion, CriterionsFactory, LossTerm
from kfac_train.runtime.scores import IGNORE_INDEX, smoothed_loss, target_scores
from kfac_train.settings.options import FRACTION, option


class LabelSmoothLoss(nn.Module):
    """Cross-entropy where the target has probability 1 − s and each other class s / (C − 1).

    torch spreads its smoothing over all classes, the target too, so this equals
    `F.cross_entropy(..., label_smoothing=s * C / (C - 1))`. Classes are the last dimension.
    The mean is over targets that are not ignored, and is 0 if all are.
    """

    def __init__(
        self,
        smoothing: float = 0.0,
        *,
        ignore_index: int = IGNORE_INDEX,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must be between 0 and 1, not {smoothing}")
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        self.smoothing = smoothing
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        kept = target != self.ignore_index
        scores = target_scores(output, target, kept, with_others=self.smoothing > 0)
        losses = smoothed_loss(scores, self.smoothing)
        if self.reduction == "none":
            return losses
        return losses.sum() / (kept.sum().clamp_min(1) if self.reduction == "mean" else 1)


@dataclass(frozen=True)
class SmoothingOptions:
    label_smoothing: float = option(0.0, "probability moved to the wrong classes", FRACTION)


@CriterionsFactory.register("cross_entropy")
class CrossEntropy(Criterion):
    """For batches of (inputs, class numbers)."""

    Options = SmoothingOptions  # type: ignore[assignment]
    selection_metric = "accuracy"
    higher_is_better = True

    def forward(self, batch: Any) -> LossTerm:
        inputs, targets = batch
        output = self.model(inputs)
        logits = getattr(output, "logits", output)
        smoothing = self.options.label_smoothing
        kept = targets != IGNORE_INDEX
        scores = target_scores(logits, targets, kept, with_others=smoothing > 0)
        correct = torch.sum(logits.argmax(-1) == targets)
        loss = smoothed_loss(scores, smoothing).sum()
        return LossTerm(
            loss,
            kept.sum(),
            summands={"accuracy": correct, "nll": -scores.target.sum()},
            counters={"ignored_targets": (~kept).sum()},
        )
