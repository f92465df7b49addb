"""`compare` from start to end: the search, the scored runs and the timing pass."""

import math
import shlex
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from kfac_train.arms.factory import is_factory
from kfac_train.arms.kfac_options import asks_for_curvature, flags_of_the_preconditioner_alone
from kfac_train.arms.registry import ARMS, select_arm
from kfac_train.comparison import targets
from kfac_train.comparison.ledger import Ledger, key_of
from kfac_train.comparison.options import CompareOptions
from kfac_train.comparison.outcome import ArmResult, Outcome, RunResult
from kfac_train.comparison.recipe_runs import RecipeRunner, job_key
from kfac_train.comparison.search import Search, Settings, Space
from kfac_train.comparison.study import SEARCH_SEED, Study
from kfac_train.comparison.timing import describe_machine, time_jobs
from kfac_train.criteria import CriterionsFactory
from kfac_train.data.examples import Examples, hold_out
from kfac_train.recipes.recipe import SGD_SETTINGS, Recipe
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import flag
from kfac_train.training.plan import Plan

Values = dict[str, Any]
RATES = {"lr", "base_lr"}
REFINED, REFINING_TRIALS = ("lr", "weight_decay"), 7
SCHEDULE_RANGES = {"warmup_fraction": (0.02, 0.4), "cooldown_fraction": (0.1, 0.95)}
SCHEDULE_FLAGS = {"lr_schedule", "lr_decay", "warmup_epochs", *SCHEDULE_RANGES}


def _centre(low: float, high: float) -> float:
    return float(f"{math.sqrt(low * high):.2g}")


def _shared_flags_for(own: Values, shared: Values) -> Values:
    """Shared K-FAC flags must not turn K-FAC on in a baseline, or reach an arm that lacks them."""
    if own.keys() & RATES:
        shared = {name: value for name, value in shared.items() if name not in RATES}
    if not asks_for_curvature(own, by_default=select_arm(own).uses_curvature):
        return {name: value for name, value in shared.items() if not name.startswith("kfac_")}
    unread = flags_of_the_preconditioner_alone() if own.get("optimizer") == "kfac" else {}
    return {name: value for name, value in shared.items() if name not in unread}


class RecipeStudy:
    def __init__(self, recipe: Recipe[Any], shared: Values, options: CompareOptions) -> None:
        self.recipe = recipe
        self.options = options
        self.shared = shared
        self.flags = self._arm_flags()
        self.baselines = list(options.baselines) or [
            "sgd" if "sgd" in self.flags else list(self.flags)[-1]
        ]
        for name in set(self.baselines) - set(self.flags):
            raise UsageError(f"--baselines {name} is not one of the arms: {', '.join(self.flags)}")
        self.jobs = {name: recipe.resolve(flags) for name, flags in self.flags.items()}
        for other in self.jobs.values():
            other.options.arm.check_installed()
        job = self.jobs[self.baselines[0]]
        if any(other.options.sharded for other in self.jobs.values()):
            raise UsageError("compare runs in one process, and has no --parallel fsdp")
        self.criterion = CriterionsFactory.lookup(job.criterion.name)
        self.device = distributed.choose_device(job.options.device)
        self.task = recipe.build_task(job.options, self.device)
        self.full_steps = self._steps(self.flags[self.baselines[0]])
        self.searching = self._tuning_flags(options.search_flags, "--search-flags")
        self.refining = self._tuning_flags(options.refine_flags, "--refine-flags")

    def _read(self, text: str, source: str) -> Values:
        try:
            return self.recipe.read_flags(shlex.split(text))
        except ValueError as error:
            raise UsageError(f"{source} {text!r}: {error}") from None

    def _arm_flags(self) -> dict[str, Values]:
        # A factory joins the built-in arms under its own name.
        factory = self.shared.pop("optimizer", None)
        if factory and not is_factory(factory):
            raise UsageError('each arm has its own --optimizer: use --arms, or --arm "name: flags"')
        for name in set(SGD_SETTINGS) & set(self.shared):
            console.warn(
                f'{flag(name)} is forced on every arm, and is unlikely to suit all: --arm "kfac: '
                f'{flag(name)} ..." sets it for one'
            )
        built_in = {name: dict(arm.flags) for name, arm in ARMS.items()}
        own = {name: built_in[name] for name in self.options.arms}
        if factory:
            own[factory] = {"optimizer": factory}
        for text in self.options.arm:
            name, colon, rest = (part.strip() for part in text.partition(":"))
            if not (name and colon):
                raise UsageError(f'--arm {text!r} must look like "name: flags"')
            own[name] = own.get(name, built_in.get(name, {})) | self._read(rest, "--arm")
        flags = {
            name: _shared_flags_for(values, self.shared) | values for name, values in own.items()
        }
        if not flags:
            raise UsageError("--arms is empty: name some, or add one with --arm")
        return flags

    def _steps(self, values: Values) -> int:
        options = self.recipe.resolve(values).options
        data = self.task.train_data
        assert isinstance(data, Examples), "no recipe streams its data"
        data = hold_out(data, options.holdout, options.split)[0] if options.holdout else data
        return Plan(options, len(data)).total_steps

    def _tuning_flags(self, text: str, source: str) -> dict[str, Values]:
        """For each arm, the flags of runs that are scored on a part of the training data."""
        extra, found = self._read(text, source), {}
        for name, flags in self.flags.items():
            values = {**flags, "holdout": self.options.search_holdout}
            if "epochs" in extra:
                values.pop("max_steps", None)
            values |= extra
            is_tuned = self.options.trials or self.options.refine
            found[name] = values | {"max_steps": self._steps(values) if is_tuned else 0}
        return found

    def run(self, ledger: Ledger, arguments: Sequence[str]) -> Outcome:
        self.runner, options = RecipeRunner(self.recipe, ledger), self.options
        console.say(f"Comparing {', '.join(self.flags)}: {self.task.description}")
        held_out = self.jobs[self.baselines[0]].options.holdout
        outcome = Outcome(
            title=self.task.description.splitlines()[0],
            command=shlex.join(["python", "-m", "kfac_train.compare", *arguments]),
            machine=describe_machine(self.device),
            metric=self.criterion.selection_metric,
            higher_is_better=self.criterion.higher_is_better,
            baselines=self.baselines,
            arms=[
                ArmResult(
                    name,
                    job.options.uses_curvature,
                    self._steps(self.flags[name]),
                    optimizer=job.options.optimizer_title,
                )
                for name, job in self.jobs.items()
            ],
            scored_on="validation" if held_out else self.task.scored_on,
        )
        spaces = {name: self._space(name) for name in self.flags}
        study = Study(outcome, spaces, self._train, options.trials, options.seeds, options.budgets)
        trials, scored = study.planned_runs()
        refined = [arm for arm in outcome.arms if options.refine and spaces[arm.name].start]
        ledger.steps_left = (
            trials * self.searching[self.baselines[0]]["max_steps"]
            + sum(REFINING_TRIALS * self.refining[arm.name]["max_steps"] for arm in refined)
            + scored * self.full_steps
        )
        study.tune()
        for arm in refined:
            self._refine(arm, spaces[arm.name])
        study.score()
        if options.timing_steps:
            self._time(outcome)
        if options.confirm:
            self._confirm(outcome)
        outcome.notes += ledger.notes()
        return outcome

    def _space(self, name: str) -> Space:
        """The settings that its flags leave open. An arm that sizes its own steps has none."""
        options, flags = self.jobs[name].options, self.flags[name]
        if options.lr is None:
            return Space()
        fixed = flags.keys() | (RATES if flags.keys() & RATES else set())
        ranges = {n: r for n, r in self.recipe.search_ranges(options).items() if n not in fixed}
        start = {n: getattr(options, n) for n in ranges}
        if self.options.trials or self.options.refine:  # No move could leave a decay of zero.
            start = {n: value or _centre(*ranges[n]) for n, value in start.items()}
        has_default_decay = options.lr_schedule == "linear" and not fixed & SCHEDULE_FLAGS
        if not (start and self.options.trials and has_default_decay):
            return Space(start, ranges)
        # A cooldown that fills the run is the linear decay, and a shorter one holds the peak first.
        start |= {"lr_schedule": "wsd", "warmup_fraction": options.warmup_fraction}
        start |= {"cooldown_fraction": SCHEDULE_RANGES["cooldown_fraction"][1]}
        return Space(start, ranges | SCHEDULE_RANGES, {"lr_schedule": ()})

    def _train(
        self, arm: ArmResult, settings: Settings, steps: int, seed: int, label: str
    ) -> RunResult:
        if seed == SEARCH_SEED:
            return self.runner.run(self.searching[arm.name] | settings, label)
        values = self._scored_flags(arm, steps, seed) | (settings if arm.trials else {})
        return self.runner.run(values, label, curve_points=self.options.curve_points)

    def _refine(self, arm: ArmResult, space: Space) -> None:
        """Search the rate and the weight decay again, at full size."""
        base, others = self.refining[arm.name], dict(arm.settings)
        start = {name: others.pop(name) for name in REFINED if name in others}
        ranges = {name: space.ranges[name] for name in start if name != "lr"}

        def score(settings: Settings, label: str) -> float | None:
            return self.runner.run(base | others | settings, label).score

        higher = self.criterion.higher_is_better
        Search(arm, Space(start, ranges), higher, score, "check").run(REFINING_TRIALS)
        arm.settings = others | arm.settings
        for trial in arm.trials:
            trial.settings = others | trial.settings

    def _scored_flags(self, arm: ArmResult, steps: int, seed: int) -> Values:
        """The flags for a run of this length, with the whole schedule fitted into it."""
        options, share = self.jobs[arm.name].options, steps / arm.full_steps
        values = self.flags[arm.name] | (arm.settings if arm.trials else {})
        values |= {"max_steps": steps, "seed": options.seed + seed}
        values["lr_decay"] = tuple(share * epoch for epoch in options.lr_decay)
        if options.warmup_epochs:
            values["warmup_epochs"] = share * options.warmup_epochs
        return values

    def _time(self, outcome: Outcome) -> None:
        steps = min(self.options.timing_steps, self.full_steps)
        jobs = {
            arm.name: self.recipe.resolve(
                self._scored_flags(arm, arm.full_steps, 0) | {"max_steps": self.full_steps + 1}
            )
            for arm in outcome.arms
        }
        key = key_of("timing", steps, outcome.machine, {n: job_key(j) for n, j in jobs.items()})
        conditions = self.runner.conditions(jobs[self.baselines[0]])
        seconds: Mapping[str, float] | None = self.runner.ledger.recall(key, conditions)
        if seconds is None or self.options.retime:
            console.say(f"Timing {steps} steps of each arm, interleaved")
            seconds = time_jobs(self.recipe, jobs, steps)
            self.runner.ledger.remember(key, conditions, seconds, "seconds per step")
        else:
            outcome.notes.append("The timing pass was reused. --retime repeats it.")
        for arm in outcome.arms:
            arm.seconds_per_step = seconds[arm.name]

    def _confirm(self, outcome: Outcome) -> None:
        """Run the first arm and the baseline to the target on a new seed, by their own clocks."""
        baseline = self.baselines[0]
        target = targets.target_of(outcome, baseline)
        if target is None:
            return
        for arm in (outcome.arms[0], outcome.arm(baseline)):
            arrival = targets.arrival(outcome, arm, baseline, target)
            if not arrival.reached:
                return
            steps = math.ceil(statistics.fmean(arrival.steps))
            values = self._scored_flags(arm, steps, self.options.seeds + 1)
            label = f"{arm.name}, end to end"
            arm.confirmation = self.runner.run(values, label, tag=f"-{key_of(outcome.machine)}")
