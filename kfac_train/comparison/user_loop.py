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
_NUMERICAL_WORDS = re.compile(r"\b(nans?|infs?|infinit[ey]|(non)?finite|diverge\w*)\b", re.I)


class _Monitor:
    """Watches the optimizers that one call of `train` makes.

    The clock runs from the making of the first optimizer to the last step. It leaves out the
    building of the model before, and the scoring after.
    """

    def __init__(self, make: MakeOptimizer, steps: int, bar: "tqdm[Any]") -> None:
        self.cleanup = contextlib.ExitStack()
        self.weights: list[torch.Tensor] = []
        self.steps_taken = 0
        self.backward_passes = 0
        self.seconds = 0.0
        self.covered_share: Callable[[], float | None] = lambda: None
        self._make, self._steps, self._bar = make, steps, bar
        self._started = 0.0

    def make_optimizer(self, model: nn.Module) -> Optimizer:
        if not isinstance(model, nn.Module):
            raise UsageError(
                f"make_optimizer takes the model, a torch.nn.Module, not a {type(model).__name__}"
            )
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
        weights = [w for w in model.parameters() if w.requires_grad and not nn.parameter.is_lazy(w)]
        for weight in weights[-1:]:
            hook = weight.register_post_accumulate_grad_hook(self._after_backward)
            self.cleanup.callback(hook.remove)
        self.weights += weights
        if isinstance(optimizer, KFACOptimizer):
            self.cleanup.callback(optimizer.close)  # `train` may use the same model again.
            self.covered_share = lambda: optimizer.report().covered_share
        return optimizer  # type: ignore[no-any-return]

    def _after_backward(self, weight: torch.Tensor) -> None:
        self.backward_passes += 1

    def explains(self, error: Exception) -> bool:
        """Whether the error comes from numbers that are not finite, rather than from a bug."""
        if isinstance(error, UsageError | NameError | AttributeError | TypeError | LookupError):
            return False
        if isinstance(error, _NUMERICAL_ERRORS) or _NUMERICAL_WORDS.search(str(error)):
            return True
        return not all(weight.isfinite().all() for weight in self.weights)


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

    def run(self, make: MakeOptimizer, steps: int, seed: int, label: str) -> RunResult:
        with tqdm(total=steps, desc=label, leave=False, disable=None) as bar:
            monitor = _Monitor(make, steps, bar)
            with monitor.cleanup:
                try:
                    score = _as_score(self._train(monitor.make_optimizer, steps, seed))
                except Exception as error:
                    if not monitor.explains(error):
                        error.add_note(f"This happened in the race's run of {label}.")
                        raise
                    console.say(f"{label} raised {type(error).__name__}: {first_line(error)}")
                    score = math.nan
                device = monitor.weights[0].device if monitor.weights else torch.device("cpu")
                machine = describe_machine(device)
                if not math.isfinite(score):
                    return RunResult(steps, seed, None, 0.0, [], machine)
                self._check_length(monitor, steps)
                covered = monitor.covered_share()
                return RunResult(steps, seed, score, monitor.seconds, [], machine, covered)

    def _check_length(self, monitor: _Monitor, steps: int) -> None:
        """Every figure in the report relies on `train` taking the steps that it was asked for.

        A gradient scaler may skip some. A loop that has shown it can finish may give up on a run.
        """
        taken = monitor.steps_taken
        self._has_finished_a_run |= taken == steps or (
            taken > 0 and monitor.backward_passes >= steps
        )
        if taken > steps or not self._has_finished_a_run:
            raise UsageError(
                f"train was asked for {steps} steps, but took {taken}. It must get its optimizer "
                "from make_optimizer(model), and call optimizer.step() `steps` times. If the "
                "data runs out first, repeat it"
            )
