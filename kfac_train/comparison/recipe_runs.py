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

from kfac_train.comparison.ledger import IN_PROGRESS, Conditions, Ledger, key_of, library_code
from kfac_train.comparison.outcome import RunResult
from kfac_train.comparison.timing import describe_machine
from kfac_train.criteria import CriterionsFactory
from kfac_train.recipes.recipe import Job, Recipe
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import DivergedError, Interrupted, UsageError
from kfac_train.runtime.files import read_json_lines
from kfac_train.training import Callback, Trainer, fingerprints
from kfac_train.training.options import OutputOptions, TrainingOptions


def _names(options: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(options)}


def job_key(job: Job) -> str:
    """A hash of every setting that can change a score."""
    ignored = (_names(OutputOptions) - {"resume"}) | {"download"}
    parts = (job.options, job.criterion.options)
    return key_of(*([(n, getattr(p, n)) for n in sorted(_names(p) - ignored)] for p in parts))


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
    def __init__(self, recipe: Recipe[Any], ledger: Ledger) -> None:
        assert ledger.folder, "a run's checkpoints need a folder"
        self.recipe, self.ledger, self.folder = recipe, ledger, ledger.folder
        self._data: dict[str, Conditions] = {}

    def conditions(self, job: Job) -> Conditions:
        """Fingerprints of the data and of the starting weights."""
        options = job.options
        own = (_names(options) - _names(TrainingOptions) - {"download"}) | {"split"}
        content = key_of([(name, getattr(options, name)) for name in sorted(own)])
        if content not in self._data:
            task = self.recipe.build_task(options, distributed.choose_device(options.device))
            torch.manual_seed(0)
            model = task.model_callback(options).build()
            if ":" in options.model:
                again = set(task.model_callback(options).build().parameters())
                if any(weight.requires_grad and weight in again for weight in model.parameters()):
                    raise UsageError(
                        f"--model {options.model} returns the same model in every call, or a part "
                        "of it, so each run would go on from the last. Build a new one each time"
                    )
            weights = fingerprints.weights_fingerprint(model)
            self._data[content] = {**task.fingerprints, fingerprints.WEIGHTS: weights}
        return self._data[content]

    def run(
        self, values: Mapping[str, Any], label: str, *, curve_points: int = 1, tag: str = ""
    ) -> RunResult:
        """Train with these flags, which include `max_steps`, unless the ledger has the result."""
        steps, job = values["max_steps"], self.recipe.resolve(values)
        key, conditions = job_key(job) + tag, self.conditions(job)
        # An unfinished run continues only with the data and the code that it began with.
        folder = self.folder / IN_PROGRESS / key_of(key, conditions, library_code())
        output = {"log_dir": str(folder), "quiet": True, "val_freq": 0, "diagnostics_steps": 0}
        output |= {"val_steps": -(-steps // curve_points), "keep_checkpoints": 1}

        def train() -> RunResult:
            return self._train(self.recipe.resolve({**values, **output}), label)

        result = self.ledger.run(key, conditions, label, steps, train)
        _remove(folder)
        return result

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
                console.warn(f"to continue the comparison, add --resume --log-dir {self.folder}")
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
