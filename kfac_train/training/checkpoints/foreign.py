"""Resuming from a checkpoint that kfac-pytorch's examples wrote."""

from typing import Any

from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints.resume import restore_optimizer
from kfac_train.training.learner import Learner
from kfac_train.training.plan import Plan
from kfac_train.training.records.progress import Progress


def is_foreign(checkpoint: dict[str, Any]) -> bool:
    return "format_version" not in checkpoint


def _scheduler(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The newer examples save one scheduler, and the older ones a list that starts with it."""
    saved = checkpoint.get("lr_scheduler") or checkpoint.get("schedulers")
    saved = saved[0] if isinstance(saved, list) else saved
    if not isinstance(saved, dict) or "last_epoch" not in saved or "optimizer" not in checkpoint:
        raise UsageError("it has no optimizer or schedule, so it is not a checkpoint of a run")
    return saved


def adopt(checkpoint: dict[str, Any], learner: Learner, plan: Plan) -> Progress:
    """Take all but the weights, and say what cannot carry over."""
    scheduler = _scheduler(checkpoint)
    epoch = scheduler["last_epoch"]
    step = epoch * plan.steps_per_epoch
    if step > plan.total_steps:
        raise UsageError(
            f"it was saved after epoch {epoch}, past the end of this run: give the job's --epochs, "
            "or --preset kaisa"
        )
    restore_optimizer(learner.optimizer, learner.scheduler, _regrouped(checkpoint, learner), step)
    notes = [f"a kfac-pytorch checkpoint: its weights, momentum and epoch ({epoch}) carry over"]
    notes.append(
        "its data order does not, and its schedule's shape comes from this command's flags"
    )
    if (rate := scheduler["base_lrs"][0]) != learner.scheduler.base_lrs[0]:
        notes.append(
            f"its peak rate was {rate:g}, and --base-lr now gives {learner.scheduler.base_lrs[0]:g}"
        )
    preconditioner, factors = learner.preconditioner, checkpoint.get("preconditioner")
    if preconditioner and learner.options.kfac_backend == "native":
        preconditioner.load_state_dict(preconditioner.state_dict() | {"steps": step})
        notes.append("its K-FAC factors are on another scale, and are gathered afresh")
    elif preconditioner and factors and isinstance(factors.get("layers"), dict):
        preconditioner.load_state_dict(factors)
    elif preconditioner:
        notes.append("it has no K-FAC factors that the library reads, so they are gathered afresh")
    console.warn("; ".join(notes))
    return Progress(step=step, epoch=epoch)


def _regrouped(checkpoint: dict[str, Any], learner: Learner) -> dict[str, Any]:
    """Its one group is in the model's order, and ours are split by weight decay."""
    if learner.options.optimizer != "sgd":
        raise UsageError(f"its momentum is SGD's, and --optimizer is {learner.options.optimizer}")
    saved = checkpoint["optimizer"]
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    theirs = dict(zip(learner.model.parameters(), numbers))
    ours = [parameter for group in learner.optimizer.param_groups for parameter in group["params"]]
    state = {
        i: saved["state"][theirs[p]] for i, p in enumerate(ours) if theirs.get(p) in saved["state"]
    }
    return {"state": state, "param_groups": learner.optimizer.state_dict()["param_groups"]}
