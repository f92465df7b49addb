"""Finding the checkpoint to start from, and taking a run up where it left off."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints.file import parse_checkpoint, peek_settings, read_bytes
from kfac_train.training.checkpoints.run_folder import Checkpoints
from kfac_train.training.skipping import takes_found_inf

SET_BY_FLAGS = ("params", "lr", "initial_lr", "weight_decay")
MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq")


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


def stored_settings(folder: Path, named: str | None, eval_only: bool) -> dict[str, Any]:
    """The settings of the checkpoint that `find_checkpoint` will choose, without its tensors.

    Whatever is wrong with a file is left for `find_checkpoint` to say.
    """
    own = None
    if os.path.isdir(folder) and os.access(folder, os.R_OK) and not (named and eval_only):
        found = map(peek_settings, Checkpoints(folder).newest_first())
        own = next((settings for settings in found if settings is not None), None)
    if named is None or (own and own.get("resume") == named):
        return own or {}
    return peek_settings(Path(named)) or {}


def restore_optimizer(
    optimizer: Optimizer,
    scheduler: LambdaLR,
    saved: dict[str, Any],
    step: int,
    *,
    keep_own_settings: bool = False,
) -> None:
    """Take the saved moments, but today's settings: the schedule is a function of the step."""
    today = optimizer.state_dict()["param_groups"]
    if [len(g["params"]) for g in today] != [len(g["params"]) for g in saved["param_groups"]]:
        raise UsageError("its optimizer has other parameters than this run's")
    if keep_own_settings:
        today = [{name: g[name] for name in SET_BY_FLAGS if name in g} for g in today]
    # Some optimizers count their steps in their groups.
    groups = [old | new for old, new in zip(saved["param_groups"], today)]
    for old, group in zip(saved["param_groups"], groups):
        # KFACOptimizer's automatic step measures `lr` against the highest that it has seen.
        if old.get("lr_is_named") is False and group["lr_is_named"] is False:
            group["highest_lr"] = old["highest_lr"]
    optimizer.load_state_dict(saved | {"param_groups": groups})
    if takes_found_inf(optimizer):
        _lay_out_like_weights(optimizer)
    rates = [base * factor(step) for base, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas)]
    for group, rate in zip(optimizer.param_groups, rates):
        group["lr"] = rate
    position = {"last_epoch": step, "_step_count": step + 1, "_last_lr": rates}
    scheduler.load_state_dict(scheduler.state_dict() | position)


def _lay_out_like_weights(optimizer: Optimizer) -> None:
    """Fused kernels walk a weight's memory and its moments' side by side, whatever the strides."""
    for weight, state in optimizer.state.items():
        for name in state.keys() & set(MOMENTS) if isinstance(weight, Tensor) else ():
            moment = state[name]
            dense = isinstance(moment, Tensor) and not moment.is_sparse
            if dense and moment.shape == weight.shape and moment.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=moment.dtype).copy_(moment)
