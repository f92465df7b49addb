"""Training a recipe for `compare`, with each run kept in the ledger."""

import contextlib
import dataclasses
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from kfac_train.comparison.conditions import Conditions
from kfac_train.comparison.ledger import ResultLedger, key_of
from kfac_train.comparison.outcome import RunResult
from kfac_train.comparison.timing import describe_machine
from kfac_train.criteria import CriterionsFactory
from kfac_train.recipes.recipe import Job, Recipe
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import DivergedError, Interrupted
from kfac_train.runtime.files import read_json_lines, write_json_lines
from kfac_train.settings.options import flag, import_object
from kfac_train.training import Callback, Trainer, fingerprints
from kfac_train.training.checkpoints.run_folder import writing_to
from kfac_train.training.options import OutputOptions, TrainingOptions

IN_PROGRESS = "in-progress"
CONDITIONS = "conditions.json"


def _names(options: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(options)}


def job_key(job: Job) -> str:
    """A hash of every setting that can change a score."""
    ignored = (_names(OutputOptions) - {"resume"}) | {"download"}
    parts = (job.options, job.criterion.options)
    return key_of(*([(n, getattr(p, n)) for n in sorted(_names(p) - ignored)] for p in parts))


def _user_code(job: Job) -> dict[str, object]:
    """The model, optimizer and criterion, where they are the user's."""
    code: dict[str, object] = {}
    for name in ("model", "optimizer"):
        path = getattr(job.options, name)
        if ":" in path and not Path(path).exists():
            code[path] = import_object(path, flag(name))
    criterion = CriterionsFactory.lookup(job.criterion.name)
    if not criterion.__module__.startswith("kfac_train."):
        code[job.criterion.name] = criterion
    return code


def _remove(run_folder: Path) -> None:
    """Delete a run's checkpoints, and their parent folder once it is empty."""
    shutil.rmtree(run_folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        run_folder.parent.rmdir()


class _Ticker(Callback):
    def __init__(self, bar: "tqdm[Any]") -> None:
        self.bar = bar

    def on_step_end(self, trainer: Trainer) -> None:
        self.bar.update(trainer.step - self.bar.n)


class RecipeRunner:
    def __init__(self, recipe: Recipe[Any], folder: Path, planned_steps: int) -> None:
        self.recipe = recipe
        self.folder = folder
        self.ledger = ResultLedger(folder, planned_steps)
        self._data: dict[str, dict[str, Any]] = {}
        self._conditions: dict[str, Conditions] = {}

    def conditions(self, *jobs: Job) -> Conditions:
        """The first job's data and starting weights, and the code of all the jobs."""
        options = jobs[0].options
        own = (_names(options) - _names(TrainingOptions) - {"download"}) | {"split"}
        content = key_of([(name, getattr(options, name)) for name in sorted(own)])
        if content not in self._data:
            task = self.recipe.build_task(options, distributed.choose_device(options.device))
            torch.manual_seed(0)
            weights = fingerprints.weights_fingerprint(task.model_callback(options).build())
            self._data[content] = {**task.fingerprints, fingerprints.WEIGHTS: weights}
        code = {name: part for job in jobs for name, part in _user_code(job).items()}
        key = key_of(content, list(code))
        if key not in self._conditions:
            self._conditions[key] = Conditions(self._data[content], code)
        return self._conditions[key]

    def run(
        self, values: Mapping[str, Any], label: str, *, curve_points: int = 1, tag: str = ""
    ) -> RunResult:
        """Train with these flags, which include `max_steps`, unless the ledger has the result."""
        steps, job = values["max_steps"], self.recipe.resolve(values)
        key, conditions = job_key(job) + tag, self.conditions(job)
        folder = self.folder / IN_PROGRESS / key
        output = {"log_dir": str(folder), "quiet": True, "val_freq": 0, "diagnostics_steps": 0}
        output |= {"val_steps": -(-steps // curve_points), "keep_checkpoints": 1}

        def train() -> RunResult:
            self._prepare(folder, conditions)
            return self._train(self.recipe.resolve({**values, **output}), label)

        result = self.ledger.run(key, conditions, label, steps, train)
        _remove(folder)
        return result

    def _prepare(self, folder: Path, conditions: Conditions) -> None:
        """An unfinished run continues only with the data and the code that it began with."""
        if folder.exists():
            began_with = next(iter(read_json_lines(folder / CONDITIONS)), None)
            changes = conditions.changes_since(began_with) if began_with else []
            self.ledger.say_changes(changes)
            if changes or not began_with:
                _remove(folder)
        with writing_to(self.folder):
            folder.mkdir(parents=True, exist_ok=True)
            write_json_lines(folder / CONDITIONS, [conditions.record()])

    def _train(self, job: Job, label: str) -> RunResult:
        options = job.options
        if options.compile:  # Past its limit of recompilations, torch would run this one eagerly.
            torch.compiler.reset()
        machine = describe_machine(distributed.choose_device(options.device))
        diverged = RunResult(options.max_steps, options.seed, None, 0.0, [], machine)
        with tqdm(total=options.max_steps, desc=label, leave=False, disable=None) as bar:
            try:
                summary = self.recipe.train(job, [_Ticker(bar)])
            except DivergedError:
                return diverged
            except Interrupted:
                console.warn(f"to continue the comparison, run it with --log-dir {self.folder}")
                raise
        if not math.isfinite(summary["val_loss"]):
            return diverged
        metric = CriterionsFactory.lookup(job.criterion.name).selection_metric
        curve = [
            {"step": record["step"]} | {m: round(record[f"val_{m}"], 5) for m in ("loss", metric)}
            for record in read_json_lines(Path(options.log_dir) / "metrics.jsonl")
            if "val_loss" in record
        ]
        score, seconds = summary[f"val_{metric}"], round(summary["train_seconds"], 3)
        covered = summary.get("covered_share")
        return RunResult(options.max_steps, options.seed, score, seconds, curve, machine, covered)
