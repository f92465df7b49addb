"""Training runs, each done once: results are kept by their settings in results.jsonl."""

import contextlib
import dataclasses
import hashlib
import math
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from kfac_train.comparison.outcome import Run
from kfac_train.comparison.timing import describe_machine
from kfac_train.criteria import CriterionsFactory
from kfac_train.recipes.recipe import Job, Recipe
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import DivergedError, Interrupted
from kfac_train.runtime.files import read_json_lines, to_json, write_json_lines
from kfac_train.training import Callback, Trainer, fingerprints
from kfac_train.training.checkpoints.run_folder import holding_lock, writing_to
from kfac_train.training.corrections import corrections_for
from kfac_train.training.options import OutputOptions, TrainingOptions

Fingerprints = dict[str, Any]
LEDGER = "results.jsonl"
IN_PROGRESS = "in-progress"
BEGAN_WITH = "fingerprints.json"


def job_key(job: Job) -> str:
    """Only what differs from version 0.1's defaults counts, so that its results keep their keys."""
    idle = {field.name for field in dataclasses.fields(OutputOptions)} - {"resume"}
    idle |= {"download", "lr", *job.options.implied}
    if job.options.rate_scale == job.options.workers:
        idle.add("rate_scale")
    settings = {
        field.name: getattr(options, field.name)
        for options in (job.options, job.criterion.options)
        for field in dataclasses.fields(options)
        if getattr(options, field.name) != field.metadata.get("released", field.default)
        and field.name not in idle
    }
    return hashlib.sha256(to_json(sorted(settings.items())).encode()).hexdigest()[:16]


def began_under_release(folder: Path) -> bool:
    """Version 0.1 stored no fingerprints."""
    with writing_to(folder):
        records = read_json_lines(folder / LEDGER)
        unfinished = folder.glob(f"{IN_PROGRESS}/*/config.json")
        return any("fingerprints" not in record for record in records) or any(
            not config.with_name(BEGAN_WITH).exists() for config in unfinished
        )


def _content_key(job: Job) -> str:
    """Equal for jobs that have the same data and the same model."""
    shared = {field.name for field in dataclasses.fields(TrainingOptions)} - {"split"}
    own = [f.name for f in dataclasses.fields(job.options) if f.name not in shared]
    values = [(name, getattr(job.options, name)) for name in own if name != "download"]
    return hashlib.sha256(to_json(values).encode()).hexdigest()[:12]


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
        self._path = folder / LEDGER
        self._steps_left = planned_steps
        self._steps_run, self._seconds_run = 0, 0.0
        self._today: dict[str, Fingerprints] = {}
        self._corrections: dict[str, list[str]] = {}
        self._changes_said: set[str] = set()
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._path.touch()

    def _fingerprints(self, job: Job) -> Fingerprints:
        key = _content_key(job)
        if key not in self._today:
            task = self.recipe.build_task(
                job.options, distributed.choose_device(job.options.device)
            )
            torch.manual_seed(0)
            model = task.model_callback(job.options).build()
            self._corrections[key] = corrections_for(task, model, with_kfac=True)
            weights = fingerprints.weights_fingerprint(model)
            self._today[key] = {**task.fingerprints, fingerprints.WEIGHTS: weights}
        return self._today[key]

    def _when_first_reopened(self, job: Job) -> Fingerprints:
        """These stand in for the fingerprints of version 0.1's results."""
        key, records = f"released-{_content_key(job)}", read_json_lines(self._path)
        if found := [record for record in records if record.get("key") == key]:
            return dict(found[0]["value"])
        console.warn(
            "version 0.1 kept no record of this comparison's data, so its scores are taken to be "
            "of today's. If the data or the starting weights have changed, use a new --log-dir"
        )
        record = {"key": key, "label": "when first reopened", "value": self._fingerprints(job)}
        self._write(record, lambda other: False)
        for correction in self._corrections[_content_key(job)]:
            console.warn(f"its stored scores were made without a correction: {correction}")
        return self._fingerprints(job)

    def _changes(self, stored: Fingerprints | None, job: Job) -> list[str]:
        before = self._when_first_reopened(job) if stored is None else stored
        return list(fingerprints.changes(before, self._fingerprints(job)).values())

    def _say(self, changes: list[str]) -> None:
        for change in set(changes) - self._changes_said:
            console.warn(f"since results were stored in {self.folder}, {change}: they are redone")
        self._changes_said.update(changes)

    def recall(self, key: str, job: Job) -> Any:
        """What was stored under this key, for the data and weights that `job` has today."""
        changes: list[str] = []
        for record in reversed(read_json_lines(self._path)):
            if record.get("key") == key:
                if not (found := self._changes(record.get("fingerprints"), job)):
                    return record["value"]
                changes = changes or found
        self._say(changes)
        return None

    def remember(self, key: str, job: Job, value: Any, label: str) -> None:
        """Results on other data stay, in case that data comes back."""
        today = self._fingerprints(job)
        self._write(
            {"key": key, "label": label, "value": value, "fingerprints": today},
            lambda other: other.get("key") == key and other.get("fingerprints") == today,
        )

    def _write(self, record: dict[str, Any], replaces: Callable[[dict[str, Any]], bool]) -> None:
        with writing_to(self.folder), holding_lock(self.folder):
            others = [other for other in read_json_lines(self._path) if not replaces(other)]
            write_json_lines(self._path, [*others, record])

    def _prepare(self, folder: Path, job: Job) -> None:
        """An unfinished run goes on only with the data that it began with."""
        if (folder / "config.json").exists():
            began_with = next(iter(read_json_lines(folder / BEGAN_WITH)), None)
            if changes := self._changes(began_with, job):
                self._say(changes)
                _remove(folder)
        with writing_to(self.folder):
            folder.mkdir(parents=True, exist_ok=True)
            write_json_lines(folder / BEGAN_WITH, [self._fingerprints(job)])

    def run(
        self, values: Mapping[str, Any], label: str, *, curve_points: int = 1, tag: str = ""
    ) -> Run:
        """Train with these flags, which include `max_steps`, unless that has been done."""
        steps, job = values["max_steps"], self.recipe.resolve(values)
        key = job_key(job) + tag
        self._steps_left -= steps
        folder = self.folder / IN_PROGRESS / key
        if known := self.recall(key, job):
            _remove(folder)
            return Run(**known)
        self._prepare(folder, job)
        output = {"log_dir": str(folder), "quiet": True, "val_freq": 0, "diagnostics_steps": 0}
        output |= {"val_steps": -(-steps // curve_points), "keep_checkpoints": 1}
        started = time.monotonic()
        run = self._train(self.recipe.resolve({**values, **output}), label)
        self.remember(key, job, dataclasses.asdict(run), label)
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
        covered = summary.get("covered_share")
        return Run(options.max_steps, options.seed, score, seconds, curve, machine, covered)
