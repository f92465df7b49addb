"""The one trainer: it runs a learner through a plan, and keeps the run's folder."""

import contextlib
import dataclasses
import itertools
import json
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kfac_train.criteria import CriterionConfig, CriterionsFactory
from kfac_train.data.examples import DatasetExamples, Examples, derive_seed, hold_out
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import DivergedError, Interrupted, UsageError
from kfac_train.runtime.files import to_json, write_json
from kfac_train.training.callbacks import Callback, ModelCallback
from kfac_train.training.checkpoints import foreign
from kfac_train.training.checkpoints.resume import compare_settings, find_checkpoint
from kfac_train.training.checkpoints.run_folder import (
    BEST,
    Checkpoints,
    default_folder,
    lock_folder,
    writing_to,
)
from kfac_train.training.guards import (
    BAD_STEPS_TO_DISTRUST,
    BAD_STEPS_TO_STOP,
    Health,
    StopRequest,
    all_finite,
)
from kfac_train.training.learner import Learner
from kfac_train.training.options import TrainingOptions
from kfac_train.training.plan import Plan
from kfac_train.training.records.progress import Progress
from kfac_train.training.records.writers import FolderRecords, Records


def _as_examples(data: Any) -> Examples:
    if not isinstance(data, Examples) and not hasattr(data, "__getitem__"):
        raise ValueError(f"data must be a map-style dataset, not {type(data).__name__}")
    return data if isinstance(data, Examples) else DatasetExamples(data)


class Trainer:
    """Trains a model, with K-FAC under SGD unless told otherwise, alone or under torchrun.

    Args:
        model: A module, a function that makes one, or a `ModelCallback`.
        train_data, val_data: Map-style datasets, whose collated items the criterion takes.
        criterion: A registered name, or a `CriterionConfig`.
        callbacks: Called in order, after the model's own.
        **settings: The recipes' shared flags as keywords, such as `epochs=3` or `log_dir="run"`.

    Callbacks may read `model`, `device`, `step`, `log_dir` and `optimizer`.
    """

    model: nn.Module
    device: torch.device
    log_dir: Path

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
        self._options = options = self._make_options(settings)
        if not isinstance(model, ModelCallback):
            model = ModelCallback(model)
        model.compile |= options.compile
        self._callbacks = [model, *callbacks]
        self._criterion = CriterionConfig(criterion) if isinstance(criterion, str) else criterion
        self._train_data = _as_examples(train_data)
        self._val_data = None if val_data is None else _as_examples(val_data)
        if options.holdout:
            self._train_data, self._val_data = hold_out(self._train_data, options.holdout)
        self._name = "run"
        self._may_idle = True
        self._records = Records()
        self._progress = Progress()

    def _make_options(self, settings: dict[str, Any]) -> TrainingOptions:
        return TrainingOptions(**settings)

    @property
    def step(self) -> int:
        """Optimizer steps taken."""
        return self._progress.step

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._learner.optimizer

    def log_text(self, tag: str, text: str) -> None:
        """Show text in TensorBoard, as text."""
        self._records.write_text(tag, text, self.step)

    def fit(self) -> dict[str, Any]:
        """Train to the end, resuming if there is a checkpoint, and return the run's summary.

        Raises `SystemExit` once a signal has stopped the run and it has saved.
        """
        options = self._options
        self.device = distributed.choose_device(options.device)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(
                distributed.process_group(self.device, options.dist_backend, options.dist_timeout)
            )
            self._stop = StopRequest()
            cleanup.enter_context(self._stop.listening())
            self._build()
            cleanup.callback(self._learner.close)
            self.log_dir = distributed.from_rank_zero(lambda: self._claim_folder(cleanup))
            self._resume()
            if options.eval_only:
                self._validate()
            else:
                if not distributed.from_rank_zero(self._clear_folder):
                    self._progress.best_score = None
                distributed.from_rank_zero(lambda: self._open_records(cleanup))
                self._train()
            return self._summarise()

    def _call(self, hook: str, *args: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *args)

    def _say(self, message: str) -> None:
        if not self._options.quiet:
            console.say(message)

    def _build(self) -> None:
        options = self._options
        self._progress, self._health = Progress(), Health()
        self._saved_step: int | None = None
        self._plan = Plan(options, len(self._train_data))
        criterion_options = CriterionsFactory.lookup(self._criterion.name).typed_options(
            self._criterion
        )
        settings = dataclasses.asdict(options) | dataclasses.asdict(criterion_options)
        settings |= {"world_size": distributed.world_size(), "examples": len(self._train_data)}
        self._settings = json.loads(to_json(settings))
        torch.manual_seed(derive_seed("weights", options.seed))
        self._call("setup")
        self._learner = Learner(
            self.model, self._criterion, options, self._plan, self.device, may_idle=self._may_idle
        )

    def _claim_folder(self, cleanup: contextlib.ExitStack) -> Path:
        given = self._options.log_dir
        settings = {name: value for name, value in self._settings.items() if name != "world_size"}
        folder = Path(given) if given else default_folder(self._name, settings)
        cleanup.callback(lock_folder(folder).release)
        return folder

    def _resume(self) -> None:
        options = self._options
        self._resumed_from: Path | None = None
        if found := find_checkpoint(self.log_dir, options.resume, options.eval_only):
            self._resumed_from, checkpoint = found
            try:
                self._load(checkpoint)
            except ValueError as error:
                raise UsageError(f"cannot resume from {self._resumed_from}: {error}") from None
            if (
                self._resumed_from.resolve()
                == Checkpoints(self.log_dir).path_for(self.step).resolve()
            ):
                self._saved_step = self.step
            self._say(f"Resumed from {self._resumed_from} at step {self.step}")
        elif options.eval_only:
            raise UsageError("--eval-only needs --resume FILE, or a --log-dir with a checkpoint")
        self._first_step = self.step

    def _load(self, checkpoint: dict[str, Any]) -> None:
        if foreign.is_foreign(checkpoint):
            self._call("on_load_checkpoint", checkpoint)
            if not self._options.eval_only:
                self._progress = foreign.adopt(checkpoint, self._learner, self._plan)
            return
        if "progress" not in checkpoint:
            raise UsageError("no Trainer wrote it; open it with kfac_train.load_checkpoint")
        compare_settings(checkpoint["settings"], self._settings, self._options)
        self._call("on_load_checkpoint", checkpoint)
        self._learner.criterion.load_state_dict(checkpoint["criterion"])
        self._progress = Progress(**checkpoint["progress"])
        self._health = Health(**checkpoint["health"])
        self._plan.resume_at(self.step, self._progress.epoch)
        if not self._options.eval_only:
            self._learner.load_state_dict(checkpoint, self.step)

    def _clear_folder(self) -> bool:
        """Ready the folder for this run, and say whether it has a best checkpoint to beat."""
        origin = self._resumed_from
        named = origin == Path(self._options.resume or "")
        with writing_to(self.log_dir):
            Checkpoints(self.log_dir).make_way_for(origin, self.step, named=named)
            write_json(self.log_dir / "config.json", self._settings)
        return (self.log_dir / BEST).exists()

    def _open_records(self, cleanup: contextlib.ExitStack) -> None:
        plan, preconditioner = self._plan, self._learner.preconditioner
        self._say(
            f"Training for {plan.total_steps:,} steps of {plan.examples_per_step:,} examples on "
            f"{distributed.world_size()} x {self.device.type}, in {self.log_dir}"
        )
        self._say(preconditioner.report().summary() if preconditioner else "K-FAC is off")
        self._records = FolderRecords(
            self.log_dir, self.step, plan.total_steps, self._options.quiet
        )
        cleanup.callback(self._records.close)
        if preconditioner:
            self.log_text("kfac_report", str(preconditioner.report()))

    def _train(self) -> None:
        options, plan, progress = self._options, self._plan, self._progress
        self._logged_seconds = progress.train_seconds
        if self.step and progress.validated_step != self.step and self._validation_is_due():
            self._validate()  # A signal cut this one short.
            self._save()
        self._call("on_train_start")
        with contextlib.closing(
            self._train_data.batches(plan.training_requests(self.step))
        ) as data:
            while self.step < plan.total_steps:
                stop = self._take_step(data)
                last = self.step == plan.total_steps
                if self._health.bad_steps_in_a_row >= BAD_STEPS_TO_STOP:
                    raise self._diverged()
                if stop and not last:
                    raise self._interrupted()
                if self._health.bad_steps_in_a_row and not last:
                    continue  # Weights in doubt are neither scored nor saved.
                if self._validation_is_due():
                    self._validate()
                    self._call("on_train_start")
                due = plan.is_due(self.step, options.checkpoint_freq, options.checkpoint_steps)
                if due or last or progress.new_best(self._learner.criterion) is not None:
                    self._save()
        if self._saved_step != self.step:
            self._save()

    def _take_step(self, data: Iterator[Any]) -> bool:
        """Step, log, and say whether any rank was asked to stop."""
        options, progress, learner = self._options, self._progress, self._learner
        every = options.diagnostics_steps
        watched = learner.preconditioner if every and self.step % every == 0 else None
        if watched and distributed.rank() == 0:
            watched.request_diagnostics()
        rate = self.optimizer.param_groups[0]["lr"]
        started = time.perf_counter()
        try:
            result = learner.step(
                self.step,
                list(itertools.islice(data, options.batches_per_allreduce)),
                lambda loss: self._call("on_before_backward", loss),
                stop_requested=bool(self._stop.signal_number),
            )
        except torch.linalg.LinAlgError as error:
            raise self._diverged(str(error)) from None
        progress.train_seconds += time.perf_counter() - started
        progress.step += 1
        progress.epoch = self._plan.epoch_at(self.step)
        overflow_expected = not result.applied and learner.scaler.get_scale() > 1
        self._health.record(
            result.loss, applied=result.applied, overflow_expected=overflow_expected
        )
        if not (result.applied or overflow_expected) and self._health.bad_steps_in_a_row == 1:
            console.warn(f"step {self.step} was skipped: its gradient is not finite")
        self._records.advance(self.step)
        if watched:
            self._records.write_diagnostics(self.step, watched.diagnostics())
        if self.step % options.log_steps == 0 or self.step == self._plan.total_steps:
            metrics = learner.tally.read(progress.train_seconds - self._logged_seconds)
            self._logged_seconds = progress.train_seconds
            self._records.write("train", self._progress.place(), metrics | {"lr": rate})
        self._call("on_step_end")
        return result.stop_requested

    def _validation_is_due(self) -> bool:
        options, plan = self._options, self._plan
        last = self.step >= plan.total_steps
        return last or plan.is_due(self.step, options.val_freq, options.val_steps)

    def _validate(self) -> None:
        if self._val_data is None:
            return
        self._call("on_validate_start")
        requests = self._plan.validation_requests(len(self._val_data))
        try:
            with contextlib.closing(self._val_data.batches(requests)) as batches:
                metrics = self._learner.evaluate(
                    itertools.takewhile(lambda _: not self._stop.signal_number, batches)
                )
        except Exception:
            # The training so far is sound. Other ranks could not be asked to join in a save.
            if distributed.world_size() == 1 and not self._options.eval_only:
                self._save()
            raise
        if distributed.sum_over_ranks([self._stop.signal_number])[0]:
            raise self._interrupted()
        if not math.isfinite(metrics.get("loss", 0.0)):
            was_finite = math.isfinite(self._progress.val_metrics.get("loss", math.nan))
            if (was_finite or self._health.bad_steps_in_a_row) and not self._options.eval_only:
                raise self._diverged()
            console.warn("the validation loss is not finite: check the validation data")
        self._progress.validated_step, self._progress.val_metrics = self.step, metrics
        self._records.write("val", self._progress.place(), metrics)
        self._call("on_validate_end", metrics)

    def _save(self) -> None:
        if self._health.bad_steps_in_a_row >= min(BAD_STEPS_TO_DISTRUST, max(1, self.step)):
            raise self._diverged()
        best = self._progress.new_best(self._learner.criterion)
        if is_best := best is not None:
            self._progress.best_score = best

        def write() -> None:
            if not all_finite(self.model.parameters()):
                raise self._diverged()
            checkpoint = self._learner.state_dict() | {
                "settings": self._settings,
                "progress": dataclasses.asdict(self._progress),
                "health": dataclasses.asdict(self._health),
            }
            self._call("on_save_checkpoint", checkpoint)
            keep = self._options.keep_checkpoints
            Checkpoints(self.log_dir).save(checkpoint, self.step, is_best=is_best, keep=keep)

        distributed.from_rank_zero(write)
        self._saved_step = self.step

    def _diverged(self, cause: str = "the loss exploded or is not finite") -> DivergedError:
        kept = "No checkpoint had been written"
        if self._saved_step is not None:
            path = Checkpoints(self.log_dir).path_for(self._saved_step)
            kept = f"The last good checkpoint is {path}"
        return DivergedError(
            f"training diverged at step {self.step}: {cause}. {kept}. "
            "Lower --base-lr, lengthen the warm-up, or check the data"
        )

    def _interrupted(self) -> Interrupted:
        if not self._options.eval_only:
            self._save()
            console.warn(
                f"stopped by a signal at step {self.step}, and saved. To go on, run the same "
                f"command with --log-dir {self.log_dir}"
            )
        return Interrupted(self._stop.signal_number or signal.SIGTERM)

    def _summarise(self) -> dict[str, Any]:
        progress, checkpoints = self._progress, Checkpoints(self.log_dir)
        path = checkpoints.path_for(self.step)
        if self._options.eval_only and self._resumed_from:
            path = self._resumed_from
        summary = progress.summary(
            path,
            self.log_dir,
            resumed_from_step=self._first_step,
            skipped_steps=self._health.skipped_steps,
            val_examples=0 if self._val_data is None else len(self._val_data),
        )

        def write() -> Path:
            # Scoring a checkpoint must not replace the summary of the run that made it.
            beside_a_run = self._options.eval_only and checkpoints.by_step()
            file = self.log_dir / ("evaluation.json" if beside_a_run else "summary.json")
            with writing_to(self.log_dir):
                write_json(file, summary)
            return file

        file = distributed.from_rank_zero(write)
        self._records.close()
        self._say(progress.closing_message(path, file))
        return summary
