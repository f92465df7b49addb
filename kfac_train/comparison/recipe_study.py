"""`compare` from start to end: the search, the scored runs and the timing pass."""

import math
import shlex
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kfac_train.arms.factory import is_factory
from kfac_train.arms.kfac_options import asks_for_curvature, flags_of_the_preconditioner_alone
from kfac_train.arms.registry import ARMS, select_arm
from kfac_train.comparison import search, targets
from kfac_train.comparison.ledger import key_of
from kfac_train.comparison.options import CompareOptions
from kfac_train.comparison.outcome import ArmResult, Outcome
from kfac_train.comparison.recipe_runs import RecipeRunner, job_key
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
# `--refine` tries each of these settings this many times higher and lower.
REFINEMENTS = {"lr": 2.0, "weight_decay": 3.0}


def _shared_flags_for(own: Values, shared: Values) -> Values:
    """Shared K-FAC flags must not turn K-FAC on in a baseline, or reach an arm that lacks them."""
    if own.keys() & RATES:
        shared = {name: value for name, value in shared.items() if name not in RATES}
    if not asks_for_curvature(own, by_default=select_arm(own).uses_curvature):
        return {name: value for name, value in shared.items() if not name.startswith("kfac_")}
    unread = flags_of_the_preconditioner_alone() if own.get("optimizer") == "kfac" else {}
    return {name: value for name, value in shared.items() if name not in unread}


class RecipeStudy:
    def __init__(
        self, recipe: Recipe[Any], shared: Values, options: CompareOptions, folder: Path
    ) -> None:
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
        self.runner = RecipeRunner(recipe, folder, self._planned_steps())
        self.ledger = self.runner.ledger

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

    def _tuning_flags(self, name: str, text: str, source: str) -> Values:
        extra = self._read(text, source)
        values = {**self.flags[name], "holdout": self.options.search_holdout}
        if "epochs" in extra:
            values.pop("max_steps", None)
        values |= extra
        return values | {"max_steps": self._steps(values)}

    def _planned_steps(self) -> int:
        """This is a guess, since how many budgets an arm needs depends on its scores."""
        options, name = self.options, self.baselines[0]
        searching = self._tuning_flags(name, options.search_flags, "--search-flags")["max_steps"]
        refining = self._tuning_flags(name, options.refine_flags, "--refine-flags")["max_steps"]
        scored = self.full_steps * options.seeds * (1 if len(options.budgets) == 1 else 1.3)
        searched = sum(bool(self._ranges(name)) for name in self.flags)
        tuning = options.trials * searching + options.refine * 5 * refining
        return round(tuning * searched + scored * len(self.flags))

    def run(self, arguments: Sequence[str]) -> Outcome:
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
        for arm in outcome.arms:
            self._tune(arm)
        for name in self.baselines:
            self._score(outcome.arm(name), 1.0)
        for arm in outcome.arms:
            targets.run_budgets(outcome, arm, self.options.budgets, self._score)
        if self.options.timing_steps:
            self._time(outcome)
        if self.options.confirm:
            self._confirm(outcome)
        outcome.notes += self.ledger.notes()
        return outcome

    def _ranges(self, name: str) -> dict[str, tuple[float, float]]:
        """The settings that its flags leave open. An arm that sizes its own steps has none."""
        options, flags = self.jobs[name].options, self.flags[name]
        if options.lr is None:
            return {}
        fixed = flags.keys() | (RATES if flags.keys() & RATES else set())
        ranges = self.recipe.search_ranges(options)
        return {setting: bounds for setting, bounds in ranges.items() if setting not in fixed}

    def _tune(self, arm: ArmResult) -> None:
        ranges = self._ranges(arm.name)
        arm.settings = {name: getattr(self.jobs[arm.name].options, name) for name in ranges}
        if ranges and self.options.trials:
            arm.ranges = ranges
            self._search(arm)
        if ranges and self.options.refine:
            self._refine(arm)

    def _start_search(self, arm: ArmResult, base: Values, stage: str) -> search.Search:
        def score(settings: search.Settings, label: str) -> float | None:
            return self.runner.run(base | settings, label).score

        return search.Search(arm, self.criterion.higher_is_better, score, stage)

    def _search(self, arm: ArmResult) -> None:
        base = self._tuning_flags(arm.name, self.options.search_flags, "--search-flags")
        job = self.recipe.resolve(base | search.centre(arm.ranges))
        found = self._start_search(arm, base, "search")
        for number in range(self.options.trials):
            key = key_of(job_key(job), arm.ranges, number)
            found.attempt(self.ledger.propose(key, self.runner.conditions(job), found.propose))
        rates = filter(search.is_rate, search.at_edge(arm.settings, arm.ranges))
        extended = [name for name in rates if found.extend([name], REFINEMENTS["lr"])]
        arm.at_edge = [n for n in search.at_edge(arm.settings, arm.ranges) if n not in extended]

    def _refine(self, arm: ArmResult) -> None:
        """Try the rate and the weight decay higher and lower, and keep the best."""
        base = self._tuning_flags(arm.name, self.options.refine_flags, "--refine-flags")
        found = self._start_search(arm, base, "check")
        found.attempt(start := arm.settings)
        for name, factor in REFINEMENTS.items():
            if name in start:
                found.try_both_sides(name, factor)
        moved = [name for name in start if start[name] != arm.settings[name]]
        arm.at_edge = sorted({*arm.at_edge, *moved})

    def _scored_flags(self, arm: ArmResult, share: float) -> Values:
        """The flags for this share of the full length, with the whole schedule fitted into it."""
        options = self.jobs[arm.name].options
        values = self.flags[arm.name] | (arm.settings if arm.trials else {})
        values["max_steps"] = max(1, round(share * arm.full_steps))
        values["lr_decay"] = tuple(share * epoch for epoch in options.lr_decay)
        if options.warmup_epochs:
            values["warmup_epochs"] = share * options.warmup_epochs
        return values

    def _score(self, arm: ArmResult, share: float) -> list[float | None]:
        values = self._scored_flags(arm, share)
        steps = values["max_steps"]
        if not arm.runs_of(steps):
            for number in range(1, self.options.seeds + 1):
                seed = self.jobs[arm.name].options.seed + number
                label = f"{arm.name}, {steps} steps, seed {seed}"
                points = self.options.curve_points
                arm.runs.append(
                    self.runner.run(values | {"seed": seed}, label, curve_points=points)
                )
        return [run.score for run in arm.runs_of(steps)]

    def _time(self, outcome: Outcome) -> None:
        steps = min(self.options.timing_steps, self.full_steps)
        jobs = {
            arm.name: self.recipe.resolve(
                self._scored_flags(arm, 1.0) | {"max_steps": self.full_steps + 1}
            )
            for arm in outcome.arms
        }
        key = key_of("timing", steps, outcome.machine, {n: job_key(j) for n, j in jobs.items()})
        conditions = self.runner.conditions(jobs[self.baselines[0]], *jobs.values())
        seconds: Mapping[str, float] | None = self.ledger.recall(key, conditions)
        if seconds is None or self.options.retime:
            console.say(f"Timing {steps} steps of each arm, interleaved")
            seconds = time_jobs(self.recipe, jobs, steps)
            self.ledger.remember(key, conditions, seconds, "seconds per step")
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
            values = self._scored_flags(arm, steps / arm.full_steps)
            values["seed"] = self.jobs[arm.name].options.seed + self.options.seeds + 1
            label = f"{arm.name}, end to end"
            arm.confirmation = self.runner.run(values, label, tag=f"-{key_of(outcome.machine)}")
