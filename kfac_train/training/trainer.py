"""The one trainer: from settings to a run, through the loop, to its summary."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from kfac_train.arms.factory import NamedFactory
from kfac_train.arms.registry import select_arm
from kfac_train.criteria import CriterionConfig
from kfac_train.data.examples import DatasetExamples, Examples, derive_seed, hold_out
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.runtime.files import to_json, write_json
from kfac_train.settings import merge
from kfac_train.settings.options import check_options, flag, names_of, suggestion
from kfac_train.training import fingerprints
from kfac_train.training.callbacks import Callback, ModelCallback
from kfac_train.training.checkpoints.keeper import Keeper
from kfac_train.training.checkpoints.resume import stored_settings
from kfac_train.training.checkpoints.run_folder import claim_folder, default_folder, writing_to
from kfac_train.training.checkpoints.settings import inherited
from kfac_train.training.guards import StopRequest
from kfac_train.training.learner import Learner
from kfac_train.training.loop import Loop
from kfac_train.training.options import (
    MachineOptions,
    OutputOptions,
    TrainingOptions,
    check_one_rate,
)
from kfac_train.training.plan import Plan
from kfac_train.training.records.writers import FolderRecords, Records
from kfac_train.training.run import TrainingRun, job_values, settings_to_save
from kfac_train.training.stream import Stream
from kfac_train.training.task import Job, Task


def _as_data(data: Any) -> Examples | Stream:
    if isinstance(data, Examples):
        return data
    if isinstance(data, IterableDataset):
        return Stream(data)
    if not hasattr(data, "__getitem__"):
        raise ValueError(
            f"data must be a map-style dataset or an IterableDataset, not {type(data).__name__}"
        )
    return DatasetExamples(data)


def _part(options_class: type, values: Mapping[str, Any]) -> Any:
    names = names_of(options_class)
    return options_class(**{name: value for name, value in values.items() if name in names})


class _AfterFirstStep(Callback):
    def __init__(self, action: Callable[[], None]) -> None:
        self._pending = [action]

    def on_step_end(self, trainer: "Trainer") -> None:
        if self._pending:
            self._pending.pop()()


class Trainer:
    """Trains a model, with K-FAC under SGD unless told otherwise, alone or under torchrun.

    Args:
        model: A module, a function that makes one, or a `ModelCallback`.
        train_data, val_data: Map-style or iterable datasets, whose collated items the criterion
            takes. An iterable one to train on needs `max_steps`.
        criterion: A registered name, or a `CriterionConfig`.
        callbacks: Called in order, after the model's own.
        **settings: The recipes' shared flags as keywords, such as `epochs=3` or `log_dir="run"`.
            `optimizer` may also be a function, called as `optimizer(model, lr=, weight_decay=)`.

    Callbacks may read `model`, `device`, `step`, `log_dir` and `optimizer`.
    """

    model: nn.Module
    device: torch.device
    log_dir: Path
    _name = "run"
    _records = Records()
    _run: TrainingRun | None = None

    def __init__(
        self,
        model: nn.Module | Callable[[], nn.Module] | ModelCallback,
        train_data: Any,
        val_data: Any = None,
        *,
        criterion: CriterionConfig | str = "cross_entropy",
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        if callable(settings.get("optimizer")):
            settings["optimizer"] = NamedFactory.of(settings["optimizer"])
        known = names_of(TrainingOptions)
        for name in settings.keys() - known:
            raise TypeError(f"Trainer has no setting {name!r}{suggestion(name, known)}")
        check_one_rate(settings)
        TrainingOptions(**settings)  # A mistake shows here, and not only in `fit`.
        self._given = settings
        self._criterion = CriterionConfig(criterion) if isinstance(criterion, str) else criterion
        self._task = Task(
            "",
            model if isinstance(model, ModelCallback) else ModelCallback(model),
            _as_data(train_data),
            None if val_data is None else _as_data(val_data),
            callbacks,
        )

    def _resolve(self, stored: Mapping[str, Any]) -> Job:
        values = merge.resolve(
            TrainingOptions,
            lambda chosen: [select_arm(chosen).own_defaults],
            inherited(self._given, stored, TrainingOptions),
            self._given,
        )
        return Job(_part(TrainingOptions, values), self._criterion)

    def _make_task(self, job: Job) -> Task:
        parts = {"the training data": self._task.train_data}
        if self._task.val_data is not None:
            parts["the validation data"] = self._task.val_data
        known = {n: data.fingerprint() for n, data in parts.items() if isinstance(data, Examples)}
        task = dataclasses.replace(self._task, fingerprints=known)
        return task if job.options.holdout else task.without_leaks(job.options)

    def _identity(self) -> dict[str, Any]:
        """What tells this run from others of the same cluster job."""
        given = {name: value for name, value in self._given.items() if name != "log_dir"}
        resume = {"resume": str(given["resume"])} if given.get("resume") else {}
        return given | resume | {"examples": self._task.examples}

    @property
    def step(self) -> int:
        """Optimizer steps taken."""
        return self._run.progress.step if self._run else 0

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        if self._run is None:
            raise AttributeError("the optimizer is built after the callbacks' setup")
        return self._run.learner.optimizer

    def log_text(self, tag: str, text: str) -> None:
        """Show text in TensorBoard, as text."""
        self._records.write_text(tag, text, self.step)

    def fit(self) -> dict[str, Any]:
        """Train to the end, resuming if there is a checkpoint, and return the run's summary.

        Raises `SystemExit` once a signal has stopped the run and it has saved.
        """
        distributed.join_slurm_tasks()
        machine = _part(MachineOptions, self._given)
        check_options(machine)
        self.device = distributed.choose_device(machine.device)
        self._run, self._records, stop = None, Records(), StopRequest()
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(
                distributed.process_group(self.device, machine.dist_backend, machine.dist_timeout)
            )
            folder, stored = distributed.from_rank_zero(self._locate)
            job = self._resolve(stored)
            self._quiet = job.options.quiet
            task = self._make_task(job)
            if job.options.sharded:
                cleanup.enter_context(distributed.at_least_one_rank(self.device))
            cleanup.enter_context(stop.listening())
            cleanup.enter_context(distributed.tensor_float_32(job.options.tf32))
            self._run = run = self._build(job, task, folder)
            self._warn_of_unused(run)
            cleanup.callback(run.learner.close)
            distributed.from_rank_zero(lambda: claim_folder(folder, cleanup))
            self.log_dir = folder
            keeper = Keeper(run, folder, self._call_hook)
            keeper.resume()
            first_step = self.step
            if keeper.resumed_from:
                self._say(f"Resumed from {keeper.resumed_from} at step {first_step}")
                self._say_inherited(job)
            if first_step >= run.plan.total_steps and not job.options.eval_only:
                self._say("This run has already finished. To train again, give a new --log-dir")
            if job.options.eval_only:
                Loop(run, keeper, self._records, stop, self._call_hook).validate()
            else:
                keeper.prepare_folder()
                distributed.from_rank_zero(lambda: self._open_records(run, cleanup))
                Loop(run, keeper, self._records, stop, self._call_hook).train()
            if run.learner.average:
                run.learner.average.swap()  # The caller is left with the weights that were scored.
            return self._summarise(run, keeper, first_step)

    def _call_hook(self, hook: str, *args: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *args)

    def _say(self, message: str) -> None:
        if message and not self._quiet:
            console.say(message)

    def _locate(self) -> tuple[Path, dict[str, Any]]:
        """The run's folder, and the settings of the checkpoint that it will start from."""
        output = _part(OutputOptions, self._given)
        folder = Path(output.log_dir or default_folder(self._name, self._identity()))
        named = str(output.resume) if output.resume else None
        return folder, stored_settings(folder, named, output.eval_only)

    def _say_inherited(self, job: Job) -> None:
        with contextlib.suppress(UsageError):  # The command may be complete only with them.
            fresh = job_values(self._resolve({}))
            unsaid = names_of(type(job.options), hidden=True) | job.options.unused | {"base_lr"}
            kept = [
                f"{flag(name)} {to_json(value)}"
                for name, value in job_values(job).items()
                if fresh.get(name) != value and name not in unsaid
            ]
            self._say(f"It keeps its own {', '.join(kept)}" if kept else "")

    def _warn_of_unused(self, run: TrainingRun) -> None:
        """Name the settings that were given and then changed nothing."""
        unused = [
            flag(field.name)
            for field in dataclasses.fields(run.options)
            if run.settings[field.name] is None
            and self._given.get(field.name) not in (None, field.default, [])
        ]
        if unused:
            console.warn(
                f"these have no effect with this run's other settings: {', '.join(unused)}"
            )

    def _build(self, job: Job, task: Task, folder: Path) -> TrainingRun:
        options = job.options
        self._say(task.description)
        if options.holdout:
            if isinstance(task.train_data, Stream):
                raise UsageError("holdout needs a map-style dataset: give val_data")
            train, val = hold_out(task.train_data, options.holdout, options.split)
            task = dataclasses.replace(task, train_data=train, val_data=val, scored_on="validation")
            if options.split == "shuffled":  # A split by content keeps copies on one side.
                task = task.without_leaks(options)
        plan = Plan(options, task.examples)
        settings = settings_to_save(job, task) | {"log_dir": str(folder)}
        if options.device == "auto":
            settings["device"] = self.device.type
        model = task.model_callback(options)
        stream = [task.train_data] if isinstance(task.train_data, Stream) else []
        self._callbacks = [model, *stream, *task.callbacks]
        torch.manual_seed(derive_seed("weights", options.seed))
        self._call_hook("setup")
        known: dict[str, Any] = dict(task.fingerprints)
        if model.builds_model and fingerprints.has_whole_weights(self.model):
            known[fingerprints.WEIGHTS] = fingerprints.weights_fingerprint(self.model)
        learner = Learner(
            self.model, job.criterion, options, plan, self.device, may_idle=task.may_idle
        )
        return TrainingRun(options, task, plan, learner, settings, known)

    def _open_records(self, run: TrainingRun, cleanup: contextlib.ExitStack) -> None:
        plan, curvature = run.plan, run.learner.curvature
        self._say(
            f"Training for {plan.total_steps:,} steps of {plan.examples_per_step:,} examples on "
            f"{distributed.world_size()} x {self.device.type}, in {self.log_dir}"
        )
        rate = "automatic" if run.options.lr is None else f"{run.options.lr:g}"
        self._say(f"Optimizer: {run.options.optimizer_title}. Peak learning rate: {rate}")
        self._records = FolderRecords(
            self.log_dir, self.step, plan.total_steps, run.settings, run.task.scored_on
        )
        cleanup.callback(self._records.close)
        if not curvature:
            self._say("K-FAC is off")
        elif run.options.optimizer == "kfac":  # The first batch decides each layer's rule.
            self._callbacks.append(_AfterFirstStep(lambda: self._announce(curvature.report())))
        else:
            self._announce(curvature.report())

    def _announce(self, report: Any) -> None:
        self._say(report.summary())
        self.log_text("kfac_report", str(report))

    def _summarise(self, run: TrainingRun, keeper: Keeper, first_step: int) -> dict[str, Any]:
        path, data = keeper.checkpoints.path_for(self.step), run.task.val_data
        if run.options.eval_only and keeper.resumed_from:
            path = keeper.resumed_from
        summary = run.progress.summary(
            path,
            self.log_dir,
            optimizer=run.options.optimizer_title,
            scored_on=None if data is None else run.task.scored_on,
            resumed_from_step=first_step,
            skipped_steps=run.health.skipped_steps,
            val_examples=data.examples_scored if isinstance(data, Stream) else len(data or ()),
        )
        if run.learner.curvature and not run.options.eval_only:
            summary["covered_share"] = run.learner.curvature.report().covered_share

        def write() -> Path:
            # Scoring a checkpoint must not replace the summary of the run that made it.
            beside_a_run = run.options.eval_only and keeper.checkpoints.by_step()
            file = self.log_dir / ("evaluation.json" if beside_a_run else "summary.json")
            with writing_to(self.log_dir):
                write_json(file, summary)
            return file

        file = distributed.from_rank_zero(write)
        self._records.close()
        self._say(run.progress.closing_message(path, file, run.task.scored_on))
        return summary
