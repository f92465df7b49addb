"""The cost of our step over a rival's, from a pass in which the optimizers take turns."""

from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.suite.problem import Problem, training_steps
from benchmarks.suite.runs import ARMS
from kfac_train.comparison.timing import time_interleaved

MAX_STEPS, MAX_STEPS_IF_PRETRAINED = 200, 30


def step_costs(problem: Problem, rivals: Mapping[str, dict[str, Any]]) -> dict[str, float]:
    """From the first step of a run, so that the frequent early refreshes are counted."""

    def stepper(arm: str, settings: dict[str, Any]) -> Callable[[], object]:
        model = problem.make_model().train()
        return training_steps(problem, model, ARMS[arm](model, problem.steps, **settings)).__next__

    limit = MAX_STEPS_IF_PRETRAINED if problem.is_pretrained else MAX_STEPS
    # The first round is thrown away. It pays for one-time work, such as choosing kernels.
    for steps in (2, min(problem.steps, limit)):
        contenders = {arm: stepper(arm, own) for arm, own in {"untuned": {}, **rivals}.items()}
        seconds = time_interleaved(contenders, steps)
    return {rival: seconds["untuned"] / seconds[rival] for rival in rivals}
