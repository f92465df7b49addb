"""Small GANs under KFACOptimizer with no settings, and under Adam at its two usual settings.

    python -m benchmarks.drawn.gans DATA

The rule for GANs was chosen on the problems "ring" and "dcgan", with other seeds.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.drawn.unusual import mlp
from benchmarks.suite.command_line import parser_for, use_one_thread
from benchmarks.suite.images import cifar
from benchmarks.suite.tables import show
from kfac_train import KFACOptimizer
from kfac_train.comparison.report import table

SEEDS, SCORED_SAMPLES = 5, 4000
# A mode is kept if this share of its due of the samples lies within three deviations of it.
KEPT_SHARE = 0.16


class Task(NamedTuple):
    make_nets: Callable[[], tuple[nn.Module, nn.Module]]
    draw: Callable[[int], Tensor]
    score: Callable[[Tensor], float]
    noise: int
    batch: int
    steps: int


class Loss(NamedTuple):
    """Each is a function of the discriminator's scores."""

    of_real: Callable[[Tensor], Tensor]
    of_fake: Callable[[Tensor], Tensor]
    of_generator: Callable[[Tensor], Tensor]
    gradient_penalty: float = 0.0
    steps_per_generator_step: int = 1


LOGISTIC = Loss(lambda y: F.softplus(-y), F.softplus, lambda y: F.softplus(-y))
LEAST_SQUARES = Loss(lambda y: (y - 1) ** 2, torch.square, lambda y: (y - 1) ** 2)
HINGE = Loss(lambda y: F.relu(1 - y), lambda y: F.relu(1 + y), torch.neg)
WASSERSTEIN = Loss(torch.neg, torch.positive, torch.neg, 10.0, 5)


def _gaussians(centres: Tensor, deviation: float) -> Task:
    def draw(count: int) -> Tensor:
        return centres[torch.randint(len(centres), (count,))] + deviation * torch.randn(count, 2)

    def modes_kept(samples: Tensor) -> float:
        shares = (torch.cdist(samples, centres) < 3 * deviation).float().mean(0)
        return int((shares > KEPT_SHARE / len(centres)).sum())

    return Task(lambda: (mlp(8, 2), mlp(2, 1)), draw, modes_kept, 8, 128, 4000)


def ring(data: Path) -> Task:
    angles = torch.arange(8) * 2 * math.pi / 8
    return _gaussians(2 * torch.stack([angles.cos(), angles.sin()], 1), 0.1)


def grid(data: Path) -> Task:
    return _gaussians(torch.cartesian_prod(*[torch.linspace(-2, 2, 4)] * 2), 0.05)


def frechet_distance(real: Tensor, samples: Tensor) -> float:
    """Its square, between Gaussians that are fitted to the pixels."""
    left, right = (own.flatten(1).double().T for own in (real, samples))
    roots = torch.linalg.eigvals(left.cov() @ right.cov()).real.clamp_min(0).sqrt()
    of_means = (left.mean(1) - right.mean(1)).square().sum()
    return float(of_means + left.var(1).sum() + right.var(1).sum() - 2 * roots.sum())


def _images(make_nets: Callable[[], tuple[nn.Module, nn.Module]], real: Tensor) -> Task:
    score = partial(frechet_distance, real[:SCORED_SAMPLES])
    return Task(
        make_nets, lambda count: real[torch.randint(len(real), (count,))], score, 16, 32, 1000
    )


def digits(data: Path) -> Task:
    from sklearn.datasets import load_digits

    real = torch.tensor(load_digits().data).float() / 8 - 1
    task = _images(lambda: (nn.Sequential(mlp(16, 64), nn.Tanh()), mlp(64, 1)), real)
    return task._replace(steps=2000)


def _dcgan() -> tuple[nn.Module, nn.Module]:
    """Radford et al. (arXiv 1511.06434), for images of side 16."""
    up, down = (
        partial(kind, kernel_size=4, bias=False) for kind in (nn.ConvTranspose2d, nn.Conv2d)
    )
    generator = nn.Sequential(
        *(nn.Unflatten(1, (16, 1, 1)), up(16, 32), nn.BatchNorm2d(32), nn.ReLU()),
        *(up(32, 16, stride=2, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(up(16, 3, stride=2, padding=1), nn.Tanh()),
    )
    discriminator = nn.Sequential(
        *(down(3, 16, stride=2, padding=1), nn.LeakyReLU(0.2)),
        *(down(16, 32, stride=2, padding=1), nn.BatchNorm2d(32), nn.LeakyReLU(0.2), down(32, 1)),
    )
    for weight in (*generator.parameters(), *discriminator.parameters()):
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.02)
    return generator, discriminator


def photographs(data: Path) -> Task:
    return _images(_dcgan, (cifar(data, 16)[0] / 2.2).clamp(-1, 1))


def _gradient_penalty(discriminator: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    between = real.lerp(fake, torch.rand(len(real), 1)).requires_grad_()
    [slopes] = torch.autograd.grad(discriminator(between).sum(), between, create_graph=True)
    return (slopes.norm(dim=1) - 1).square().mean()


def final_score(
    task: Task, loss: Loss, make_optimizer: Callable[..., torch.optim.Optimizer]
) -> float:
    generator, discriminator = task.make_nets()
    of_generator = make_optimizer(generator, task.steps // loss.steps_per_generator_step)
    of_discriminator = make_optimizer(discriminator, task.steps)
    for step in range(1, task.steps + 1):
        real, fake = task.draw(task.batch), generator(torch.randn(task.batch, task.noise))
        of_discriminator.zero_grad()
        total = (
            loss.of_real(discriminator(real)) + loss.of_fake(discriminator(fake.detach()))
        ).mean()
        if loss.gradient_penalty:
            total += loss.gradient_penalty * _gradient_penalty(discriminator, real, fake.detach())
        total.backward()
        of_discriminator.step()
        if step % loss.steps_per_generator_step == 0:
            of_generator.zero_grad()
            loss.of_generator(discriminator(fake)).mean().backward()
            of_generator.step()
    return task.score(generator(torch.randn(SCORED_SAMPLES, task.noise)).detach())


GANS = {
    "ring": (ring, LOGISTIC),
    "grid": (grid, LEAST_SQUARES),
    "digits-hinge": (digits, HINGE),
    "digits-wasserstein": (digits, WASSERSTEIN),
    "dcgan": (photographs, LOGISTIC),
    "dcgan-least-squares": (photographs, LEAST_SQUARES),
}
ARMS: dict[str, Callable[[nn.Module, int], torch.optim.Optimizer]] = {
    "Ours, untuned": lambda net, steps: KFACOptimizer(net, total_steps=steps),
    "Adam, 1e-3": lambda net, _: torch.optim.Adam(net.parameters()),
    "Adam, 2e-4 and β₁ 0.5": lambda net, _: torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999)),
}


def main() -> None:
    options, rows = parser_for(__doc__, GANS).parse_args(), []
    use_one_thread()
    for name in options.problems:
        make_task, loss = GANS[name]
        task, cells = make_task(options.data), []
        for arm in ARMS.values():
            scores = []
            for seed in range(1, SEEDS + 1):
                torch.manual_seed(seed)
                scores.append(final_score(task, loss, arm))
            cells.append(", ".join(f"{score:.3g}" for score in sorted(scores)))
        rows.append([name, *cells])
    show([table(["Modes kept, or Fréchet distance", *ARMS], rows)])


if __name__ == "__main__":
    main()
