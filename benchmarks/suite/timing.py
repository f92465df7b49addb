"""The cost of our step over a rival's, from a pass in which the optimizers take turns.

    python -m benchmarks.suite.timing DATA

That command times every problem of the suite, with the rivals at their best stored settings.
"""

import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks.suite.command_line import start
from benchmarks.suite.problem import Problem, training_steps
from benchmarks.suite.runs import ARMS, PROBLEMS, RESULTS, best_settings
from kfac_train.comparison.report import table
from kfac_train.comparison.timing import describe_machine, time_interleaved

RIVALS = "adamw", "muon"


def step_costs(problem: Problem, rivals: Mapping[str, dict[str, Any]]) -> dict[str, float]:
    """Over a whole run, so that the frequent early refreshes count as much as they do in one."""

    def stepper(arm: str, settings: dict[str, Any]) -> Callable[[], object]:
        model = problem.make_model().train()
        return training_steps(problem, model, ARMS[arm](model, problem.steps, **settings)).__next__

    # The first round is thrown away. It pays for one-time work, such as choosing kernels.
    for steps in (2, problem.steps):
        contenders = {arm: stepper(arm, own) for arm, own in {"untuned": {}, **rivals}.items()}
        seconds = time_interleaved(contenders, steps)
    return {rival: seconds["untuned"] / seconds[rival] for rival in rivals}


def main() -> None:
    options, costs = start(__doc__, PROBLEMS), {}
    for name in options.problems:
        rivals = {rival: best_settings(name, rival) for rival in RIVALS}
        costs[PROBLEMS[name].title] = step_costs(PROBLEMS[name].build(options.data), rivals)
        print(name, costs[PROBLEMS[name].title], flush=True)
    costs["Geometric mean"] = {
        rival: statistics.geometric_mean(own[rival] for own in costs.values()) for rival in RIVALS
    }
    rows = [[title, *(f"{cost:.2f}" for cost in own.values())] for title, own in costs.items()]
    text = table(["Problem", "Our step / AdamW's", "Our step / Muon's"], rows)
    print(text := f"{text}\n\n{describe_machine(torch.device('cpu'))}\n")
    if options.publishes:
        (RESULTS / "step-cost.md").write_text(text)


if __name__ == "__main__":
    main()
