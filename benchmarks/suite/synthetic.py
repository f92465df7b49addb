"""Problems whose data is computed."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.suite.problem import Problem, split_examples


def large_targets(data: Path) -> Problem:
    """Regression on a random net's outputs, scaled to a spread of 100, with 5% of noise."""
    generator = torch.Generator().manual_seed(0)
    inputs, first, second, noise = (
        torch.randn(shape, generator=generator)
        for shape in ((60_000, 16), (16, 32), (32, 1), (60_000, 1))
    )
    targets = torch.sin(inputs @ first / 4) @ second
    targets = 100 * (targets / targets.std() + 0.05 * noise) + 200

    def make_model() -> nn.Module:
        hidden = [nn.Linear(16, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(96, 1))

    def loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(model(inputs), targets)

    batches, held_out = split_examples((inputs, targets), 128, 4000)
    return Problem(make_model, batches, loss, held_out, 500, "128 points", search_seeds=3)


def pinn(data: Path) -> Problem:
    """A physics-informed net for u'' = f on (-1, 1), scored by its error from the true u."""

    def truth(x: Tensor) -> Tensor:
        return torch.sin(2 * math.pi * x)

    def residual(model: nn.Module, x: Tensor) -> Tensor:
        [slope] = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        [bend] = torch.autograd.grad(slope.sum(), x, create_graph=True)
        inside = (bend / (2 * math.pi) ** 2 + truth(x)).square().mean()
        return inside + model(torch.tensor([[-1.0], [1.0]])).square().mean()

    def error(model: nn.Module, x: Tensor) -> Tensor:
        return F.mse_loss(model(x), truth(x))

    def make_model() -> nn.Module:
        hidden = [nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()]
        return nn.Sequential(*hidden, nn.Linear(32, 1))

    def batches() -> Iterator[tuple[Tensor]]:
        while True:
            yield (2 * torch.rand(64, 1) - 1,)

    grid = torch.linspace(-1, 1, 400)[:, None]
    held_out = {"validation": (grid[::2],), "test": (grid[1::2],)}
    return Problem(make_model, batches, residual, held_out, 600, "64 points", error, search_seeds=3)
