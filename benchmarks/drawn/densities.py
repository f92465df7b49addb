"""The family of problems in which a model learns a distribution, with its scale."""

import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributions import Laplace, Normal, StudentT
from torch.nn import functional as F

from benchmarks.drawn import nets
from benchmarks.drawn.dice import Dice
from benchmarks.drawn.tasks import SYNTHETIC_EXAMPLES, Task

MIN_SCALE = 1e-4


def _scale(outputs: Tensor) -> Tensor:
    return F.softplus(outputs) + MIN_SCALE


def gaussian(outputs: Tensor, targets: Tensor) -> Tensor:
    mean, log_variance = outputs.chunk(2, 1)
    return -Normal(mean, (log_variance / 2).exp(), False).log_prob(targets).mean()


def laplace(outputs: Tensor, targets: Tensor) -> Tensor:
    median, scale = outputs.chunk(2, 1)
    return -Laplace(median, _scale(scale), False).log_prob(targets).mean()


def student(outputs: Tensor, targets: Tensor) -> Tensor:
    mean, scale, freedom = outputs.chunk(3, 1)
    return -StudentT(2 + _scale(freedom), mean, _scale(scale), False).log_prob(targets).mean()


def mixture(outputs: Tensor, targets: Tensor) -> Tensor:
    """Of three Gaussians."""
    shares, means, scales = outputs.unflatten(1, (3, 3, -1)).unbind(1)
    densities = Normal(means, _scale(scales), False).log_prob(targets[:, None])
    return -(shares.log_softmax(1) + densities).logsumexp(1).mean()


# How many outputs each likelihood needs for one target.
LIKELIHOODS = {gaussian: 2, laplace: 2, student: 3, mixture: 9}


class Flow(nn.Module):
    """Affine couplings (Dinh et al., arXiv 1605.08803). It gives a negative log-density."""

    def __init__(self, make_coupling: nets.MakeModel, count: int) -> None:
        super().__init__()
        self.couplings = nn.ModuleList(make_coupling() for _ in range(count))

    def forward(self, rows: Tensor) -> Tensor:
        loss = rows.new_full((len(rows),), rows.shape[1] / 2 * math.log(2 * math.pi))
        for coupling in self.couplings:
            kept, moved = rows.chunk(2, 1)
            log_scales, shifts = coupling(kept).chunk(2, 1)
            rows = torch.cat([moved * log_scales.tanh().exp() + shifts, kept], 1)
            loss = loss - log_scales.tanh().sum(1)
        return loss + rows.square().sum(1) / 2


def densities(dice: Dice, data: Path) -> Task:
    """Points near a curved surface. The model learns their density, or that given their causes."""
    by_name = {likelihood.__name__: likelihood for likelihood in LIKELIHOODS}
    likelihood = by_name.get(dice.pick("likelihood", "gaussian", *by_name, "flow", "flow"))
    columns = dice.pick("columns", 1, 4, 12)
    count = dice.pick("outputs", 1, 1, 3) if likelihood else 2 * columns
    causes = torch.randn(SYNTHETIC_EXAMPLES, columns)
    signal = (causes @ torch.randn(columns, 16) / columns**0.5).sin() @ torch.randn(16, count)
    noise = dice.pick("noise", 0.05, 0.2, 0.5) * (1 + causes[:, :1].tanh() / 2)
    points = (signal - signal.mean(0)) / signal.std() + noise * torch.randn_like(signal)
    points *= dice.pick("targets", 0.2, 1, 1, 1, 3)
    if likelihood:
        make_model = nets.mlp(dice, columns, count * LIKELIHOODS[likelihood])
        return Task(make_model, causes, points, likelihood, takes_twists=False)
    width, depth = dice.pick("width", 16, 32, 64), dice.pick("couplings", 2, 4)

    def coupling() -> nn.Module:
        return nn.Sequential(nn.Linear(columns, width), nn.ReLU(), nn.Linear(width, count))

    flow = partial(Flow, coupling, depth)
    return Task(flow, points, points, lambda own, _: own.mean(), max_steps=600, takes_twists=False)
