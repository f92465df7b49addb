"""What the rule would choose for published runs that we cannot train, beside their tuned Muon.

    python -m benchmarks.drawn.at_scale DATA

The rule is given the square matrices of a new Llama, as torch starts them. The output's movement
is taken to leave the step at its ceiling, as it does at each width and depth of the ladders.
Momentum follows the persistence of gradients, which only training shows. So that is measured on the
ladders' smallest Llama at three batches, and is extrapolated in the logarithm of the batch.
"""

import argparse
import itertools
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.drawn.ladders import CONTEXT, llama
from benchmarks.suite.command_line import use_one_thread
from benchmarks.suite.problem import training_steps, untrained
from benchmarks.suite.tables import show
from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table
from kfac_train.optimizer.scales import SCALE_COUNT, Scales
from kfac_train.optimizer.sizes import DEFAULT_BETAS, table_of
from kfac_train.optimizer.step_size import Shapes, StepSize, horizon_of

# As measured on the ladders.
TARGETS_PER_TOKEN = 3.3
# Persistence is read at these batches, soon after the warm-up of the shortest published run.
PROBED_TOKENS, PROBED_STEP = (512, 4096, 32_768), 320


class Published(NamedTuple):
    """Muon's rate multiplies an orthogonal matrix, and a weight shrinks by rate × decay."""

    width: int
    weights: int
    tokens: int
    steps: int
    rate: float
    decay: float
    momentum: float


# From records/track_3_optimization/train_gpt_simple.py in KellerJordan/modded-nanogpt at 04447b4,
# and experiments/speedrun/muon_llama_scaling/muon_sweep.py in marin-community/marin at 0cf7458.
RUNS = {
    "modded-nanogpt": Published(768, 85_000_000, 1 << 19, 3375, 0.025, 0.025, 0.95),
    "Marin, 130M": Published(512, 130_000_000, 1 << 19, 4959, 0.016, 0.1, 0.95),
    "Marin, 300M": Published(768, 300_000_000, 1 << 19, 11_444, 0.008, 0.1, 0.98),
    "Marin, 1.2B": Published(1536, 1_200_000_000, 1 << 20, 22_888, 0.004, 0.1, 0.98),
}


def chosen(run: Published) -> tuple[float, float]:
    """A square matrix's step as Muon's rate, and the steps over which its decay acts."""
    size = torch.tensor([(3 * run.width) ** -0.5])
    scales = Scales(*torch.zeros(SCALE_COUNT, 1))._replace(
        first_rms=size, spectral_size=size, targets=torch.tensor([TARGETS_PER_TOKEN * run.tokens])
    )
    shapes = Shapes([run.width], [False], [False], run.weights, run.weights, False, run.width)
    peak = StepSize(shapes, size.device, size.dtype).automatic(torch.stack(scales, 1), run.steps)
    return peak.lengths.item() * run.width**0.5, 1 / peak.decays.item()


def measured_persistence(data: Path, tokens: int) -> float:
    problem = llama(data, rows=tokens // CONTEXT)
    model = untrained(problem, seed=1)
    optimizer = KFACOptimizer(model, total_steps=min(run.steps for run in RUNS.values()))
    for _ in itertools.islice(training_steps(problem, model, optimizer), PROBED_STEP + 1):
        pass
    scales = Scales.of_model(table_of(optimizer._bind().layout, optimizer.state))
    return scales.persistence.mean().item()


def momentum_at(persistence: float) -> str:
    scales = Scales(*torch.zeros(SCALE_COUNT))._replace(persistence=torch.tensor(persistence))
    return f"{1 - (1 - DEFAULT_BETAS[0]) / horizon_of(scales):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data, rows = parser.parse_args().data, []
    use_one_thread()
    found = {tokens: measured_persistence(data, tokens) for tokens in PROBED_TOKENS}
    ladder = [[f"{tokens:,}", f"{own:.2f}", momentum_at(own)] for tokens, own in found.items()]
    trend = statistics.linear_regression(list(map(math.log, found)), list(found.values()))
    for name, run in RUNS.items():
        rate, steps = chosen(run)
        decays = [f"{1 / (run.rate * run.decay):,.0f}", f"{steps:,.0f}"]
        momentum = momentum_at(trend.intercept + trend.slope * math.log(run.tokens))
        rows.append([name, f"{run.rate}", f"{rate:.2g}", *decays, f"{run.momentum}", momentum])
    header = ["Run", "Its rate", "Ours", "Its decay's steps", "Ours", "Its momentum", "Ours"]
    show([table(["Tokens a step", "Persistence", "Our momentum"], ladder), table(header, rows)])


if __name__ == "__main__":
    main()
