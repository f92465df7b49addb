"""Training runs, each done once: results are kept by their settings in results.jsonl."""

import contextlib
import dataclasses
import hashlib
import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from kfac_train.comparison.outcome import Run
from kfac_train.comparison.timing import describe_machine
from kfac_train.criteria import CriterionsFactory
from kfac_train.recipes.recipe import Job, Recipe
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import DivergedError, Interrupted
from kfac_train.runtime.files import read_json_lines, to_json, write_json_lines
from kfac_train.training import Callback, Trainer
from kfac_train.training.checkpoints.run_folder import writing_to
from kfac_train.training.options import OutputOptions


def job_key(job: Job) -> str:
    """Only what differs from a field's default counts, so a new option keeps old results valid."""
    output = {field.name for field in dataclasses.fields(OutputOptions)} - {"resume"}
    settings = {
        field.name: getattr(options, field.name)
        for options in (job.options, job.criterion.options)
        for field in dataclasses.fields(options)
        if getattr(options, field.name) != field.default and field.name not in output
    }
    settings.pop("download", None)
    return hashlib.sha256(to_json(sorted(settings.items())).encode()).hexdigest()[:16]


def _remove(run_folder: Path) -> None:
    """A recorded run's checkpoints are of no more use, nor their parent once it is empty."""
    shutil.rmtree(run_folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        run_folder.parent.rmdir()


class _Ticker(Callback):
    def __init__(self, bar: "tqdm[Any]") -> None:
        self.bar = bar

    def on_step_end(self, trainer: Trainer) -> None:
        self.bar.update(trainer.step - self.bar.n)


class Ledger:
    """Several processes may share a folder, if they work on different arms."""

    def __init__(self, recipe: Recipe[Any], folder: Path, planned_steps: int) -> None:
        self.recipe = recipe
        self.folder = folder
        self._path = folder / "results.jsonl"
        self._steps_left = planned_steps
        self._steps_run, self._seconds_run = 0, 0.0
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._path.touch()

    def recall(self, key: str) -> Any:
        found = [record for record in read_json_lines(self._path) if record.get("key") == key]
        return found[-1]["value"] if found else None

    def remember(self, key: str, value: Any, label: str) -> None:
        with writing_to(self.folder), FileLock(self.folder / ".lock"):
            others = [record for record in read_json_lines(self._path) if record.get("key") != key]
            write_json_lines(self._path, [*others, {"key": key, "label": label, "value": value}])

    def run(
        self, values: Mapping[str, Any], label: str, *, curve_points: int = 1, tag: str = ""
    ) -> Run:
        """Train with these flags, which include `max_steps`, unless that has been done."""
        steps = values["max_steps"]
        key = job_key(self.recipe.resolve(values)) + tag
        self._steps_left -= steps
        folder = self.folder / "in-progress" / key
        if known := self.recall(key):
            _remove(folder)
            return Run(**known)
        output = {"log_dir": str(folder), "quiet": True, "val_freq": 0, "diagnostics_steps": 0}
        output |= {"val_steps": -(-steps // curve_points), "keep_checkpoints": 1}
        started = time.monotonic()
        run = self._train(self.recipe.resolve({**values, **output}), label)
        self.remember(key, dataclasses.asdict(run), label)
        _remove(folder)
        self._steps_run += steps
        self._seconds_run += time.monotonic() - started
        left = max(0, self._steps_left) * self._seconds_run / self._steps_run
        score = "diverged" if run.score is None else f"{run.score:.4f}"
        console.say(f"{label}: {score} (about {tqdm.format_interval(left)} left)")
        return run

    def _train(self, job: Job, label: str) -> Run:
        options = job.options
        machine = describe_machine(distributed.choose_device(options.device))
        diverged = Run(options.max_steps, options.seed, None, 0.0, [], machine)
        with tqdm(total=options.max_steps, desc=label, leave=False, disable=None) as bar:
            try:
                summary = self.recipe.train(job, [_Ticker(bar)])
            except DivergedError:
                return diverged
            except Interrupted:
                console.warn(f"the comparison goes on with its own --log-dir {self.folder}")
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
        return Run(options.max_steps, options.seed, score, seconds, curve, machine)
