"""The cost of a step, with the contenders interleaved so that they share any disturbance."""

import itertools
import os
import platform
import time
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from kfac_train.data.examples import Examples
from kfac_train.recipes.recipe import Job, Recipe
from kfac_train.runtime import distributed
from kfac_train.training.learner import Learner
from kfac_train.training.plan import Plan


def time_interleaved(
    contenders: Mapping[str, Callable[[], object]], steps: int
) -> dict[str, float]:
    """Mean seconds per call. It is a mean because K-FAC's cost falls on a few of the steps."""
    totals = dict.fromkeys(contenders, 0.0)
    names = list(contenders)
    for step in range(steps):
        turn = step % len(names)
        for name in names[turn:] + names[:turn]:
            started = time.perf_counter()
            contenders[name]()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            totals[name] += time.perf_counter() - started
    return {name: total / steps for name, total in totals.items()}


def stepper(recipe: Recipe[Any], job: Job) -> Callable[[], object]:
    """The trainer's own step, data and all, as a function. K-FAC's dense start is part of it."""
    options = job.options
    device = distributed.choose_device(options.device)
    task = recipe.build_task(options, device)
    assert isinstance(task.train_data, Examples), "no recipe streams its data"
    plan = Plan(options, len(task.train_data))
    holder: Any = SimpleNamespace(device=device)
    callbacks = [task.model_callback(options), *task.callbacks]
    callbacks[0].setup(holder)
    learner = Learner(holder.model, job.criterion, options, plan, device, may_idle=task.may_idle)
    for callback in callbacks:  # They set the model's modes, and so the cost of a step.
        callback.on_train_start(holder)
    batches = task.train_data.batches(plan.training_requests(0))
    numbers = itertools.count()

    def step() -> None:
        with distributed.tensor_float_32(options.tf32):
            parts = list(itertools.islice(batches, options.batches_per_allreduce))
            learner.step(next(numbers), parts)

    return step


def time_jobs(recipe: Recipe[Any], jobs: Mapping[str, Job], steps: int) -> dict[str, float]:
    # A throwaway round pays for what happens once in a process, such as choosing kernels.
    steppers = {name: stepper(recipe, job) for name, job in jobs.items()}
    time_interleaved(steppers, 1)
    if any(job.options.compile for job in jobs.values()):  # New models would compile again.
        return time_interleaved(steppers, steps)
    del steppers
    return time_interleaved({name: stepper(recipe, job) for name, job in jobs.items()}, steps)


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
