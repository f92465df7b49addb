"""`race`: the comparison of optimizers, for a training loop of the user's own."""

import contextlib
import dataclasses
import functools
import numbers
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from kfac_train.comparison import report, search, targets
from kfac_train.comparison.conditions import Conditions
from kfac_train.comparison.ledger import ResultLedger, key_of
from kfac_train.comparison.opened_files import OpenedFiles
from kfac_train.comparison.outcome import ArmResult, Outcome, RunResult
from kfac_train.comparison.race_arms import DEFAULT_ARMS, Factory, RaceArm, choose_arms
from kfac_train.comparison.timing import describe_machine
from kfac_train.comparison.user_loop import Train, UserLoop
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError

SEARCH_SEED = 0
# No run is longer than `steps`, since the user's data may not last longer.
BUDGETS = (0.15, 0.25, 0.4, 0.55, 0.7, 0.85, 1.0)
# The first trials scale the guessed rates by these factors, which reach down to fine-tuning's.
SWEEP = (1, 0.1, 10, 0.01)
RATE_FACTOR = 3.0
MAX_RETREATS = 3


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
    trials: int = 16,
    seeds: int = 3,
    higher_is_better: bool = False,
    log_dir: str | os.PathLike[str] | None = None,
) -> RaceResult:
    """Race `KFACOptimizer`, with no tuning, against tuned rivals on your own training loop.

    Args:
        train: Called as `train(make_optimizer, steps, seed)`. It builds a new model, gets its
            optimizer from `make_optimizer(model)`, takes `steps` optimizer steps, and returns a
            held-out score. The optimizer's schedule advances by itself.
        steps: The length of a full run.
        arms: Any of "kfac-optimizer", "adamw", "muon" and "sgd", and functions
            `factory(model, lr, weight_decay)` that return an optimizer. A dict names them.
        trials: The search's runs for each rival. More are added while its best rate is the
            highest or lowest that was tried. With 0, the rivals are not tuned.
        seeds: The scored runs of each arm at each length, on seeds that the search did not use.
        higher_is_better: Whether the score is like an accuracy rather than a loss.
        log_dir: A folder for the report, a plot and the finished runs. The same call with the
            same folder then runs only what is missing.
    """
    if not callable(train):
        raise UsageError("train must be a function train(make_optimizer, steps, seed)")
    for name, count, least in (("steps", steps, 1), ("trials", trials, 0), ("seeds", seeds, 1)):
        if not isinstance(count, numbers.Integral) or count < least:
            raise UsageError(f"{name} is a count, and must be {least} or more, not {count!r}")
    if distributed.world_size() > 1:
        raise UsageError("race runs in one process: start it with python, not torchrun")
    folder = None if log_dir is None else Path(log_dir)
    counts = int(steps), int(trials), int(seeds)
    outcome = _Race(train, choose_arms(arms), *counts, higher_is_better, folder).run()
    if folder:
        outcome.write(folder)
        report.write_files(outcome, folder)
    return RaceResult(outcome)


class _Race:
    def __init__(
        self,
        train: Train,
        arms: dict[str, RaceArm],
        steps: int,
        trials: int,
        seeds: int,
        higher_is_better: bool,
        folder: Path | None,
    ) -> None:
        self.loop = UserLoop(train)
        self.arms, self.steps, self.trials, self.seeds = arms, steps, trials, seeds
        rivals = [name for name, arm in arms.items() if arm.rates]
        # How many shorter runs an arm needs depends on its scores, so this is a guess.
        planned = steps * (len(rivals) * trials + len(arms) * seeds * 2.2)
        self.ledger = ResultLedger(folder, round(planned))
        # Seconds come from each run's own clock, so a run from another machine is of no use.
        machine = describe_machine(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        self.files = OpenedFiles()
        self.conditions = {
            name: Conditions(
                {"the machine": machine},
                {"train": train} | ({name: arm.factory} if arm.factory else {}) if folder else {},
                self.files,
            )
            for name, arm in arms.items()
        }
        adamw = [name for name, arm in arms.items() if arm.optimizer == "AdamW"]
        self.outcome = Outcome(
            title=f"A race of {steps} steps",
            command=f"race(train, {steps}, arms={list(arms)}, trials={trials}, seeds={seeds}, "
            f"higher_is_better={higher_is_better})",
            machine=machine,
            metric="score",
            higher_is_better=higher_is_better,
            baselines=(adamw or rivals[-1:] or list(arms))[:1],
            arms=[ArmResult(n, a.uses_kfac, steps, optimizer=a.optimizer) for n, a in arms.items()],
            scored_on="held-out",
            made_by="race",
        )

    def run(self) -> Outcome:
        outcome = self.outcome
        console.say(f"Racing {', '.join(self.arms)} for {self.steps} steps")
        for arm in outcome.arms:
            self._tune(arm)
        # The arms take turns, so that a change in the machine's load reaches all their clocks.
        for seed in range(1, self.seeds + 1):
            for arm in outcome.arms:
                arm.runs.append(self._scored_run(arm, self.steps, seed))
        for arm in outcome.arms:
            self._retreat_from_divergence(arm)
            arm.python = self.arms[arm.name].python.format(total_steps=self.steps, **arm.settings)
        for arm in outcome.arms:
            targets.run_budgets(outcome, arm, BUDGETS, self._score)
        outcome.machine = outcome.arms[0].runs[0].machine
        outcome.notes += self.ledger.notes()
        return outcome

    def _run(
        self, arm: ArmResult, settings: search.Settings, steps: int, seed: int, label: str
    ) -> RunResult:
        make = functools.partial(self.arms[arm.name].make, settings=settings, steps=steps)

        def train() -> RunResult:
            with self.files.watching() if self.ledger.folder else contextlib.nullcontext():
                result = self.loop.run(make, steps, seed, label)
            for conditions in self.conditions.values():
                conditions.note_run()
            return result

        key = key_of(arm.name, self.arms[arm.name].python, sorted(settings.items()), steps, seed)
        return self.ledger.run(key, self.conditions[arm.name], label, steps, train)

    def _tune(self, arm: ArmResult) -> None:
        """Find the rates' order of magnitude first, and then search all settings around them."""
        spec = self.arms[arm.name]
        rates = list(spec.rates)
        arm.settings = start = spec.rates | search.centre(spec.ranges)
        if not (rates and self.trials):
            return

        def score(settings: search.Settings, label: str) -> float | None:
            tried = ", ".join(f"{name} {value:g}" for name, value in settings.items())
            label += f" ({tried})"
            return self._run(arm, settings, self.steps, SEARCH_SEED, label).score

        found = search.Search(arm, self.outcome.higher_is_better, score)
        for factor in SWEEP[: self.trials]:
            found.attempt(search.scaled(start, rates, factor))
        found.extend(rates, 10 if self.trials >= len(SWEEP) else RATE_FACTOR)
        if all(trial.score is None for trial in found.trials):
            return
        for name in rates:
            if len(found.trials) + 2 <= self.trials:
                found.try_both_sides(name, RATE_FACTOR)
        near = {n: (arm.settings[n] / RATE_FACTOR, arm.settings[n] * RATE_FACTOR) for n in rates}
        arm.ranges = near | dict(spec.ranges)
        while len(found.trials) < self.trials:
            history = [dataclasses.astuple(trial) for trial in found.trials]
            key = key_of(arm.name, arm.ranges, history, self.outcome.higher_is_better)
            found.attempt(self.ledger.propose(key, self.conditions[arm.name], found.propose))
        arm.at_edge = [name for name in rates if not found.extend([name], RATE_FACTOR)]
        arm.at_edge += search.at_edge(arm.settings, spec.ranges)

    def _retreat_from_divergence(self, arm: ArmResult) -> None:
        """The best rate on one seed can be too high on another, and anyone would then lower it."""
        if all(trial.score is None for trial in arm.trials):
            return
        for _ in range(MAX_RETREATS):
            if targets.mean_score(arm.runs) is not None:
                return
            self.outcome.notes.append(
                f"{arm.name} diverged on a new seed at lr {arm.settings['lr']:g}, so it was scored "
                "again at half that rate."
            )
            arm.settings = search.scaled(arm.settings, list(self.arms[arm.name].rates), 0.5)
            arm.runs.clear()
            self._score(arm, 1.0)

    def _scored_run(self, arm: ArmResult, steps: int, seed: int) -> RunResult:
        return self._run(arm, arm.settings, steps, seed, f"{arm.name}, {steps} steps, seed {seed}")

    def _score(self, arm: ArmResult, share: float) -> list[float | None]:
        steps = max(1, round(share * self.steps))
        if not arm.runs_of(steps):
            arm.runs += [self._scored_run(arm, steps, seed) for seed in range(1, self.seeds + 1)]
        return [run.score for run in arm.runs_of(steps)]
