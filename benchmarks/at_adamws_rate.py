"""`KFACOptimizer` at the rate that suits AdamW, on nets and data that it was not tuned on.

AdamW's rate is the best of a grid by held-out loss. Every run has a full schedule and the default
weight decay, and figures are means over seeds. The text is any file, read as bytes.
"""

import argparse
import functools
import statistics
from pathlib import Path

import torch
from other_problems import Problem, problems

from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table

RATES = (0.001, 0.003, 0.01, 0.03, 0.1)


def held_out_loss(problem: Problem, arm: str, rate: float, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    model = problem.make_model()
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    if arm != "AdamW":
        optimizer = KFACOptimizer(model, rate)

    def schedule(step: int) -> float:
        return min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))

    return problem.loss_after(model, optimizer, schedule, steps)


def measure(problem: Problem, seeds: int) -> list[object]:
    @functools.cache
    def mean(arm: str, rate: float, share: float = 1) -> float:
        steps = round(share * problem.steps)
        return statistics.fmean(held_out_loss(problem, arm, rate, steps, s) for s in range(seeds))

    rate = min(RATES, key=lambda rate: mean("AdamW", rate))
    row = [
        f"{loss:.3g}" for loss in (mean("AdamW", rate), mean("ours", rate), mean("ours", rate, 0.5))
    ]
    for wrong in (float(f"{rate / 3:.1g}"), float(f"{rate * 3.2:.1g}")):
        row.append(f"{mean('ours', wrong):.3g} / {mean('AdamW', wrong):.3g}")
    return [problem.steps, rate, *row, f"{mean('ours', wrong, 0.5):.3g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows = [[name, *measure(p, options.seeds)] for name, p in problems(options.text).items()]
    header = ["held-out loss", "steps", "AdamW's rate", "AdamW", "ours", "ours, half the steps"]
    header += ["rate / 3: ours / AdamW", "rate x 3: ours / AdamW", "rate x 3: ours, half the steps"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
