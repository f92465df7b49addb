"""`KFACOptimizer` against Muon on nets and data that it was not tuned on.

Only rates are searched, on images held out of the training set. Fresh seeds then train on all of
it and are scored on the test set. Every length is a run of its own with a full schedule.
"""

import argparse
import itertools
import statistics
from typing import Any

import torch
from other_problems import Problem, ViT, image_problem
from untuned_nets import cnn, mlp

from kfac_train.arms.options import UpdateOptions
from kfac_train.arms.registry import ARMS
from kfac_train.comparison.outcome import Run
from kfac_train.comparison.report import table
from kfac_train.comparison.targets import steps_to_target

STEPS = 200
SHARES = (0.5, 0.7, 0.85, 1.0)
RATES = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16)
# Muon has a second rate, for the layers that it leaves to AdamW.
COMPANION_SHARES = {"kfac-optimizer": (1,), "no-curvature": (1,), "muon": (0.1, 0.3)}
SEARCH_SEEDS = range(100, 103)

Rates = tuple[float, float]


def held_out_loss(problem: Problem, arm: str, rates: Rates, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    model = problem.make_model()
    flags: dict[str, Any] = {"lr": rates[0], "muon_companion_lr": rates[1], "weight_decay": 0.01}
    optimizer = ARMS[arm].build(model, UpdateOptions(**ARMS[arm].flags | flags))

    def schedule(step: int) -> float:
        return min((step + 1) / (0.1 * steps), 1, (steps - step) / (0.4 * steps))

    return problem.loss_after(model, optimizer, schedule, steps)


def best_rates(problem: Problem, arm: str) -> Rates:
    def score(rates: Rates) -> float:
        return sum(held_out_loss(problem, arm, rates, STEPS, seed) for seed in SEARCH_SEEDS)

    grid = itertools.product(RATES, COMPANION_SHARES[arm])
    return min(((rate, rate * share) for rate, share in grid), key=score)


def measure(tuning: Problem, scoring: Problem, seeds: int) -> list[object]:
    rates = {arm: best_rates(tuning, arm) for arm in COMPANION_SHARES}

    def losses(arm: str, steps: int) -> list[float]:
        return [held_out_loss(scoring, arm, rates[arm], steps, seed) for seed in range(seeds)]

    final = {arm: losses(arm, STEPS) for arm in rates}
    means = {arm: statistics.fmean(found) for arm, found in final.items()}
    runs = [Run(STEPS, 0, means["kfac-optimizer"], 0, [])]
    for steps in (round(share * STEPS) for share in SHARES[:-1]):
        runs.append(Run(steps, 0, statistics.fmean(losses("kfac-optimizer", steps)), 0, []))
    found = steps_to_target(runs, min(means["no-curvature"], means["muon"]), False)
    cells = [
        f"{means[arm]:.3f} ± {statistics.stdev(final[arm]) / seeds**0.5:.3f} at {rates[arm][0]}"
        for arm in rates
    ]
    return [*cells, f"{'≤ ' * found[1]}{found[0] / STEPS:.2f}" if found else "not reached"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    seeds = parser.parse_args().seeds
    rows = [
        [name, *measure(image_problem(net, for_tuning=True), image_problem(net), seeds)]
        for name, net in {"MLP": mlp, "CNN without norms": cnn, "ViT": ViT}.items()
    ]
    print(table(["test loss, at the rate", *COMPANION_SHARES, "steps over the better's"], rows))


if __name__ == "__main__":
    main()
