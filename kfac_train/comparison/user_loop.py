"""Calling the user's `train` function: its progress, its clock, its divergence and its mistakes."""

import contextlib
import math
import numbers
import re
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

from kfac_train.comparison.outcome import RunResult
from kfac_train.comparison.timing import describe_machine, wait_for_card
from kfac_train.optimizer import KFACOptimizer
from kfac_train.runtime import console
from kfac_train.runtime.errors import DivergedError, UsageError, first_line

MakeOptimizer = Callable[[nn.Module], Optimizer]
Train = Callable[[MakeOptimizer, int, int], Any]

_NUMERICAL_ERRORS = (DivergedError, FloatingPointError, OverflowError, torch.linalg.LinAlgError)
# Libraries raise these for numbers that are not finite, and for much else.
_GENERAL_ERRORS = (ValueError, RuntimeError, AssertionError, ArithmeticError)
# A word counts only where it stands by itself, and not in a path, a name or a quoted value.
_NUMERICAL_WORDS = re.compile(
    r"(?<![^\s(`])((nans?|-?infs?|infinit[ey]|(non-?)?finite|diverge[ds])/?)+(?=[`).,:;!]*(\s|$))",
    re.IGNORECASE,
)


@torch.no_grad()
def _marks(weights: list[nn.Parameter]) -> set[str]:
    """For each weight, a text that stands for its place and its values."""
    return {
        f"{place} {weight.shape} {weight.sum().item()} {weight.abs().sum().item()}"
        for place, weight in enumerate(w if w.itemsize > 2 else w.float() for w in weights)
    }


class _Monitor:
    """Watches the optimizers that one call of `train` makes.

    The clock runs from the making of the first optimizer to the last step. It leaves out the
    building of the model before, and the scoring after. `trained` has the marks of the weights
    that the previous call changed, as it left them.
    """

    def __init__(
        self, make: MakeOptimizer, steps: int, bar: "tqdm[Any]", trained: set[str]
    ) -> None:
        self.cleanup = contextlib.ExitStack()
        self.weights: list[list[nn.Parameter]] = []
        self.first_marks: set[str] = set()
        self.steps_taken = 0
        self.backward_passes = 0
        self.seconds = 0.0
        self.covered_share: Callable[[], float | None] = lambda: None
        self._make, self._steps, self._bar, self._trained = make, steps, bar, trained
        self._started = 0.0

    def make_optimizer(self, model: nn.Module) -> Optimizer:
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"make_optimizer takes the model, a torch.nn.Module, not a {type(model).__name__}"
            )
        weights = [w for w in model.parameters() if w.requires_grad and not nn.parameter.is_lazy(w)]
        self.weights.append(weights)
        marks = _marks(weights)
        if marks & self._trained:
            raise UsageError(
                "train uses the same model in every call, or a part of it: its weights start as "
                "the last run left them. Build a new model in each call, or copy.deepcopy one "
                "that is never trained"
            )
        self.first_marks |= marks
        if not self._started:
            wait_for_card()
            self._started = time.perf_counter()
        optimizer: Any = self._make(model)
        taken = 0

        def after_step(*_: Any) -> None:
            nonlocal taken
            taken += 1
            self.steps_taken = max(self.steps_taken, taken)
            self._bar.update(self.steps_taken - self._bar.n)
            if taken == self._steps:
                wait_for_card()
            self.seconds = time.perf_counter() - self._started

        self.cleanup.callback(optimizer.register_step_post_hook(after_step).remove)
        for weight in weights[-1:]:
            hook = weight.register_post_accumulate_grad_hook(self._after_backward)
            self.cleanup.callback(hook.remove)
        if isinstance(optimizer, KFACOptimizer):
            self.cleanup.callback(optimizer.close)  # `train` may reset the model and use it again.
            self.covered_share = lambda: optimizer.report().covered_share
        return optimizer  # type: ignore[no-any-return]

    def _after_backward(self, weight: torch.Tensor) -> None:
        self.backward_passes += 1

    def explains(self, error: Exception) -> bool:
        """Whether the error comes from numbers that are not finite, rather than from a bug."""
        if not self.steps_taken or isinstance(error, UsageError | torch.OutOfMemoryError):
            return False
        if isinstance(error, _NUMERICAL_ERRORS):
            return True
        if not (isinstance(error, _GENERAL_ERRORS) or type(error) is Exception):
            return False
        is_finite = all(weight.isfinite().all() for some in self.weights for weight in some)
        return not is_finite or bool(_NUMERICAL_WORDS.search(str(error)))


def _as_score(value: Any) -> float:
    shape = getattr(value, "shape", None)
    number = value.item() if shape is not None and math.prod(shape) == 1 else value
    if isinstance(number, numbers.Real) and not isinstance(number, bool):
        return float(number)
    found = "None" if value is None else f"a {type(value).__name__}"
    if shape:
        found += f" of shape {tuple(shape)}"
    raise UsageError(
        f"train must return one number, such as the held-out loss, but it returned {found}"
    )


class UserLoop:
    def __init__(self, train: Train) -> None:
        self._train = train
        self._has_finished_a_run = False
        self._trained: set[str] = set()

    def run(self, make: MakeOptimizer, steps: int, seed: int, label: str) -> RunResult:
        with tqdm(total=steps, desc=label, leave=False, disable=None) as bar:
            monitor = _Monitor(make, steps, bar, self._trained)
            with monitor.cleanup:
                try:
                    score = _as_score(self._train(monitor.make_optimizer, steps, seed))
                except Exception as error:
                    if not monitor.explains(error):
                        error.add_note(f"This happened in the race's run of {label}.")
                        raise
                    console.say(f"{label} raised {type(error).__name__}: {first_line(error)}")
                    score = math.nan
                self._trained = set().union(*map(_marks, monitor.weights)) - monitor.first_marks
                devices = (weight.device for some in monitor.weights for weight in some)
                machine = describe_machine(next(devices, torch.device("cpu")))
                if not math.isfinite(score):
                    return RunResult(steps, seed, None, 0.0, [], machine)
                self._check_length(monitor, steps)
                covered = monitor.covered_share()
                return RunResult(steps, seed, score, monitor.seconds, [], machine, covered)

    def _check_length(self, monitor: _Monitor, steps: int) -> None:
        """Every figure in the report relies on `train` taking the steps that it was asked for.

        A gradient scaler may skip some. A loop that has shown it can finish may give up on a run,
        but not before its first step, as it does when all calls share one iterator.
        """
        taken = monitor.steps_taken
        self._has_finished_a_run |= taken == steps or (
            taken > 0 and monitor.backward_passes >= steps
        )
        if not 0 < taken <= steps or not self._has_finished_a_run:
            raise UsageError(
                f"train was asked for {steps} steps, but took {taken}. It must get its optimizer "
                "from make_optimizer(model), and call optimizer.step() `steps` times. If the "
                "data runs out first, repeat it"
            )
