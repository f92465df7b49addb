"""What the rule would choose for published runs that we cannot train, beside their tuned Muon.

    python -m benchmarks.drawn.at_scale

The rule is given the square matrices of a new Llama, as torch starts them. The output's movement
is taken to leave the step at its ceiling, as it does at each width and depth of the ladders.
"""

import inspect
from typing import NamedTuple

import torch

from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table
from kfac_train.optimizer.scales import SCALE_COUNT, Scales
from kfac_train.optimizer.step_size import Shapes, StepSize

# As measured on the ladders.
TARGETS_PER_TOKEN = 3.3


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
    shapes = Shapes([run.width], [False], run.weights, run.weights, False, run.width)
    peak = StepSize(shapes, size.device, size.dtype).automatic(torch.stack(scales, 1), run.steps)
    return peak.lengths.item() * run.width**0.5, 1 / peak.decays.item()


def main() -> None:
    momentum, rows = inspect.signature(KFACOptimizer).parameters["betas"].default[0], []
    for name, run in RUNS.items():
        rate, steps = chosen(run)
        decays = [f"{1 / (run.rate * run.decay):,.0f}", f"{steps:,.0f}"]
        rows.append([name, f"{run.rate}", f"{rate:.2g}", *decays, f"{run.momentum}", f"{momentum}"])
    header = ["Its rate", "Ours", "Its decay's steps", "Ours", "Its momentum", "Ours"]
    print(table(["Run", *header], rows))


if __name__ == "__main__":
    main()
