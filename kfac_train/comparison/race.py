"""`race`: the comparison of optimizers, for a training loop of the user's own."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from kfac_train.comparison import report, targets
from kfac_train.comparison.ledger import key_of, open_ledger
from kfac_train.comparison.outcome import ArmResult, Outcome, RunResult
from kfac_train.comparison.race_arms import DEFAULT_ARMS, Factory, RaceArm, choose_arms
from kfac_train.comparison.search import Settings
from kfac_train.comparison.study import Study
from kfac_train.comparison.timing import describe_machine
from kfac_train.comparison.user_loop import Train, UserLoop
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError

# No run is longer than `steps`, since the user's data may not last longer.
BUDGETS = (0.15, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0)


@dataclasses.dataclass(frozen=True, repr=False)
class RaceResult:
    """Print it for the report. `outcome` holds every trial and every run."""

    outcome: Outcome

    @property
    def scores(self) -> dict[str, float | None]:
        """Each arm's mean score at full length, or `None` if it diverged."""
        return {a.name: targets.mean_score(a.runs_of(a.full_steps)) for a in self.outcome.arms}

    def __repr__(self) -> str:
        return report.for_terminal(self.outcome)


def race(
    train: Train,
    steps: int,
    *,
    arms: Iterable[str | Factory] | Mapping[str, str | Factory] = DEFAULT_ARMS,
    trials: int = 24,
    seeds: int = 3,
    higher_is_better: bool = False,
    baselines: Iterable[str] = (),
    budgets: Iterable[float] = BUDGETS,
    log_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
) -> RaceResult:
    """Race `KFACOptimizer`, with no tuning, against tuned rivals on your own training loop.

    Args:
        train: Called as `train(make_optimizer, steps, seed)`. It builds a new model, gets its
            optimizer from `make_optimizer(model)`, takes `steps` optimizer steps, and returns a
            held-out score. The optimizer's schedule advances by itself.
        steps: The length of a full run.
        arms: Any of "kfac-optimizer", "adamw", "muon" and "sgd", and functions that return an
            optimizer: `factory(model, lr, weight_decay)` is searched and scheduled. One that takes
            `total_steps` schedules itself, and one without `lr` is not searched. A dict names them.
        trials: The search's runs for each rival. More are added while its best rate is the
            highest or lowest that was tried. With 0, no rival is tuned and there is no verdict.
        seeds: The scored runs of each arm at each length, on seeds from 1 up. The search uses 0.
        higher_is_better: Whether the score is like an accuracy rather than a loss.
        baselines: The arms whose final scores are targets. By default AdamW, or the last rival.
        budgets: The lengths of run that may bracket a target, as shares of `steps`.
        log_dir: A folder for the report, a plot and the finished runs. What an earlier race left
            there is moved to a subfolder.
        resume: Reuse the finished runs in `log_dir`. You vouch that `train` and its data are the
            same as they were.
    """
    if not callable(train):
        raise UsageError("train must be a function train(make_optimizer, steps, seed)")
    for name, count, least in (("steps", steps, 1), ("trials", trials, 0), ("seeds", seeds, 1)):
        if not isinstance(count, numbers.Integral) or count < least:
            raise UsageError(f"{name} is a count, and must be {least} or more, not {count!r}")
    shares = list(budgets) if isinstance(budgets, Iterable) else [budgets]
    if not all(isinstance(share, numbers.Real) and 0 < share < torch.inf for share in shares):
        raise UsageError(f"budgets are shares of steps, and must be positive, not {budgets!r}")
    if resume and log_dir is None:
        raise UsageError("resume=True needs the log_dir of an earlier race")
    if distributed.world_size() > 1:
        raise UsageError("race runs in one process: start it with python, not torchrun")
    chosen, loop, steps = choose_arms(arms), UserLoop(train), int(steps)
    folder = None if log_dir is None else Path(log_dir)
    # Seconds come from each run's own clock, so a run from another machine is of no use.
    machine = describe_machine(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    outcome = Outcome(
        title=f"A race of {steps} steps",
        command=f"race(train, {steps}, arms={list(chosen)}, trials={trials}, seeds={seeds}, "
        f"higher_is_better={higher_is_better})",
        machine=machine,
        metric="score",
        higher_is_better=higher_is_better,
        baselines=_choose_baselines(baselines, chosen),
        arms=[ArmResult(n, a.uses_kfac, steps, optimizer=a.optimizer) for n, a in chosen.items()],
        scored_on="held-out",
        made_by="race",
    )

    def run(arm: ArmResult, settings: Settings, length: int, seed: int, label: str) -> RunResult:
        make = functools.partial(chosen[arm.name].make, settings=settings, steps=length)
        key = key_of(arm.name, chosen[arm.name].python, settings, length, seed)
        call = functools.partial(loop.run, make, length, seed, label)
        return ledger.run(key, {"the machine": machine}, label, length, call)

    spaces = {name: arm.space for name, arm in chosen.items()}
    study = Study(outcome, spaces, run, int(trials), int(seeds), shares)
    with open_ledger(folder, resume) as ledger:
        console.say(f"Racing {', '.join(chosen)} for {steps} steps")
        ledger.steps_left = steps * sum(study.planned_runs())
        study.tune()
        study.score()
        for arm in outcome.arms:
            arm.python = chosen[arm.name].python.format(total_steps=steps, **arm.settings)
        outcome.machine = outcome.arms[0].runs[0].machine
        outcome.notes += ledger.notes()
        if folder:
            outcome.write(folder)
            report.write_files(outcome, folder)
    return RaceResult(outcome)


def _choose_baselines(given: Iterable[str], arms: Mapping[str, RaceArm]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in set(names) - set(arms):
        raise UsageError(f"the baseline {name!r} is not one of the arms: {', '.join(arms)}")
    adamw = [name for name, arm in arms.items() if arm.optimizer == "AdamW"]
    rivals = [name for name, arm in arms.items() if arm.space.start]
    return names or (adamw or rivals[-1:] or list(arms)[-1:])[:1]
