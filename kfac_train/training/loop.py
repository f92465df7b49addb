"""The loop: steps, with logs, validation and saving where they fall due."""

import contextlib
import itertools
import math
import signal
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from kfac_train.criteria.language import TokenCriterion
from kfac_train.data.examples import Examples, Request
from kfac_train.runtime import console, distributed
from kfac_train.runtime.errors import Interrupted
from kfac_train.training.checkpoints.keeper import Keeper
from kfac_train.training.guards import BAD_STEPS_TO_STOP, StopRequest
from kfac_train.training.records import usage
from kfac_train.training.records.writers import Records
from kfac_train.training.run import TrainingRun
from kfac_train.training.stream import Stream


class Loop:
    """It looks at the steps' results only when it is about to log, score, save or stop."""

    def __init__(
        self,
        run: TrainingRun,
        keeper: Keeper,
        records: Records,
        stop: StopRequest,
        call_hook: Callable[..., None],
    ) -> None:
        self._run = run
        self._keeper = keeper
        self._records = records
        self._stop = stop
        self._vote = distributed.HostVote(run.options.dist_timeout)
        self._call_hook = call_hook
        self._logged_seconds = run.progress.train_seconds
        self._peak_flops = usage.peak_flops(run.learner.device)
        self._flops_per_element: float | None = None

    @property
    def _step(self) -> int:
        return self._run.progress.step

    def train(self) -> None:
        run, keeper = self._run, self._keeper
        options, plan, progress = run.options, run.plan, run.progress
        if self._step and progress.validated_step != self._step and self._validation_is_due():
            self.validate()  # A signal cut this one short.
            keeper.save()
        self._call_hook("on_train_start")
        with contextlib.closing(self._training_batches()) as data:
            batches = self._after_counting_flops(data) if self._peak_flops else data
            while self._step < plan.total_steps:
                stop = self._must_stop()
                last = self._step + 1 == plan.total_steps
                log = last or (self._step + 1) % options.log_steps == 0
                rate = run.learner.coming_rate() if log else math.nan
                self._take_step(batches)
                score = self._validation_is_due()
                save = plan.is_due(self._step, options.checkpoint_freq, options.checkpoint_steps)
                if stop or score or save or log:
                    self._judge_steps()
                if log:
                    self._log(rate)
                self._call_hook("on_step_end")
                if last:
                    self._judge_ending()
                elif stop:
                    raise self._interrupted()
                elif run.health.bad_steps_in_a_row:
                    continue  # Weights in doubt are neither scored nor saved.
                if score:
                    self.validate()
                    self._call_hook("on_train_start")
                if save or last or run.new_best() is not None:
                    keeper.save()
        if keeper.saved_step != self._step:
            keeper.save()

    def _must_stop(self) -> bool:
        return self._vote.any(bool(self._stop.signal_number))

    def _training_batches(self) -> Generator[Any, None, None]:
        data = self._run.task.train_data
        if isinstance(data, Stream):
            return data.training_batches(self._run.options, self._step)
        return data.batches(self._run.plan.training_requests(self._step))

    def _after_counting_flops(self, batches: Iterator[Any]) -> Iterator[Any]:
        first = next(batches)
        self._flops_per_element = self._run.learner.flops_per_element(first)
        yield from itertools.chain([first], batches)

    @contextlib.contextmanager
    def _on_the_clock(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._run.progress.train_seconds += time.perf_counter() - started

    def _take_step(self, batches: Iterator[Any]) -> None:
        options, progress, learner = self._run.options, self._run.progress, self._run.learner
        every = options.diagnostics_steps
        watched = learner.curvature if every and self._step % every == 0 else None
        if watched:
            watched.request_diagnostics()
        try:
            with self._on_the_clock():
                learner.step(
                    self._step,
                    list(itertools.islice(batches, options.batches_per_allreduce)),
                    lambda loss: self._call_hook("on_before_backward", loss),
                )
        except torch.linalg.LinAlgError as error:
            raise self._keeper.diverged(str(error)) from None
        progress.step += 1
        progress.epoch = self._run.plan.epoch_at(self._step)
        self._records.advance(self._step)
        if watched:
            self._records.write_diagnostics(self._step, watched.diagnostics())

    def _judge_steps(self) -> None:
        health = self._run.health
        with self._on_the_clock():  # It waits for the steps that a card has yet to finish.
            results = self._run.learner.read_results()
        for step, (loss, applied, expected) in enumerate(results, self._step - len(results) + 1):
            health.record(loss, applied=applied, overflow_expected=expected)
            if not (applied or expected) and health.bad_steps_in_a_row == 1:
                console.warn(f"step {step} was skipped: its gradient is not finite")
            if health.bad_steps_in_a_row >= BAD_STEPS_TO_STOP:
                raise self._keeper.diverged(step=step)

    def _judge_ending(self) -> None:
        """One batch of tokens measures a loss well. Other first losses may be flukes."""
        if not (finding := self._run.health.far_above_first_loss()):
            return
        if isinstance(self._run.learner.criterion, TokenCriterion):
            raise self._keeper.diverged(finding)
        console.warn(f"{finding}: the rate may be too high")

    def _log(self, rate: float) -> None:
        progress, learner = self._run.progress, self._run.learner
        seconds = progress.train_seconds - self._logged_seconds
        self._logged_seconds = progress.train_seconds
        metrics = learner.tally.read(seconds) | usage.peak_memory_bytes(learner.device)
        metrics["optimizer_share"] = learner.update_clock.read_seconds() / seconds
        pace = metrics.get(f"{learner.criterion.throughput_metric_name}_per_second")
        if pace and self._peak_flops and self._flops_per_element:
            available = self._peak_flops * distributed.world_size()
            metrics["mfu"] = pace * self._flops_per_element / available
        self._records.write("train", progress.place(), metrics | {"lr": rate})

    def _validation_is_due(self) -> bool:
        options, plan = self._run.options, self._run.plan
        last = self._step >= plan.total_steps
        return last or plan.is_due(self._step, options.val_freq, options.val_steps)

    def _validation_batches(
        self, data: Examples | Stream
    ) -> Generator[tuple[Any, bool], None, None]:
        """Sharded ranks run the model together, so one that has run out repeats an example."""
        options = self._run.options
        if isinstance(data, Stream):
            source = data.validation_batches(options.val_batch_size or 1)
        else:
            source = data.batches(self._run.plan.validation_requests(len(data)))
        with contextlib.closing(source):
            for batch in itertools.takewhile(lambda _: not self._stop.signal_number, source):
                if options.sharded:
                    self._vote.any(True)
                yield batch, True
        while options.sharded and self._vote.any(False):
            yield data.first_batch() if isinstance(data, Stream) else data.load(Request([0])), False

    def validate(self) -> None:
        run, progress, data = self._run, self._run.progress, self._run.task.val_data
        if data is None:
            return
        self._call_hook("on_validate_start")
        try:
            with (
                contextlib.closing(self._validation_batches(data)) as batches,
                run.learner.averaged(),
            ):
                metrics = run.learner.evaluate(batches)
        except Exception:
            # The training so far is sound. Other ranks could not be asked to join in a save.
            if distributed.world_size() == 1 and not run.options.eval_only:
                self._keeper.save()
            raise
        if self._must_stop():
            raise self._interrupted()
        if not math.isfinite(metrics.get("loss", 0.0)):
            was_finite = math.isfinite(progress.val_metrics.get("loss", math.nan))
            if (was_finite or run.health.bad_steps_in_a_row) and not run.options.eval_only:
                raise self._keeper.diverged()
            console.warn(
                f"the {run.task.scored_on} loss is not finite: check the data that is scored"
            )
        progress.validated_step, progress.val_metrics = self._step, metrics
        self._records.write("val", progress.place(), metrics)
        self._call_hook("on_validate_end", metrics)

    def _interrupted(self) -> Interrupted:
        if not self._run.options.eval_only:
            self._keeper.save()
            console.warn(
                f"stopped by a signal at step {self._step}, and saved. To go on, run the same "
                f"command with --log-dir {self._keeper.folder}"
            )
        return Interrupted(self._stop.signal_number or signal.SIGTERM)
