"""Where a run stands, and the summary that it ends with."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kfac_train.criteria import Criterion
from kfac_train.training.records.writers import describe


@dataclass
class RunProgress:
    """It is saved with each checkpoint."""

    step: int = 0
    epoch: float = 0.0
    train_seconds: float = 0.0
    validated_step: int | None = None
    val_metrics: dict[str, float] = field(default_factory=dict)
    best_score: float | None = None

    def place(self) -> dict[str, Any]:
        return {"step": self.step, "epoch": self.epoch, "train_seconds": self.train_seconds}

    def new_best(self, criterion: Criterion) -> float | None:
        """This step's validation score, if it has one and that beats the best so far."""
        score = self.val_metrics.get(criterion.selection_metric, math.nan)
        if math.isnan(score) or self.validated_step != self.step:
            return None
        sign = 1 if criterion.higher_is_better else -1
        return score if self.best_score is None or sign * score > sign * self.best_score else None

    def summary(self, checkpoint: Path, folder: Path, **facts: Any) -> dict[str, Any]:
        return {
            "steps": self.step,
            "train_seconds": self.train_seconds,
            "checkpoint": os.path.relpath(checkpoint, folder),
            **facts,
            **{f"val_{name}": value for name, value in self.val_metrics.items()},
        }

    def closing_message(self, checkpoint: Path, summary_file: Path, scored_on: str) -> str:
        lines = [f"Done: {self.step:,} steps in {self.train_seconds:.1f} s of training"]
        if self.val_metrics:
            lines.append(f"  {scored_on:<10}  {describe(self.val_metrics)}")
        lines += [f"  checkpoint  {checkpoint}", f"  summary     {summary_file}"]
        if (folder := summary_file.parent).joinpath("metrics.jsonl").exists():
            lines.append(f"  curves      tensorboard --logdir {folder}, or metrics.jsonl there")
        return "\n".join(lines)
