"""Putting a run into its folder's checkpoints, and taking it out again."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kfac_train.curvature.wrappers import unwrap
from kfac_train.kfac_pytorch.checkpoints import TheirRun, is_theirs
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import DivergedError, UsageError
from kfac_train.runtime.files import write_json
from kfac_train.training import fingerprints
from kfac_train.training.checkpoints import foreign, sharded
from kfac_train.training.checkpoints.file import model_weights
from kfac_train.training.checkpoints.resume import find_checkpoint
from kfac_train.training.checkpoints.run_folder import Checkpoints, writing_to
from kfac_train.training.checkpoints.settings import COUNTS, compare_settings
from kfac_train.training.guards import BAD_STEPS_TO_DISTRUST, Health, all_finite
from kfac_train.training.records.progress import RunProgress
from kfac_train.training.run import TrainingRun


class Keeper:
    """`call_hook(name, checkpoint)` lets the callbacks add and take their parts."""

    def __init__(
        self, run: TrainingRun, folder: Path, call_hook: Callable[[str, Any], None]
    ) -> None:
        self._run = run
        self._call_hook = call_hook
        self.folder = folder
        self.checkpoints = Checkpoints(folder, in_shards=run.options.sharded)
        self.resumed_from: Path | None = None
        self.saved_step: int | None = None

    def resume(self) -> None:
        options = self._run.options
        found = find_checkpoint(self.folder, options.resume, options.eval_only)
        if not found:
            if options.eval_only:
                raise UsageError(
                    "--eval-only needs --resume FILE, or a --log-dir with a checkpoint"
                )
            return
        self.resumed_from, checkpoint = found
        try:
            self._load(checkpoint)
        except ValueError as error:
            raise UsageError(f"cannot resume from {self.resumed_from}: {error}") from None
        step = self._run.progress.step
        if self.resumed_from.resolve() == self.checkpoints.path_for(step).resolve():
            self.saved_step = step

    def _load(self, checkpoint: dict[str, Any]) -> None:
        run, learner = self._run, self._run.learner
        if is_theirs(checkpoint):
            self._load_weights(checkpoint)
            if not run.options.eval_only:
                run.progress = foreign.adopt(TheirRun.read(checkpoint), learner, run.plan)
            return
        if "progress" not in checkpoint:
            raise UsageError("no Trainer wrote it; open it with kfac_train.load_checkpoint")
        stored = dict(checkpoint["settings"])
        stored |= {name: v for name, v in run.task.resolved.items() if stored.get(name) is None}
        compare_settings(stored, run.settings, run.options)
        if "checksums" in checkpoint:
            checkpoint |= self._read_shards(checkpoint)
        elif run.options.sharded and not run.options.eval_only:
            checkpoint["optimizer"] = sharded.split_state(
                checkpoint["optimizer"], learner.optimizer
            )
        self._load_weights(checkpoint)
        learner.criterion.load_state_dict(checkpoint["criterion"])
        run.progress = RunProgress(**checkpoint["progress"])
        run.health = Health(**checkpoint["health"])
        run.plan.resume_at(run.progress.step, run.progress.epoch)
        self._compare_content(checkpoint.get("fingerprints", {}), stored)
        if stored["holdout"] != run.options.holdout:  # Its scores were of other examples.
            run.progress.val_metrics, run.progress.best_score = {}, None
            run.progress.validated_step = None
        if not run.options.eval_only:
            learner.load_state_dict(checkpoint, run.progress.step)

    def _read_shards(self, rest: dict[str, Any]) -> dict[str, Any]:
        run, path = self._run, self.resumed_from
        assert path is not None
        if run.options.eval_only and not run.options.sharded:
            return {"model": sharded.whole_weights(path)}
        optimizer = None if run.options.eval_only else run.learner.optimizer
        weights = model_weights(run.learner.model)
        return sharded.read_parts(path, rest, weights, unwrap(run.learner.model), optimizer)

    def _load_weights(self, checkpoint: dict[str, Any]) -> None:
        self._call_hook("on_load_checkpoint", checkpoint)
        if self._run.learner.average:
            self._run.learner.average.start_from_model()

    def _compare_content(self, before: dict[str, Any], stored: dict[str, Any]) -> None:
        """Name changed data or weights, and never pass a finished run's scores off as theirs."""
        run = self._run
        changes = fingerprints.changes(before, run.fingerprints)
        if fingerprints.WEIGHTS in before:
            if stored["seed"] != run.options.seed or run.options.eval_only:
                changes.pop(fingerprints.WEIGHTS, None)
            run.fingerprints[fingerprints.WEIGHTS] = before[fingerprints.WEIGHTS]
        recounted = stored.get("examples", run.task.examples) != run.task.examples
        if recounted and not before and not run.options.eval_only:
            changes["examples"] = f"{COUNTS['examples']} changed"
        if not changes:
            return
        what = "; ".join(changes.values())
        if run.options.eval_only:
            console.warn(f"since this checkpoint was trained, {what}")
            return
        if run.progress.step >= run.plan.total_steps:
            raise UsageError(
                f"since that run finished, {what}. Train afresh in a new --log-dir, or score it "
                "on today's data with --eval-only"
            )
        console.warn(f"since this run was saved, {what}. It goes on from its checkpoint")
        if changes.keys() != {fingerprints.WEIGHTS}:
            run.progress.val_metrics, run.progress.best_score = {}, None

    def prepare_folder(self) -> None:
        """Move aside what this run does not follow from, and write its settings."""
        run, origin = self._run, self.resumed_from

        def prepare() -> bool:
            named = origin == Path(run.options.resume or "")
            with writing_to(self.folder):
                self.checkpoints.make_way_for(origin, run.progress.step, named=named)
                write_json(self.folder / "config.json", run.settings)
            return bool(self.checkpoints.bests())

        if not distributed.from_rank_zero(prepare):
            run.progress.best_score = None

    def save(self) -> None:
        run, learner = self._run, self._run.learner
        step = run.progress.step
        if run.health.bad_steps_in_a_row >= min(BAD_STEPS_TO_DISTRUST, max(1, step)):
            raise self.diverged()
        best = run.new_best()
        if is_best := best is not None:
            run.progress.best_score = best

        if not all_finite(learner.model.parameters(), learner.device):
            raise self.diverged()

        def write(parts: dict[str, Any]) -> None:
            checkpoint = learner.state_dict() | {
                "settings": run.settings,
                "fingerprints": run.fingerprints,
                "progress": dataclasses.asdict(run.progress),
                "health": dataclasses.asdict(run.health),
            }
            self._call_hook("on_save_checkpoint", checkpoint)
            keep = run.options.keep_checkpoints
            self.checkpoints.save(checkpoint | parts, step, is_best=is_best, keep=keep)

        with learner.averaged() as live_weights:
            parts = {"live_weights": live_weights}
            if run.options.sharded:
                parts = self._write_shards(step, live_weights or {})
            distributed.from_rank_zero(lambda: write(parts))
        self.saved_step = step

    def _write_shards(self, step: int, live_weights: dict[str, Any]) -> dict[str, Any]:
        learner = self._run.learner
        distributed.broadcast_buffers(learner.model)
        tensors = {"model": model_weights(learner.model), "live_weights": live_weights}
        with self.checkpoints.saving(step):
            path = self.checkpoints.path_for(step)
            return sharded.write_parts(path, tensors, unwrap(learner.model), learner.optimizer)

    def diverged(
        self, cause: str = "the loss exploded or is not finite", step: int | None = None
    ) -> DivergedError:
        kept = "No checkpoint had been written"
        if self.saved_step is not None:
            kept = f"The last checkpoint is {self.checkpoints.path_for(self.saved_step)}"
        return DivergedError(
            f"training diverged at step {step or self._run.progress.step}: {cause}. {kept}. "
            "Lower --lr (or --base-lr), lengthen the warm-up, or check the data"
        )
