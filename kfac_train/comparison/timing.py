"""Timing a step. The contenders take turns, so that other load slows them all alike."""

import itertools
import math
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.callback import callback_handler

from kfac_train.data.examples import Examples
from kfac_train.recipes.recipe import Job, Recipe
from kfac_train.runtime import distributed
from kfac_train.runtime.errors import UsageError
from kfac_train.training.learner import Learner
from kfac_train.training.plan import Plan

# Training waits for a card about this often, when it logs.
STEPS_BETWEEN_WAITS = 10


def wait_for_card() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _time_calls(call: Callable[[], object], count: int, compiled: list[object]) -> list[float]:
    """The seconds of each call that compiled nothing. The card is waited for after the last."""
    seconds = []
    for number in range(1, count + 1):
        compiled.clear()
        started = time.perf_counter()
        call()
        if compiled or number == count:
            wait_for_card()
        if not compiled:
            seconds.append(time.perf_counter() - started)
    return seconds


def time_interleaved(
    contenders: Mapping[str, Callable[[], object]], steps: int
) -> dict[str, float]:
    """Call each contender `steps` times, and return its mean seconds per call.

    It is a mean because K-FAC's cost falls on a few of the steps. On a card, a turn is a run of
    steps: a wait after each one would hide the cost of an optimizer's own waits. A call that
    compiles a graph or records a CUDA graph is a warm-up, whenever it comes, and is not counted.
    The mean is NaN if every call was one.
    """
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    length = STEPS_BETWEEN_WAITS if torch.cuda.is_initialized() else 1
    compiled: list[object] = []
    listener = callback_handler.register_start_callback(lambda event: compiled.append(event))
    try:
        wait_for_card()
        for turn, start in enumerate(range(0, steps, length)):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                seconds[name] += _time_calls(contenders[name], min(length, steps - start), compiled)
    finally:
        if listener in callback_handler.start_callbacks:  # `torch.compiler.reset()` removes it.
            callback_handler.remove_start_callback(listener)
    return {name: statistics.fmean(found or [math.nan]) for name, found in seconds.items()}


def stepper(recipe: Recipe[Any], job: Job) -> Callable[[], object]:
    """A function that takes the trainer's next step, from the first, and loads its data."""
    options = job.options
    device = distributed.choose_device(options.device)
    task = recipe.build_task(options, device)
    assert isinstance(task.train_data, Examples), "no recipe streams its data"
    plan = Plan(options, len(task.train_data))
    holder: Any = SimpleNamespace(device=device)
    callbacks = [task.model_callback(options), *task.callbacks]
    callbacks[0].setup(holder)
    learner = Learner(holder.model, job.criterion, options, plan, device, may_idle=task.may_idle)
    # Callbacks set the model's modes, and so the cost of a step. What they write is not wanted.
    with tempfile.TemporaryDirectory() as scratch:
        holder.log_dir = Path(scratch)
        for callback in callbacks:
            callback.on_train_start(holder)
    batches = task.train_data.batches(plan.training_requests(0))
    numbers = itertools.count()

    def step() -> None:
        with distributed.tensor_float_32(options.tf32):
            parts = list(itertools.islice(batches, options.batches_per_allreduce))
            learner.step(next(numbers), parts)

    return step


def time_jobs(recipe: Recipe[Any], jobs: Mapping[str, Job], steps: int) -> dict[str, float]:
    """Seconds per step over each job's first steps, in which K-FAC refreshes most often."""
    # Every arm compiles the same code again, and past this limit torch would run it eagerly.
    with torch._dynamo.config.patch(recompile_limit=16 * len(jobs)):
        # A throwaway step pays for what happens once in a process, such as choosing kernels.
        time_interleaved({name: stepper(recipe, job) for name, job in jobs.items()}, 1)
        torch.compiler.reset()
        steppers = {name: stepper(recipe, job) for name, job in jobs.items()}
        seconds = time_interleaved(steppers, steps)
    if not all(map(math.isfinite, seconds.values())):
        raise UsageError("every timed step compiled a graph: give more --timing-steps")
    return seconds


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        hardware = (
            f"CPU: {names[0] if names else platform.processor() or platform.machine()} "
            f"({torch.backends.cpu.get_cpu_capability()}), "
            f"{torch.get_num_threads()} of {os.cpu_count()} cores"
        )
    try:
        own = f", kfac_train {version('kfac_train')}"
    except PackageNotFoundError:
        own = ""
    return f"{hardware}; Python {platform.python_version()}, torch {torch.__version__}{own}"
