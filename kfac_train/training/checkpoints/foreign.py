"""Going on from a run of kfac-pytorch's examples."""

from kfac_train.kfac_pytorch.checkpoints import TheirRun
from kfac_train.runtime import console
from kfac_train.runtime.errors import UsageError
from kfac_train.training.checkpoints.resume import restore_optimizer
from kfac_train.training.learner import Learner
from kfac_train.training.plan import Plan
from kfac_train.training.records.progress import RunProgress


def adopt(theirs: TheirRun, learner: Learner, plan: Plan) -> RunProgress:
    """Take all but the weights, and say what cannot carry over."""
    options, epoch = learner.options, theirs.epoch
    step = epoch * plan.steps_per_epoch
    if step > plan.total_steps:
        raise UsageError(
            f"it was saved after epoch {epoch}, past the end of this run: give the job's --epochs, "
            "or --preset kaisa"
        )
    if options.optimizer != "sgd":
        raise UsageError(f"its momentum is SGD's, and --optimizer is {options.optimizer}")
    momentum = theirs.state_for(learner.optimizer, learner.model)
    restore_optimizer(learner.optimizer, learner.scheduler, momentum, step)
    notes = [
        f"a kfac-pytorch checkpoint: its weights, momentum and epoch ({epoch}) carry over",
        "its data order does not, and its schedule's shape comes from this command's flags",
    ]
    if theirs.peak_rate != options.lr:
        notes.append(f"its peak rate was {theirs.peak_rate:g}, and this run's is {options.lr:g}")
    preconditioner = learner.preconditioner
    if preconditioner and options.kfac_backend == "native":
        preconditioner.load_state_dict(preconditioner.state_dict() | {"steps": step})
        notes.append("its K-FAC factors are on another scale, and are gathered afresh")
    elif preconditioner and theirs.factors:
        preconditioner.load_state_dict(theirs.factors)
    elif preconditioner:
        notes.append("it has no K-FAC factors that the library reads, so they are gathered afresh")
    console.warn("; ".join(notes))
    return RunProgress(step=step, epoch=epoch)
