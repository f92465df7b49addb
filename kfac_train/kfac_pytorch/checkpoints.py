"""The checkpoints that kfac-pytorch's examples write: their names and their layout."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from kfac_train.runtime.errors import UsageError

FILE_PATTERN = "checkpoint_{epoch}.pth.tar"


def latest_file(log_dir: str | None, pattern: str) -> str | None:
    if not log_dir or not os.access(log_dir, os.R_OK) or not Path(log_dir).is_dir():
        return None
    expression = r"(\d+)".join(map(re.escape, re.split(r"\{epoch[^}]*\}", pattern)))
    matches = (re.fullmatch(expression, path.name) for path in Path(log_dir).iterdir())
    found = {int(m[1]) if m.groups() else 0: m[0] for m in matches if m}
    ours = any(re.fullmatch(r"checkpoint-\d{8}\.pt", name) for name in found.values())
    return str(Path(log_dir) / found[max(found)]) if found and not ours else None


def is_theirs(checkpoint: dict[str, Any]) -> bool:
    return "format_version" not in checkpoint


class TheirRun(NamedTuple):
    epoch: int
    peak_rate: float
    optimizer: dict[str, Any]
    factors: dict[str, Any] | None  # `None` unless today's library reads them.

    @classmethod
    def read(cls, checkpoint: dict[str, Any]) -> "TheirRun":
        # The newer examples save one scheduler, and the older ones a list that starts with it.
        saved = checkpoint.get("lr_scheduler") or checkpoint.get("schedulers")
        saved = saved[0] if isinstance(saved, list) else saved
        if not (isinstance(saved, dict) and "last_epoch" in saved and "optimizer" in checkpoint):
            raise UsageError("it has no optimizer or schedule, so it is not a checkpoint of a run")
        factors = checkpoint.get("preconditioner")
        if not (factors and isinstance(factors.get("layers"), dict)):
            factors = None
        return cls(saved["last_epoch"], saved["base_lrs"][0], checkpoint["optimizer"], factors)

    def state_for(self, optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
        """Their one group is in the model's order, and ours are split by weight decay."""
        state = self.optimizer["state"]
        numbers = [number for group in self.optimizer["param_groups"] for number in group["params"]]
        theirs = dict(zip(model.parameters(), numbers))
        ours = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        return {
            "state": {i: state[theirs[p]] for i, p in enumerate(ours) if theirs.get(p) in state},
            "param_groups": optimizer.state_dict()["param_groups"],
        }
