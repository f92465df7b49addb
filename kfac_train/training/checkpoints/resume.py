"""Finding the checkpoint to start from, and taking a run up where it left off."""

import dataclasses
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.options import flag
from kfac_train.training.checkpoints.file import parse_checkpoint, read_bytes
from kfac_train.training.checkpoints.run_folder import Checkpoints
from kfac_train.training.options import TrainingOptions

# Saved and compared with the settings, though no flag sets them.
COUNTS = {"world_size": "the number of processes", "examples": "the number of training examples"}


def find_checkpoint(
    folder: Path, named: str | None, eval_only: bool
) -> tuple[Path, dict[str, Any]] | None:
    """Rank 0 chooses and reads it, so that other nodes need not see the folder."""

    def choose() -> tuple[Path, bytes] | None:
        try:
            newest = None if named and eval_only else Checkpoints(folder).newest()
        except UsageError:
            if named is None:
                raise
            newest = None
        # A requeued job has the same --resume, and must go on from its own later progress.
        if newest and (named is None or newest[2].get("settings", {}).get("resume") == named):
            return newest[:2]
        if named is None:
            return None
        try:
            return Path(named), read_bytes(Path(named))
        except UsageError as error:
            raise UsageError(f"--resume: {error}") from None

    found = distributed.from_rank_zero(choose)
    return found and (found[0], parse_checkpoint(found[1], found[0]))


def compare_settings(
    saved: dict[str, Any], current: dict[str, Any], options: TrainingOptions
) -> None:
    """Name each setting that changed, and refuse those that the saved state cannot follow."""
    policy = {f.name: f.metadata.get("on_resume") for f in dataclasses.fields(options)}
    if "kfac_update_freq" in saved and bool(saved["kfac_update_freq"]) != bool(
        options.kfac_update_freq
    ):
        policy["kfac_update_freq"] = "refuse"
    # Scoring does not depend on how the model was trained.
    training = {f.name for f in dataclasses.fields(TrainingOptions)} - {"holdout", "precision"}
    if options.eval_only:
        policy |= dict.fromkeys(training | set(COUNTS), "ignore")
    changes = {
        name: f"{COUNTS.get(name) or flag(name)} was {saved[name]!r} and is now {value!r}"
        for name, value in current.items()
        if name in saved and saved[name] != value and policy.get(name) != "ignore"
    }
    if refused := [text for name, text in changes.items() if policy.get(name) == "refuse"]:
        raise UsageError(
            f"{'; '.join(refused)}. Change it back, or start afresh in a new --log-dir"
        )
    for text in changes.values():
        console.warn(f"resuming with a changed setting: {text}")


def restore_optimizer(
    optimizer: Optimizer, scheduler: LambdaLR, saved: dict[str, Any], step: int
) -> None:
    """Take the saved moments, but today's settings: the schedule is a function of the step."""
    groups = optimizer.state_dict()["param_groups"]
    if [len(g["params"]) for g in groups] != [len(g["params"]) for g in saved["param_groups"]]:
        raise UsageError("its optimizer has other parameters than this run's")
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    rates = [base * factor(step) for base, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas)]
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate
    position = {"last_epoch": step, "_step_count": step + 1, "_last_lr": rates}
    scheduler.load_state_dict(scheduler.state_dict() | position)
