"""The cost of our step over a rival's, from a pass in which the optimizers take turns."""

from collections.abc import Callable, Sequence

from benchmarks.suite.problem import training_steps, untrained
from benchmarks.suite.races import Races
from kfac_train.comparison.timing import time_interleaved

# A longer run's later steps are the same as these, but for rarer refreshes.
MAX_STEPS = 1000


def step_costs(races: Races, rivals: Sequence[str]) -> dict[str, float]:
    """From the first step on, so that the frequent early refreshes count."""
    problem = races.problem

    def stepper(arm: str) -> Callable[[], object]:
        model = untrained(problem, seed=1).train()
        return training_steps(problem, model, races.maker(arm)(model)).__next__

    # The first round is thrown away. It pays for one-time work, such as choosing kernels.
    for steps in (2, min(problem.steps, MAX_STEPS)):
        seconds = time_interleaved({arm: stepper(arm) for arm in ("ours", *rivals)}, steps)
    return {rival: seconds["ours"] / seconds[rival] for rival in rivals}
