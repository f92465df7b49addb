"""A comparison from start to end: search, scored runs, timing."""

import hashlib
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
from kfac_train.comparison.ledger import Ledger, began_under_release, job_key
from kfac_train.comparison.options import CompareOptions
from kfac_train.comparison.outcome import Arm, Outcome, Trial
from kfac_train.comparison.timing import describe_machine, time_jobs
from kfac_train.criteria import CriterionsFactory
from kfac_train.data.examples import Examples, hold_out
from kfac_train.recipes.recipe import SGD_SETTINGS, Recipe
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.settings.options import flag, released_values
from kfac_train.training.plan import Plan

Values = dict[str, Any]
RATES = {"lr", "base_lr"}


def _reaching(own: Values, shared: Values) -> Values:
    """Shared K-FAC flags must not turn K-FAC on in a baseline, or reach an arm that lacks them."""
    if own.keys() & RATES:
        shared = {name: value for name, value in shared.items() if name not in RATES}
    if not asks_for_curvature(own, by_default=select_arm(own).uses_curvature):
        return {name: value for name, value in shared.items() if not name.startswith("kfac_")}
    unread = flags_of_the_preconditioner_alone() if own.get("optimizer") == "kfac" else {}
    return {name: value for name, value in shared.items() if name not in unread}


class Study:
    def __init__(
        self, recipe: Recipe[Any], shared: Values, options: CompareOptions, folder: Path
    ) -> None:
        self.recipe = recipe
        self.options = options
        self.shared = shared
        released = began_under_release(folder)
        self.flags = {
            name: self._settled(flags, released) for name, flags in self._arm_flags().items()
        }
        self.baselines = list(options.baselines) or [
            "sgd" if "sgd" in self.flags else list(self.flags)[-1]
        ]
        for name in set(self.baselines) - set(self.flags):
            raise UsageError(f"--baselines {name} is not one of the arms: {', '.join(self.flags)}")
        self.jobs = {name: recipe.resolve(flags) for name, flags in self.flags.items()}
        job = self.jobs[self.baselines[0]]
        if any(other.options.sharded for other in self.jobs.values()):
            raise UsageError("compare runs in one process, and has no --parallel fsdp")
        self.criterion = CriterionsFactory.lookup(job.criterion.name)
        self.device = distributed.choose_device(job.options.device)
        self.task = recipe.build_task(job.options, self.device)
        self.full_steps = self._steps(self.flags[self.baselines[0]])
        self.ledger = Ledger(recipe, folder, self._planned_steps())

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
        flags = {name: _reaching(values, self.shared) | values for name, values in own.items()}
        if not flags:
            raise UsageError("--arms is empty: name some, or add one with --arm")
        return flags

    def _settled(self, flags: Values, released: bool) -> Values:
        """Fix how a rate is scaled, so that a searched one means what the default one does."""
        if released:
            as_then = released_values(self.recipe.options)
            del as_then["base_lr"]
            flags = as_then | flags
            return flags if "lr" in flags else {"rate_scale": None} | flags
        options = self.recipe.resolve(flags).options
        scaled = "rate_scale" in options.implied
        return flags if scaled else flags | {"rate_scale": options.rate_scale}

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
        """A guess, since how many budgets an arm needs depends on its scores."""
        options, name = self.options, self.baselines[0]
        searching = self._tuning_flags(name, options.search_flags, "--search-flags")["max_steps"]
        refining = self._tuning_flags(name, options.refine_flags, "--refine-flags")["max_steps"]
        scored = self.full_steps * options.seeds * (1 if len(options.budgets) == 1 else 1.3)
        each = options.trials * searching + options.refine * 5 * refining + scored
        return round(each * len(self.flags))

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
                Arm(
                    name,
                    job.options.uses_curvature,
                    self._steps(self.flags[name]),
                    rate_flag="base_lr" if "rate_scale" in job.options.implied else "lr",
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
            self._bracket_targets(outcome, arm)
        if self.options.timing_steps:
            self._time(outcome)
        if self.options.confirm:
            self._confirm(outcome)
        return outcome

    def _tune(self, arm: Arm) -> None:
        """Search what the arm's flags leave open, on data cut from the training set."""
        options = self.jobs[arm.name].options
        ranges = {
            name: bounds
            for name, bounds in self.recipe.search_ranges(options).items()
            if name not in self.flags[arm.name]
            and not (name == "base_lr" and "lr" in self.flags[arm.name])
        }
        arm.settings = {name: getattr(options, name) for name in ranges}
        if self.options.trials and ranges:
            arm.ranges = ranges
            self._search(arm)
            arm.at_edge = search.at_edge(arm.settings, ranges)
        if self.options.refine:
            self._refine(arm)

    def _search(self, arm: Arm) -> None:
        base = self._tuning_flags(arm.name, self.options.search_flags, "--search-flags")
        job = self.recipe.resolve(base | search.centre(arm.ranges))
        identity = hashlib.sha256(repr((job_key(job), arm.ranges)).encode()).hexdigest()[:12]
        higher = self.criterion.higher_is_better
        for number in range(1, self.options.trials + 1):
            label = f"{arm.name}, trial {number}"
            # Proposals are kept, since another machine's rounding could make others.
            settings = self.ledger.recall(f"{identity}-{number}", job)
            if settings is None:
                settings = search.propose(arm.ranges, arm.trials, higher)
                self.ledger.remember(f"{identity}-{number}", job, settings, label)
            arm.trials.append(Trial(settings, self.ledger.run(base | settings, label).score))
        arm.settings = search.best(arm.trials, higher).settings

    def _refine(self, arm: Arm) -> None:
        """Try each of the rate and the weight decay higher and lower, and keep the best."""
        base = self._tuning_flags(arm.name, self.options.refine_flags, "--refine-flags")
        trials: list[Trial] = []

        def attempt(settings: Values) -> None:
            run = self.ledger.run(base | settings, f"{arm.name}, check {len(trials) + 1}")
            trials.append(Trial(settings, run.score, "check"))
            arm.settings = search.best(trials, self.criterion.higher_is_better).settings

        attempt(start := arm.settings)
        for name, factor in search.REFINEMENTS.items():
            middle = arm.settings
            for scale in (factor, 1 / factor) if name in middle else ():
                attempt(middle | {name: float(f"{middle[name] * scale:.2g}")})
        arm.trials += trials
        moved = [name for name in start if start[name] != arm.settings[name]]
        arm.at_edge = sorted({*arm.at_edge, *moved})

    def _scored_flags(self, arm: Arm, share: float) -> Values:
        """A run of this share of the full length, with its whole schedule fitted into it."""
        options = self.jobs[arm.name].options
        values = self.flags[arm.name] | arm.settings
        values["max_steps"] = max(1, round(share * arm.full_steps))
        values["lr_decay"] = tuple(share * epoch for epoch in options.lr_decay)
        if options.warmup_epochs:
            values["warmup_epochs"] = share * options.warmup_epochs
        return values

    def _score(self, arm: Arm, share: float) -> list[float | None]:
        values = self._scored_flags(arm, share)
        steps = values["max_steps"]
        if not arm.runs_of(steps):
            for number in range(1, self.options.seeds + 1):
                seed = self.jobs[arm.name].options.seed + number
                label = f"{arm.name}, {steps} steps, seed {seed}"
                points = self.options.curve_points
                arm.runs.append(
                    self.ledger.run(values | {"seed": seed}, label, curve_points=points)
                )
        return [run.score for run in arm.runs_of(steps)]

    def _bracket_targets(self, outcome: Outcome, arm: Arm) -> None:
        """Run only the budgets it takes to have every seed below each target, and above it."""
        ladder = sorted({*self.options.budgets, 1.0})
        start = ladder.index(1.0) if arm.name in self.baselines else (len(ladder) - 1) // 2
        self._score(arm, ladder[start])
        for baseline in self.baselines:
            target = targets.target_of(outcome, baseline)
            if target is None:
                continue
            # A baseline may reach its own target early too, if it levels off.
            longer = [] if baseline == arm.name else ladder[start:]
            for rungs, wanted in ((longer, True), (ladder[start::-1], False)):
                for share in rungs:
                    scores = self._score(arm, share)
                    if all(
                        targets.reaches(s, target, outcome.higher_is_better) == wanted
                        for s in scores
                    ):
                        break

    def _time(self, outcome: Outcome) -> None:
        steps = min(self.options.timing_steps, self.full_steps)
        jobs = {
            arm.name: self.recipe.resolve(
                self._scored_flags(arm, 1.0) | {"max_steps": self.full_steps + 1}
            )
            for arm in outcome.arms
        }
        identity = repr((steps, outcome.machine, {name: job_key(j) for name, j in jobs.items()}))
        key = "timing-" + hashlib.sha256(identity.encode()).hexdigest()[:12]
        reference = jobs[self.baselines[0]]
        seconds: Mapping[str, float] | None = self.ledger.recall(key, reference)
        if seconds is None or self.options.retime:
            console.say(f"Timing {steps} steps of each arm, interleaved")
            seconds = time_jobs(self.recipe, jobs, steps)
            self.ledger.remember(key, reference, seconds, "seconds per step")
        for arm in outcome.arms:
            arm.seconds_per_step = seconds[arm.name]

    def _confirm(self, outcome: Outcome) -> None:
        """Two more runs, one after the other on a new seed, each by its own clock."""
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
            arm.confirmation = self.ledger.run(values, label, tag="-timed")
            if arm.confirmation.machine not in ("", outcome.machine):
                here = hashlib.sha256(outcome.machine.encode()).hexdigest()[:8]
                arm.confirmation = self.ledger.run(values, label, tag=f"-timed-{here}")
